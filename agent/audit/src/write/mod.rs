//! The writing side.
//!
//! A request is formatted and compressed on the core that served it (`recorder`), waits in a
//! bounded `backlog`, and is appended by one thread (`flusher`). Changes have a thread of their
//! own (`change_log`), and checkpoints a task (`checkpointer`). `crate::log` starts them all.

pub mod appender;
mod backlog;
pub mod chains;
pub mod change_log;
pub mod checkpointer;
pub mod flusher;
pub mod line;
pub mod recorder;
mod refusals;
pub mod retention;
mod subscribers;
