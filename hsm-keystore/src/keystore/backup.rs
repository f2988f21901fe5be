//! A copy of the whole store as it was at one moment.
//!
//! Taking and reading a copy need no HSM: it holds the stored bytes, and no secret. It is kept on
//! disk, so its size costs no memory.

use std::collections::BTreeSet;
use std::io::{self, Read, Write};

use jiff::Timestamp;

use super::backup_file;
use super::error::{KeyError, Result};
use super::format::{Authenticator, Header, Record, StoredDocument, path, peek};
use crate::recovery::RecoveryInfo;
use crate::store::{Scratch, Store, StoreError, StoreSettings};

pub struct Backup {
    pub(super) entries: Scratch,
    pub(super) taken_at: Timestamp,
    /// What was damaged or missing in the continuous copy that it was made from.
    pub gaps: Vec<String>,
    /// The names whose records are that copy's drafts.
    pub(super) drafted: BTreeSet<String>,
}

impl Backup {
    /// Copies a store, which may be in use.
    pub async fn of_store(settings: &StoreSettings) -> Result<Self> {
        Self::of(&Store::open(settings).await?).await
    }

    /// Reads a backup file, and refuses one that is cut short or altered by accident.
    pub fn read(file: impl Read) -> io::Result<Self> {
        let entries = Scratch::new().map_err(io::Error::other)?;
        let taken_at = backup_file::read(file, |(path, value)| {
            entries.put(&path, &value).map_err(io::Error::other)
        })?;
        Ok(Self::new(entries, taken_at))
    }

    pub fn write(&self, file: impl Write) -> io::Result<()> {
        let count = self.entries.count("").map_err(io::Error::other)?;
        let entries = self.entries.under("").map(|entry| entry.map_err(io::Error::other));
        backup_file::write(file, self.taken_at, count, entries)
    }

    pub fn taken_at(&self) -> Timestamp {
        self.taken_at
    }

    /// Every name that has a record: the live ones in byte order, and then the deleted.
    pub fn names(&self) -> impl Iterator<Item = Result<String>> + use<> {
        let entries = self.entries.clone();
        let name_at = move |path: String| {
            let Some(name) = path::name_in(&path) else { return Ok(None) };
            let [live, _] = path::shelves(name);
            let is_repeated = path != live && entries.get(&live)?.is_some();
            Ok((!is_repeated).then(|| name.to_owned()))
        };
        let records = self.entries.under(path::LIVE).chain(self.entries.under(path::DELETED));
        records.map(move |entry| name_at(entry?.0)).filter_map(Result::transpose)
    }

    /// What the copy says of its recovery key. Combining the shares is what checks it.
    pub fn recovery(&self) -> Result<Option<RecoveryInfo>> {
        Ok(self.unchecked_header()?.recovery.map(|recovery| recovery.info))
    }

    /// What the copy says of its documents whose names begin with `prefix`. A damaged one is `None`.
    pub fn documents(&self, prefix: &str) -> Result<Vec<(String, Option<Vec<u8>>)>> {
        let all = self.unchecked_header()?.documents.into_iter();
        let chosen = all.filter(|(name, _)| name.starts_with(prefix));
        chosen.map(|(name, listed)| Ok((name, self.document(&listed)?))).collect()
    }

    pub(super) fn new(entries: Scratch, taken_at: Timestamp) -> Self {
        Self { entries, taken_at, gaps: Vec::new(), drafted: BTreeSet::new() }
    }

    pub(super) async fn of(store: &Store) -> Result<Self> {
        let (taken_at, entries) = (Timestamp::now(), store.snapshot("").await?);
        if entries.get(path::HEADER)?.is_none() {
            return Err(absence_of(store).await.into());
        }
        Ok(Self::new(entries, taken_at))
    }

    pub(super) fn stored_header(&self) -> Result<Vec<u8>> {
        let header = self.entries.get(path::HEADER)?;
        header.ok_or_else(|| KeyError::Damaged("the backup has no header".into()))
    }

    pub(super) fn unchecked_header(&self) -> Result<Header> {
        peek(path::HEADER, &self.stored_header()?)
    }

    /// The inner error is the record's own.
    pub(super) fn record(
        &self,
        auth: &Authenticator,
        name: &str,
    ) -> Result<Result<Option<Record>>> {
        let [live, deleted] = path::shelves(name).map(|path| self.entries.get(&path));
        Ok(Record::decode(auth, name, [live?.as_deref(), deleted?.as_deref()]))
    }

    pub(super) fn put_record(
        &self,
        auth: &Authenticator,
        name: &str,
        record: &Record,
    ) -> Result<()> {
        let Self { entries, .. } = self;
        for (shelf, stored) in record.encode(auth, name) {
            stored.map_or_else(|| entries.remove(&shelf), |it| entries.put(&shelf, &it))?;
        }
        Ok(())
    }

    pub(super) fn document(&self, listed: &StoredDocument) -> Result<Option<Vec<u8>>> {
        let parts = listed.paths().map(|path| Ok(self.entries.get(&path)?));
        Ok(listed.assemble(parts.collect::<Result<Vec<_>>>()?))
    }
}

/// Why a store has no header.
pub(super) async fn absence_of(store: &Store) -> StoreError {
    match store.get([path::RESTORING]).await {
        Ok([Some(_)]) => StoreError::Unfinished(store.place().into()),
        _ => StoreError::Missing(store.place().into()),
    }
}
