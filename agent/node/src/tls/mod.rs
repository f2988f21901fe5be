//! Mutual TLS: key files, certificates and the handshake.

mod acceptor;
pub mod certificate;
pub mod pem;
pub mod traditional_pem;
mod verifier;

pub use acceptor::{Acceptor, EXPIRY_WARNING, HTTP2, TlsSettings};
