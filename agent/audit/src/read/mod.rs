//! The reading side. Everything here streams: only an index of what was pruned grows with the log.

pub mod details;
pub mod entry;
pub mod export;
pub mod feed;
pub mod filter;
pub mod labels;
mod lines;
pub mod provenance;
pub mod reader;
pub mod source;
pub mod survey;
mod text_file;
pub mod verify;
pub mod walk;
