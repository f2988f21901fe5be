//! The audit log: one JSON line for every request and every change, in hash chains that the HSM
//! signs. docs/audit.md describes the format.

mod change;
mod configuration;
mod format;
mod provenance;
mod read;
mod unfinished;
mod write;

pub use change::{Action, Change};
pub use format::Chain;
pub use provenance::{Load, Provenance, Provenances, Signing, archive_in};
pub use read::entry::Entry;
pub use read::export::{Cursor, Exported, export};
pub use read::filter::Filter;
pub use read::reader::Reader;
pub use read::verify::{ChainReport, Start, Verified, verify};
pub use write::change_log::{ChangeLog, PendingChange};
pub use write::checkpointer::CheckpointSigner;
pub use write::line::{Client, RequestRecord};
pub use write::log::{AuditLog, AuditSettings, AuditStatus};
pub use write::recorder::Recorder;

#[cfg(test)]
mod tests;
