//! The writing side.
//!
//! A request is formatted and compressed on the core that served it (`recorder`), waits in a
//! bounded `backlog`, and is appended by one thread (`flusher`). Changes have a thread of their
//! own (`change_log`), and checkpoints a task (`checkpointer`).

pub mod appender;
mod backlog;
mod chains;
pub mod change_log;
pub mod checkpointer;
mod flusher;
pub mod line;
pub mod log;
pub mod recorder;
mod refusals;
mod retention;
mod subscribers;
