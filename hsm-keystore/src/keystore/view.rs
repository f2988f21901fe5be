//! What a node takes the store to be, between two catch-ups.

use std::sync::Arc;

use super::error::{KeyError, Result};
use super::format::{Authenticator, BackupNote, Edit, Header, Subject, Tip};

/// The store as it was when this node last caught up with it.
pub struct View {
    pub auth: Arc<Authenticator>,
    pub header: Header,
    pub stored_header: Vec<u8>,
    /// The last journal entry, or why the store counts as having gone back.
    pub tip: std::result::Result<Tip, String>,
    /// Whether it has gone back to a store key that this node saw replaced.
    pub is_under_earlier_key: bool,
    pub backup: Option<BackupNote>,
    /// Rises whenever this process sees that the documents may have changed.
    pub generation: u64,
}

impl View {
    /// Refuses if the store has gone back.
    pub fn tip(&self) -> Result<&Tip> {
        self.tip.as_ref().map_err(|why| KeyError::WentBack(why.clone()))
    }

    /// Nodes of the first release may share a store of format 1, and would not heed `what`.
    pub fn require_format_2(&self, what: &'static str) -> Result<()> {
        if self.auth.format() >= 2 { Ok(()) } else { Err(KeyError::NeedsUpgrade(what)) }
    }

    /// Refuses a record or document that is older than what this node has seen of it.
    pub fn check_edit(
        &self,
        subject: &Subject,
        seen: Option<&Edit>,
        stored: Option<&Edit>,
    ) -> Result<()> {
        if self.is_under_earlier_key {
            // Anything in it may be forged, down to the edits that this node has seen.
            self.tip()?;
        }
        let Some(seen) = seen else { return Ok(()) };
        // A higher number is a later edit only within one history.
        let is_later = |stored: &Edit| self.tip.is_ok() && stored.number > seen.number;
        if stored.is_some_and(|stored| stored.id == seen.id || is_later(stored)) {
            return Ok(());
        }
        Err(KeyError::WentBack(format!("it lacks {subject} as {seen}")))
    }
}
