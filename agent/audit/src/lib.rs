//! The audit log: one JSON line for every request and every change, in hash chains that the HSM
//! signs. docs/formats.md describes the format.

mod access;
mod archive;
mod change;
mod configuration;
mod format;
mod log;
mod read;
mod syslog;
mod tidy;
mod unfinished;
mod write;

pub use access::{Access, Grant, Permission, Question, Use};
pub use archive::Archive;
pub use change::{Action, Change};
pub use format::Chain;
pub use log::{AuditLog, AuditSettings, AuditStatus};
pub use read::entry::Entry;
pub use read::export::{Cursor, Exported, export};
pub use read::feed::Feed;
pub use read::filter::{Filter, operation_name};
pub use read::labels::Labels;
pub use read::provenance::{Load, Provenance, Provenances, Signing, archive_in};
pub use read::reader::{Node, Reader};
pub use read::survey::{Gap, Loss};
pub use read::verify::{ChainReport, Start, Verified, verify};
pub use syslog::{SyslogSettings, SyslogStatus};
pub use write::change_log::{ChangeLog, PendingChange};
pub use write::checkpointer::CheckpointSigner;
pub use write::line::{Client, RequestRecord};
pub use write::recorder::Recorder;

#[cfg(test)]
mod tests;
