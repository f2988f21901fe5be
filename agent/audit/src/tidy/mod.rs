//! Work on what is already on the disk, in a thread of its own.
//!
//! Small batches are packed (`packing`). A chain that is over its share is pruned (`pruning`).
//! Requests are first folded into counts (`folding`, `tally`), and the lines of the identities that
//! hold least of the log (`holdings`) are carried over to its end.

mod folding;
mod holdings;
mod packing;
mod pruning;
pub mod tally;
pub mod thread;
