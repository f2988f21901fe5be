//! Comparing warm keys with their records, a few at a time.
//!
//! The journal tells of every change that kesbox makes, but not of a record that a disk or a person
//! has destroyed. Its key must stop encrypting, or the next restart takes that data with it.

use std::fmt::Display;
use std::slice;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use super::Inner;
use super::error::{KeyError, Result};
use super::format::Id;
use super::write::MOST_RECORDS;
use crate::store::StoreError;

/// Between reads, unless there are too many warm keys to get through in a [`ROUND`].
const PAUSE: Duration = Duration::from_secs(2);
const ROUND: Duration = Duration::from_secs(300);

impl Inner {
    pub(super) async fn reread_warm_keys(self: Arc<Self>) {
        loop {
            let warm = self.cache.warm();
            if warm.is_empty() {
                sleep(PAUSE).await;
            }
            let reads = warm.len().div_ceil(MOST_RECORDS) as u32;
            for some in warm.chunks(MOST_RECORDS) {
                self.reread(some).await;
                sleep(PAUSE.min(ROUND / reads)).await;
            }
        }
    }

    async fn reread(&self, warm: &[(Arc<str>, Id)]) {
        let Err(fault) = self.compare(warm).await else { return };
        if !self.is_fault_of_records(&fault).await {
            // An outage, which the lease is for.
            return;
        }
        // The fault may have passed, or lie in one page of the file. A sound key must stay: while
        // the HSM is away, it could not be loaded again.
        for one @ (name, edit) in warm {
            match self.compare(slice::from_ref(one)).await {
                Ok(()) => {}
                Err(fault) if self.is_fault_of_records(&fault).await => {
                    self.stop_serving(name, *edit, fault);
                }
                Err(_) => return,
            }
        }
    }

    /// Drops the keys whose records are no longer the ones that they were made from.
    async fn compare(&self, warm: &[(Arc<str>, Id)]) -> Result<()> {
        let names: Vec<_> = warm.iter().map(|(name, _)| name.to_string()).collect();
        let (view, found) = self.find_all(&names).await?;
        for ((name, edit), found) in warm.iter().zip(found) {
            match found.record {
                Ok(Some(record)) if record.edit.id == *edit && view.header.can_unwrap(&record) => {}
                // A change that the journal is about to tell of.
                Ok(Some(_)) => drop(self.cache.forget(name, *edit)),
                Ok(None) => self.stop_serving(name, *edit, "its record is gone"),
                Err(fault) => self.stop_serving(name, *edit, fault),
            }
        }
        Ok(())
    }

    /// Whether the store answers, though it did not for the records that were asked for.
    async fn is_fault_of_records(&self, fault: &KeyError) -> bool {
        matches!(fault, KeyError::Store(StoreError::Damaged(_) | StoreError::Failed(_)))
            && self.read(&[]).await.is_ok()
    }

    /// The key's next request loads it again, or is refused.
    fn stop_serving(&self, name: &str, edit: Id, why: impl Display) {
        if self.cache.forget(name, edit) {
            self.unreadable.add(name);
            tracing::error!("key {name:?} is no longer served; see `kesbox store check`: {why}");
        }
    }
}
