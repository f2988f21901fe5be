//! How requests reach the gate: the transport, and one codec for each protocol.

pub mod kes;
mod transport;

pub use transport::{Cores, FairLimit};
