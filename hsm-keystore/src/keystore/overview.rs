//! Looking at many keys: listing them, and learning which have changed.

use std::collections::BTreeMap;

use super::Keystore;
use super::access::MOST_RECORDS;
use super::error::{KeyError, Result};
use super::format::{Edit, KeyInfo, Position, Record, Subject, path};

/// The keys that changed up to some write, each with its latest edit.
pub struct ChangedKeys {
    pub edits: BTreeMap<String, Edit>,
    /// Whether these are all the keys that there are.
    pub is_whole: bool,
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

    /// The next changes after `earlier`, or every key if there is none or the store's history is
    /// another by now. While nothing changes, it reads nothing.
    pub async fn changed_keys(&self, earlier: Option<&ChangedKeys>) -> Result<ChangedKeys> {
        let view = self.inner.view()?;
        let of_key = |(subject, edit)| match subject {
            Subject::Key(name) => Some((name, edit)),
            _ => None,
        };
        let later = match earlier {
            Some(earlier) if earlier.until == view.tip()?.position => Some(Vec::new()),
            Some(earlier) => self.inner.entries_after(&view.auth, earlier.until).await?,
            None => None,
        };
        let Some((earlier, later)) = earlier.zip(later) else {
            let until = self.inner.seen.mark().await?.position;
            let edits = self.inner.seen.all_edits().await?.into_iter().filter_map(of_key).collect();
            return Ok(ChangedKeys { edits, is_whole: true, until });
        };
        let until = later.last().map_or(earlier.until, |tip| tip.position);
        let changes = later.into_iter().flat_map(|tip| tip.entry.changes);
        let edits = changes.filter_map(|change| of_key((change.subject, change.edit))).collect();
        Ok(ChangedKeys { edits, is_whole: false, until })
    }

    async fn names_on(&self, shelf: &str, prefix: &str) -> Result<Vec<String>> {
        let paths = self.inner.store.paths(&format!("{shelf}{prefix}")).await?;
        self.inner.read(&[]).await?.0.tip()?;
        Ok(paths.iter().filter_map(|path| path::name_in(path)).map(str::to_owned).collect())
    }
}
