//! Letting the caller have the last word before a change to a key is committed.

use std::sync::Arc;

use futures_util::future::BoxFuture;

use super::Keystore;
use super::error::{KeyError, Result};
use super::view::View;
use super::write::Write;

/// Is asked only about a change that would really alter the store, and again at each retry.
pub trait Approver: Send + Sync {
    /// The change commits only while the store's documents are still of this generation, so an
    /// answer that takes them into account cannot be overtaken by a block or a bundle.
    fn approves(&self, generation: u64, adds_versions: bool) -> BoxFuture<'_, bool>;
}

impl Keystore {
    /// The same keystore, whose changes to keys need `approver`'s consent.
    pub fn approved_by(&self, approver: Arc<dyn Approver>) -> Self {
        Self { approver: Some(approver), ..self.clone() }
    }

    /// Every change that a client can ask for commits through here.
    pub(super) async fn commit_approved(&self, view: &Arc<View>, write: &Write) -> Result<bool> {
        let adds_versions = write.new_versions > 0;
        if adds_versions {
            // Or each of a client's retries would leave a draft in the copy and a record in the log.
            self.inner.require_writable(view).await?;
        }
        self.seek_approval(view, adds_versions).await?;
        self.inner.commit_in_group(view, write).await
    }

    pub(super) async fn seek_approval(&self, view: &View, adds_versions: bool) -> Result<()> {
        match &self.approver {
            Some(approver) if !approver.approves(view.generation, adds_versions).await => {
                Err(KeyError::NotApproved)
            }
            _ => Ok(()),
        }
    }
}
