//! Mutual TLS: key files, certificates and both sides of the handshake.

mod acceptor;
mod authorities;
mod aws_lc;
pub mod certificate;
pub mod client;
mod forms;
pub mod key_pair;
pub mod pem;
mod provider;
mod signatures;
mod term;
mod tickets;
pub mod traditional_pem;
mod verifier;

pub use acceptor::{Acceptor, HTTP2, TlsSettings};
pub use authorities::{Authorities, Distrust, DistrustKind};
pub use term::EXPIRY_WARNING;
pub(crate) use term::Term;
