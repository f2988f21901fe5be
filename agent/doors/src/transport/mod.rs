//! From a TCP connection to requests: admission, the handshake, HTTP/1.1 and HTTP/2.

mod account;
mod admission;
mod batched;
mod body;
mod connection;
mod cores;
mod fair_limit;
mod http1;
mod http2;
mod ledger;
mod life;
mod meter;
mod room;
mod service;
mod socket;
mod windows;

pub(super) use body::{BodyError, RequestBody};
pub(super) use connection::Connection;
pub use cores::Cores;
pub use fair_limit::FairLimit;
pub(super) use service::Service;

/// The most bytes of request line and headers.
const HEADER_LIMIT: usize = 16 * 1024;
