//! The part of a configuration that decides who is served, logged whenever it is new.

use std::path::Path;

use anyhow::Result;
use serde_json::{Map, Value};

use super::{Change, ChangeLog, Reader};

impl ChangeLog {
    /// Like [`apply`](Self::apply), but logs nothing if the log already has this configuration in
    /// force. So renewals do not grow a chain that is never pruned, and a server can start again
    /// on a full disk.
    pub async fn configure(
        &self,
        change: Change,
        work: impl Future<Output = Result<()>>,
    ) -> Result<Result<()>> {
        let folder = self.folder().to_owned();
        // If the log cannot tell, one record too many does no harm.
        match tokio::task::spawn_blocking(move || in_force(&folder)).await? {
            Ok(Some(details)) if details == change.details => Ok(work.await),
            _ => self.apply(change, work).await,
        }
    }
}

/// The details of the latest configuration, if it is recent and is known to have taken effect.
fn in_force(folder: &Path) -> Result<Option<Map<String, Value>>> {
    let mut reader = Reader::latest_changes(folder)?;
    let (mut latest, mut is_done) = (None, false);
    while let Some(entry) = reader.next_entry()? {
        if entry.action == Some("configuration") {
            is_done = entry.outcome == Some("done");
            if let Some(details) = entry.details {
                latest = Some(serde_json::from_str(details.get())?);
            }
        }
    }
    Ok(latest.filter(|_| is_done))
}
