//! The reading side. Everything here streams, in memory that does not grow with the log.

pub mod entry;
pub mod export;
pub mod filter;
mod lines;
pub mod reader;
mod source;
pub mod verify;
mod walk;
