//! How requests reach the gate: the transport, and one codec for each protocol.

mod codec;
pub mod kes;
mod router;
pub mod transit;
mod transport;

pub use transport::{Cores, FairLimit};
