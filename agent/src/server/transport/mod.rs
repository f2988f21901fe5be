//! From a TCP connection to requests: admission, the handshake, HTTP/1.1 and HTTP/2.

mod admission;
mod body;
mod connection;
mod cores;
mod http1;
mod http2;
mod lobby;
mod repoll;
mod socket;

pub(super) use admission::Admission;
pub(super) use body::RequestBody;
pub(super) use connection::Connection;
pub(super) use cores::Cores;
pub(crate) use lobby::Lobby;

/// The most bytes of request line and headers.
const HEADER_LIMIT: usize = 16 * 1024;
