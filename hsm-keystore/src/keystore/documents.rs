//! Documents: named values that the fleet shares, such as its last accepted bundle.
//!
//! The authenticated header lists each with its digest, so none can be altered or removed alone.

use std::sync::Arc;

use tokio::sync::watch;

use super::Keystore;
use super::access::Attempts;
use super::error::{KeyError, Result};
use super::follow::Confirmation;
use super::format::{Action, Change, Digest, Edit, StoredDocument, Subject};
use super::view::View;
use super::write::Write;
use crate::store::{MOST_BYTES, Transaction};

pub const LARGEST_DOCUMENT: usize = 32 << 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Document {
    /// Counts the writes, from 1.
    pub revision: u64,
    pub value: Vec<u8>,
}

impl Keystore {
    /// `None` only when it is certain that the document has never been written.
    pub async fn document(&self, name: &str) -> Result<Option<Document>> {
        let attempts = Attempts::new();
        loop {
            let (view, listed) = self.listed(name).await?;
            let Some(listed) = listed else { return Ok(None) };
            let (now, parts) = self.inner.read(&listed.paths().collect::<Vec<_>>()).await?;
            if let Some(value) = listed.assemble(parts) {
                return Ok(Some(Document { revision: listed.edit.number, value }));
            }
            if now.stored_header == view.stored_header {
                return Err(KeyError::Damaged(format!("the stored document {name:?} was altered")));
            }
            attempts.again()?;
        }
    }

    /// The names that begin with `prefix`.
    pub async fn document_names(&self, prefix: &str) -> Result<Vec<String>> {
        let seen = self.inner.seen.documents().await?;
        let (view, _) = self.inner.read(&[]).await?;
        // What a store that went back has lost still counts as having been there.
        let mut names: Vec<_> = view.header.documents.keys().cloned().chain(seen).collect();
        names.retain(|name| name.starts_with(prefix));
        names.sort();
        names.dedup();
        Ok(names)
    }

    /// Writes a document if its revision is still `expected`, and returns the new revision.
    pub async fn put_document(
        &self,
        name: &str,
        expected: Option<u64>,
        value: &[u8],
    ) -> Result<u64> {
        if value.len() > LARGEST_DOCUMENT {
            let limit = LARGEST_DOCUMENT >> 20;
            return Err(KeyError::Setup(format!("document {name:?} is over {limit} MiB")));
        }
        let (view, old) = self.listed(name).await?;
        view.tip()?;
        let old_edit = old.map(|old| old.edit);
        if old_edit.map(|edit| edit.number) != expected {
            return Err(KeyError::Conflict);
        }
        let new = StoredDocument {
            edit: Edit::after(old_edit.as_ref(), Action::Written),
            parts: value.len().div_ceil(MOST_BYTES),
            digest: Digest::of(value),
        };

        // Nothing refers to the parts until the header does.
        self.write_parts(&new, value).await?;
        match self.switch(name, old_edit, &new).await {
            Err(KeyError::Conflict) => {
                let write = new.paths().map(|path| (path, None)).collect();
                self.inner.store.commit(Transaction { expect: Vec::new(), write }).await?;
                Err(KeyError::Conflict)
            }
            other => other.map(|()| new.edit.number),
        }
    }

    /// Signals after each catch-up with the store. The generation rises whenever a document may
    /// have changed, on this node or another.
    pub fn document_changes(&self) -> watch::Receiver<Confirmation> {
        self.inner.confirmations.subscribe()
    }

    /// One at a time, as etcd takes no more.
    pub(super) async fn write_parts(&self, document: &StoredDocument, value: &[u8]) -> Result<()> {
        for (path, part) in document.paths().zip(value.chunks(MOST_BYTES)) {
            let write = vec![(path, Some(part.to_vec()))];
            self.inner.store.commit(Transaction { expect: Vec::new(), write }).await?;
        }
        Ok(())
    }

    pub(super) async fn listed(&self, name: &str) -> Result<(Arc<View>, Option<StoredDocument>)> {
        let subject = [Subject::Document(name.into())];
        let seen = self.inner.seen.edits(&subject).await?.pop().flatten();
        let (view, _) = self.inner.read(&[]).await?;
        let listed = view.header.documents.get(name).cloned();
        view.check_edit(&subject[0], seen.as_ref(), listed.as_ref().map(|listed| &listed.edit))?;
        Ok((view, listed))
    }

    async fn switch(&self, name: &str, from: Option<Edit>, to: &StoredDocument) -> Result<()> {
        let attempts = Attempts::new();
        loop {
            let (view, old) = self.listed(name).await?;
            if old.as_ref().map(|old| old.edit) != from {
                return Err(KeyError::Conflict);
            }
            let mut header = view.header.successor();
            header.documents.insert(name.into(), to.clone());
            let mut write = Write::of_header(header);
            write.entries.extend(old.iter().flat_map(StoredDocument::paths).map(|old| (old, None)));
            write.changes.push(Change { subject: Subject::Document(name.into()), edit: to.edit });
            if self.inner.commit(&view, &write).await? {
                return Ok(());
            }
            attempts.again()?;
        }
    }
}
