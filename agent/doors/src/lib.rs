//! How requests reach the gate: the transport, and one codec for each protocol.

mod codec;
pub mod kes;
mod router;
pub mod transit;
mod transport;

pub use transport::{Cores, FairLimit};

/// Starts a thread for each core, which serves every door on the connections that it is given.
pub fn start(node: &std::sync::Arc<kesbox_node::Node>) -> std::io::Result<Cores> {
    Cores::start::<router::Router>(node)
}
