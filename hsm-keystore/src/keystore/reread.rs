//! Comparing warm keys with their records, a few at a time.
//!
//! The journal tells of every change that kesbox makes, but not of a record that a disk or a person
//! has destroyed. Its key must stop encrypting, or the next restart takes that data with it.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use super::Inner;
use super::access::MOST_RECORDS;
use super::error::KeyError;
use super::format::{Id, Record};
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

    /// A key that is dropped here is loaded again by its next request, or refused.
    async fn reread(&self, warm: &[(Arc<str>, Id)]) {
        let names: Vec<_> = warm.iter().map(|(name, _)| name.to_string()).collect();
        match self.find_all(&names).await {
            Ok((view, found)) => {
                for ((name, edit), found) in warm.iter().zip(found) {
                    let is_same =
                        |record: &Record| record.edit.id == *edit && view.header.can_unwrap(record);
                    if !found.record.iter().flatten().any(is_same)
                        && self.cache.forget(name, *edit)
                        && let Err(fault) = found.record
                    {
                        tracing::error!(
                            "key {name:?} is no longer served; see `kesbox store check`: {fault}"
                        );
                    }
                }
            }
            // The store answers, but not for all of these, as when a page of its file is bad.
            Err(KeyError::Store(fault @ StoreError::Failed(_))) if self.read(&[]).await.is_ok() => {
                tracing::error!("cannot read the records of some warm keys: {fault}");
                for (name, edit) in warm {
                    self.cache.forget(name, *edit);
                }
            }
            // An outage, which the lease is for.
            Err(_) => {}
        }
    }
}
