//! What goes into a step and into a full segment.
//!
//! Neither holds the store still. Whatever changes during a read is in the journal, and is read
//! again. A record may therefore be newer than its segment's last write, but never older.

use std::collections::BTreeSet;

use super::Destination;
use super::assemble::gather;
use super::listing::Listing;
use super::segment::{DRAFT, Writer};
use crate::keystore::Inner;
use crate::keystore::error::{KeyError, Result};
use crate::keystore::format::{Id, Position, Subject, path};
use crate::keystore::write::{Found, MOST_RECORDS};
use crate::store::Entry;

/// etcd counts the whole rest of a range for every page, so pages should not be small.
const PAGE: usize = 1000;

impl Inner {
    /// Returns how far the copy now reaches, or `None` if the journal does not lead there.
    pub(super) async fn write_step(
        &self,
        mut writer: Writer<'_>,
        copy: Id,
        from: Position,
        drafts: Vec<Entry>,
    ) -> Result<Option<Position>> {
        let until = writer.view.tip()?.position;
        if !self.copy_writes(&mut writer, from, until).await? {
            return Ok(None);
        }
        for (path, value) in drafts {
            writer.put(format!("{DRAFT}{path}"), Some(value)).await?;
        }
        writer.finish(copy, Some(from.number), until).await?;
        Ok(Some(until))
    }

    /// `earlier` supplies what the store has lost, since this segment is going to replace it.
    pub(super) async fn write_full(
        &self,
        destination: &dyn Destination,
        copy: Id,
        earlier: &Listing,
    ) -> Result<()> {
        self.sync().await?;
        let view = self.remember_edits().await?;
        let (mut writer, mut refused) = (Writer::new(destination, view.clone()), Vec::new());
        if view.header.continuous_copy != Some(copy) {
            return Err(KeyError::Conflict);
        }
        // By what this node has seen, and not by the store's paths, so that a missing record shows.
        let mut next = Some(String::new());
        while let Some(start) = next {
            let names = Vec::from_iter(self.seen.keys_from(&start, PAGE).await?.into_keys());
            refused.extend(self.copy_records(&mut writer, &names).await?);
            next = names.last().map(|last| format!("{last}\0"));
        }
        for name in view.header.documents.keys() {
            refused.extend(self.copy_document(&mut writer, name).await?);
        }
        self.copy_the_rest(&mut writer).await?;

        if !refused.is_empty() {
            let held = gather(destination, earlier, &view.auth).await?.backup;
            // Another node may have compacted those files away, and this would replace its segment.
            if !held.gaps.is_empty() && Listing::of(destination).await?.base() != earlier.base() {
                return Err(KeyError::Conflict);
            }
            for path in refused {
                writer.put(path.clone(), held.entries.get(&path)?).await?;
            }
        }
        let now = self.sync().await?;
        writer.confirm(&now)?;
        let (from, to) = (view.tip()?.position, now.tip()?.position);
        match self.copy_writes(&mut writer, from, to).await? {
            true => writer.finish(copy, None, to).await,
            false => Err(KeyError::Conflict),
        }
    }

    /// The journal's entries after `from`, and what they changed. False if it breaks in between.
    async fn copy_writes(
        &self,
        writer: &mut Writer<'_>,
        mut from: Position,
        until: Position,
    ) -> Result<bool> {
        while from.number < until.number {
            let page = self.entries_after(&writer.view.auth, from).await?;
            let Some(page) = page.filter(|page| !page.is_empty()) else {
                // The entries may only be under a store key that came in a moment ago.
                return writer.confirm(&*self.sync().await?).map(|()| false);
            };
            let (mut subjects, mut paths) = (BTreeSet::new(), BTreeSet::new());
            for tip in page.into_iter().take_while(|tip| tip.position.number <= until.number) {
                from = tip.position;
                writer.put(tip.path(), Some(tip.stored)).await?;
                subjects.extend(tip.entry.changes.into_iter().map(|change| change.subject));
                for path in tip.entry.also {
                    match path::name_in(&path) {
                        Some(name) => subjects.insert(Subject::Key(name.into())),
                        None => paths.insert(path),
                    };
                }
            }

            let mut names = Vec::new();
            for subject in subjects {
                match subject {
                    Subject::Key(name) => names.push(name),
                    Subject::Document(name) => drop(self.copy_document(writer, &name).await?),
                    Subject::Custodians => {}
                }
            }
            self.copy_records(writer, &names).await?;
            for some in Vec::from_iter(paths).chunks(MOST_RECORDS) {
                let (view, values) = self.read(some).await?;
                writer.confirm(&view)?;
                for (path, value) in some.iter().zip(values) {
                    writer.put(path.clone(), value).await?;
                }
            }
        }
        Ok(true)
    }

    /// Returns the paths of those that are damaged or behind, which must not replace sound ones.
    async fn copy_records(&self, writer: &mut Writer<'_>, names: &[String]) -> Result<Vec<String>> {
        let mut refused = Vec::new();
        for some in names.chunks(MOST_RECORDS) {
            let (view, found) = self.find_all(some).await?;
            writer.confirm(&view)?;
            for Found { name, record, shelves } in found {
                match record {
                    Err(KeyError::Damaged(_) | KeyError::WentBack(_)) => {
                        refused.extend(path::shelves(&name));
                    }
                    Ok(_) | Err(KeyError::Newer(_)) => {
                        for (path, value) in path::shelves(&name).into_iter().zip(shelves) {
                            writer.put(path, value).await?;
                        }
                    }
                    Err(other) => return Err(other),
                }
            }
        }
        Ok(refused)
    }

    /// Returns its paths if it is damaged.
    async fn copy_document(&self, writer: &mut Writer<'_>, name: &str) -> Result<Vec<String>> {
        let Some(listed) = writer.view.header.documents.get(name).cloned() else {
            return Ok(Vec::new());
        };
        let paths = Vec::from_iter(listed.paths());
        let (view, parts) = self.read(&paths).await?;
        writer.confirm(&view)?;
        if listed.assemble(parts.iter().cloned()).is_none() {
            return Ok(paths);
        }
        for (path, part) in paths.into_iter().zip(parts) {
            writer.put(path, part).await?;
        }
        Ok(Vec::new())
    }

    /// Everything but the records and the documents, as it is.
    async fn copy_the_rest(&self, writer: &mut Writer<'_>) -> Result<()> {
        let mut next = Some(String::new());
        while let Some(start) = next.take() {
            for (path, value) in self.store.page("", &start, PAGE).await? {
                let mut done = [path::RECORDS, path::PARTS].into_iter();
                if let Some(prefix) = done.find(|prefix| path.starts_with(prefix)) {
                    next = Some(format!("{prefix}{}", char::MAX));
                    break;
                }
                next = Some(format!("{path}\0"));
                writer.put(path, Some(value)).await?;
            }
        }
        Ok(())
    }
}
