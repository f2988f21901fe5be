//! One transaction while it is put together: what was found, and what is to take its place.

use super::error::Result;
use super::format::{Authenticator, Change, Header, Id, Record, Subject, path};
use super::spare_changes::SpareChanges;
use super::view::View;
use crate::store::{MOST_BYTES, MOST_WRITES};

/// Records in one read or write: each has two shelves, and the header and journal need room.
pub const MOST_RECORDS: usize = MOST_WRITES / 2 - 2;

/// What the store had for one name.
pub struct Found {
    pub name: String,
    /// `Ok(None)` only when it is certain that the name has never been used.
    pub record: Result<Option<Record>>,
    pub shelves: [Option<Vec<u8>>; 2],
}

/// One transaction, not yet given its place in the journal.
#[derive(Clone, Default)]
pub struct Write {
    /// What was read to prepare it.
    pub unchanged: Vec<(String, Option<Vec<u8>>)>,
    pub entries: Vec<(String, Option<Vec<u8>>)>,
    pub spares: SpareChanges,
    pub changes: Vec<Change>,
    pub given_up: Vec<Id>,
    pub new_versions: u64,
    pub header: Option<Header>,
    /// The store key that `header` brings in, if it has a new one.
    pub new_key: Option<Authenticator>,
}

impl Found {
    pub fn size(&self) -> usize {
        self.shelves.iter().flatten().map(Vec::len).sum()
    }

    /// Whether the store holds just what [`Write::put`] writes for this record.
    pub fn is_stored_as(&self, auth: &Authenticator, record: &Record) -> bool {
        let [(_, stored), _] = record.encode(auth, &self.name);
        self.shelves.contains(&stored)
    }
}

impl Write {
    /// Replaces what was found, and tells the other nodes.
    pub fn edit(&mut self, view: &View, found: &Found, record: &Record) {
        self.put(view, found, record);
        self.changes.push(Change { subject: Subject::Key(found.name.clone()), edit: record.edit });
    }

    /// Replaces what was found with a record that means the same, so caches stay as they are.
    pub fn put(&mut self, view: &View, found: &Found, record: &Record) {
        self.rests_on(found);
        self.entries.extend(record.encode(&view.auth, &found.name));
        let old = found.record.as_ref().ok().and_then(Option::as_ref);
        self.spares.note(view, &found.name, old, record);
    }

    /// Makes the write conditional on the record being as it was found.
    pub fn rests_on(&mut self, found: &Found) {
        self.unchanged.extend(path::shelves(&found.name).into_iter().zip(found.shelves.clone()));
    }

    /// The paths that it alters and `changes` does not tell of. Format 1 has no use for them.
    pub fn unannounced(&self, auth: &Authenticator) -> Vec<String> {
        let is_announced = |name| {
            self.changes.iter().any(|it| matches!(&it.subject, Subject::Key(key) if key == name))
        };
        let altered =
            self.entries.iter().filter(|it| auth.format() > 1 && !self.unchanged.contains(it));
        let paths = altered.map(|(path, _)| path);
        paths.filter(|path| !path::name_in(path).is_some_and(is_announced)).cloned().collect()
    }

    pub fn subjects(&self) -> impl Iterator<Item = &Subject> {
        self.changes.iter().map(|change| &change.subject)
    }

    /// Whether both writes to records, and their copies under other HSMs, fit in one transaction.
    pub fn has_room_for(&self, other: &Self) -> bool {
        let values =
            [self, other].into_iter().flat_map(|it| it.unchanged.iter().chain(&it.entries));
        let size: usize = values.filter_map(|(_, value)| Some(value.as_ref()?.len())).sum();
        size <= MOST_BYTES / 2
            && self.changes.len() + other.changes.len() <= MOST_RECORDS
            && SpareChanges::fit_beside(
                self.entries.len() + other.entries.len(),
                &[&self.spares, &other.spares],
            )
    }

    pub fn absorb(&mut self, other: &Self) {
        self.unchanged.extend_from_slice(&other.unchanged);
        self.entries.extend_from_slice(&other.entries);
        self.changes.extend_from_slice(&other.changes);
        self.spares.absorb(&other.spares);
        self.new_versions += other.new_versions;
    }

    pub fn of_header(header: Header) -> Self {
        Self { header: Some(header), ..Self::default() }
    }

    /// For when the store's keys change, so that its earlier backups need keys that are going away.
    pub fn outdating_backups(mut self) -> Self {
        self.entries.push((path::BACKUP_NOTE.into(), None));
        self
    }
}
