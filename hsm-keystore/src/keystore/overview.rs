//! Looking at many keys: listing them, and learning which have changed.

use std::collections::BTreeMap;

use super::Keystore;
use super::error::{KeyError, Result};
use super::format::{Edit, KeyInfo, Position, Record, Subject, path};
use super::write::MOST_RECORDS;

const PAGE: usize = 1000;

/// Some keys that have changed, each with its latest edit, and the place to go on from.
pub struct ChangedKeys {
    pub edits: BTreeMap<String, Edit>,
    /// Whether this begins a walk through all keys, so that some seen earlier may be gone.
    pub is_first: bool,
    /// Whether the next call will have more at once.
    pub has_more: bool,
    /// The last name so far, during a walk. The journal from `until` follows the walk.
    walked_to: Option<String>,
    until: Position,
}

impl Keystore {
    /// The live keys whose names begin with `prefix`, in byte order.
    pub async fn list(&self, prefix: &str) -> Result<Vec<String>> {
        self.names_on(path::LIVE, prefix).await
    }

    /// The same for the keys that are deleted and can be restored.
    pub async fn list_deleted(&self, prefix: &str) -> Result<Vec<String>> {
        let mut names = Vec::new();
        for some in self.names_on(path::DELETED, prefix).await?.chunks(MOST_RECORDS) {
            let is_purged = |record: &Record| record.versions.is_empty();
            // A damaged record may yet be mended, so it is listed.
            let found = self.inner.find_all(some).await?.1.into_iter();
            let kept = found.filter(|it| !matches!(&it.record, Ok(Some(it)) if is_purged(it)));
            names.extend(kept.map(|found| found.name));
        }
        Ok(names)
    }

    /// [`Keystore::describe`] for each name. The outer error is one that would stop them all.
    pub async fn describe_each(&self, names: &[String]) -> Result<Vec<Result<KeyInfo>>> {
        let mut described = Vec::new();
        for some in names.chunks(MOST_RECORDS) {
            let found = self.inner.find_all(some).await?.1.into_iter();
            described.extend(found.map(|it| it.record?.ok_or(KeyError::NotFound)?.describe()));
        }
        Ok(described)
    }

    /// What follows `earlier`. It walks through every key first, and again if the store's history
    /// has become another. While nothing changes, it reads nothing.
    pub async fn changed_keys(&self, earlier: Option<&ChangedKeys>) -> Result<ChangedKeys> {
        let view = self.inner.view()?;
        let later = match earlier {
            Some(ChangedKeys { walked_to: Some(name), until, .. }) => {
                return self.walk(name, *until).await;
            }
            Some(earlier) if earlier.until == view.tip()?.position => Some(Vec::new()),
            Some(earlier) => self.inner.entries_after(&view.auth, earlier.until).await?,
            None => None,
        };
        let Some((earlier, later)) = earlier.zip(later) else {
            return self.walk("", self.inner.seen.mark().await?.position).await;
        };
        let until = later.last().map_or(earlier.until, |tip| tip.position);
        let has_more = !later.is_empty() && until.number < view.tip()?.position.number;
        let changes = later.into_iter().flat_map(|tip| tip.entry.changes);
        let edits = changes.filter_map(|change| match change.subject {
            Subject::Key(name) => Some((name, change.edit)),
            _ => None,
        });
        Ok(ChangedKeys {
            edits: edits.collect(),
            is_first: false,
            has_more,
            walked_to: None,
            until,
        })
    }

    async fn walk(&self, from: &str, until: Position) -> Result<ChangedKeys> {
        let edits = self.inner.seen.keys_from(from, PAGE).await?;
        let walked_to = edits.keys().next_back().filter(|_| edits.len() == PAGE).cloned();
        Ok(ChangedKeys { edits, is_first: from.is_empty(), has_more: true, walked_to, until })
    }

    async fn names_on(&self, shelf: &str, prefix: &str) -> Result<Vec<String>> {
        let paths = self.inner.store.paths(&format!("{shelf}{prefix}")).await?;
        self.inner.read(&[]).await?.0.tip()?;
        Ok(paths.iter().filter_map(|path| path::name_in(path)).map(str::to_owned).collect())
    }
}
