//! Key changes that a crash left without an outcome.
//!
//! The store may or may not have taken such a change. The next server looks, and logs what it
//! finds, so that the log alone answers the question.

use std::path::Path;

use anyhow::Result;
use jiff::Timestamp;
use serde::Serialize;

use super::change::Subject;
use super::format::event::format_time;
use super::{ChangeLog, Reader};

impl ChangeLog {
    /// Gives each unfinished key change from before `started` the outcome `interrupted`, with what
    /// `look_up` finds in the store under the key's name. After an error, call it again.
    pub async fn close_interrupted<T: Serialize, F: Future<Output = Result<T>>>(
        &self,
        started: Timestamp,
        look_up: impl Fn(String) -> F,
    ) -> Result<()> {
        let folder = self.folder().to_owned();
        for subject in tokio::task::spawn_blocking(move || unfinished(&folder, started)).await?? {
            let Some(key) = subject.key.clone() else { continue };
            let found = serde_json::to_value(look_up(key).await?)?;
            self.interrupted(&subject, found).await?;
        }
        Ok(())
    }
}

/// A crash leaves them at the end of the chain.
fn unfinished(folder: &Path, started: Timestamp) -> Result<Vec<Subject>> {
    let started = format_time(started);
    let mut reader = Reader::latest_changes(folder)?;
    let mut open: Vec<Subject> = Vec::new();
    while let Some(entry) = reader.next_entry()? {
        if entry.outcome.is_some() {
            open.retain(|subject| Some(&*subject.id) != entry.id);
        } else if entry.key().is_some() && *entry.time < *started {
            open.push(serde_json::from_str(entry.line)?);
        }
    }
    Ok(open)
}
