//! What this node has seen of the store, kept in its state folder. The manual and the messages
//! call it the node's memory of the store.
//!
//! It is how far the journal had come, and the latest edit of every name. The first exposes a store
//! that was put back to a snapshot, and the second a single record that was removed or put back.
//! It also holds a copy of the header, without which no key opens.
//! The server shares the file with the commands that run beside it.

use std::collections::BTreeMap;
use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::edits::{DOCUMENT, EDITS, Edits, KEY, path_of};
use super::error::{KeyError, Result};
use super::format::{Digest, Edit, Id, Position, Subject, Tip};
use crate::store::{Place, Store, StoreError, StoreSettings, Transaction};

const FORMAT: u8 = 1;
const MARK: &str = "mark";
const HEADER: &str = "header";
const COPY: &str = "copy";
const PLACE: &str = "place";
/// Edits in one transaction of a reset.
const MOST_RESET: usize = 5_000;

pub struct SeenLog {
    file: Store,
    /// The header that the file is known to hold.
    kept: Mutex<Option<Digest>>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mark {
    format: u8,
    pub store: Id,
    pub position: Position,
    /// Changes when an operator accepts the store as it is.
    pub acceptance: Id,
}

impl SeenLog {
    pub fn path(state: &Path) -> PathBuf {
        state.join("store-seen.db")
    }

    pub async fn open(state: &Path) -> Result<Self> {
        let file = Store::open(&StoreSettings::Sqlite { path: Self::path(state) }).await?;
        Ok(Self { file, kept: None.into() })
    }

    pub async fn create(state: &Path) -> Result<Self> {
        (DirBuilder::new().recursive(true).mode(0o700).create(state)).map_err(|error| {
            KeyError::Setup(format!("cannot create {}: {error}", state.display()))
        })?;
        Store::create(&StoreSettings::Sqlite { path: Self::path(state) }).await?;
        Self::open(state).await
    }

    /// `None` if this node has never joined a store.
    pub async fn find_mark(&self) -> Result<Option<Mark>> {
        let Some(stored) = self.get(MARK).await? else { return Ok(None) };
        match self.parse::<Mark>(&stored)? {
            mark if mark.format == FORMAT => Ok(Some(mark)),
            _ => Err(self.unusable("it needs a later release of kesbox")),
        }
    }

    pub async fn mark(&self) -> Result<Mark> {
        self.find_mark().await?.ok_or_else(|| {
            KeyError::Setup(format!(
                "{} is missing, so this node has not joined the key store; check `state` in the \
                 configuration, or run `kesbox init --join`",
                self.file.place()
            ))
        })
    }

    pub async fn edits(&self, subjects: &[Subject]) -> Result<Vec<Option<Edit>>> {
        let stored = self.file.read(subjects.iter().map(path_of).collect()).await;
        let stored = stored.map_err(|error| self.unusable(error))?;
        stored.into_iter().map(|edit| edit.map(|edit| self.parse(&edit)).transpose()).collect()
    }

    /// The names of the documents that have been seen.
    pub async fn documents(&self) -> Result<Vec<String>> {
        let paths = self.file.paths(DOCUMENT).await.map_err(|error| self.unusable(error))?;
        Ok(paths.iter().map(|path| path[DOCUMENT.len()..].to_owned()).collect())
    }

    /// The latest edits of up to `limit` keys, beginning at the name `from`.
    pub async fn keys_from(&self, from: &str, limit: usize) -> Result<BTreeMap<String, Edit>> {
        let page = self.file.page(KEY, &format!("{KEY}{from}"), limit).await;
        let page = page.map_err(|error| self.unusable(error))?.into_iter();
        page.map(|(path, edit)| Ok((path[KEY.len()..].to_owned(), self.parse(&edit)?))).collect()
    }

    pub async fn all_edits(&self) -> Result<Edits> {
        let edits = Edits(self.file.snapshot(EDITS).await.map_err(|error| match error {
            // The working copy's fault, and not this file's.
            StoreError::Misconfigured(_) => error.into(),
            _ => self.unusable(error),
        })?);
        match edits.iter().find_map(Result::err) {
            Some(KeyError::Damaged(_)) => Err(self.unusable("an entry cannot be read")),
            other => other.map_or(Ok(edits), Err),
        }
    }

    /// Adds the entries that follow `from`. Returns false if another process has moved the mark.
    pub async fn advance(&self, from: Mark, entries: &[Tip]) -> Result<bool> {
        let position = entries.last().map_or(from.position, |last| last.position);
        let changes = entries.iter().flat_map(|tip| &tip.entry.changes);
        let edits = changes.map(|change| (path_of(&change.subject), Some(json(&change.edit))));
        self.write(Some(from), Mark { position, ..from }, edits.collect()).await
    }

    /// This node's `backup.to` when it last found that continuous copy, or first looked for it.
    pub async fn copy_place(&self, copy: Id) -> Result<Option<String>> {
        let Some(stored) = self.get(COPY).await? else { return Ok(None) };
        let (kept, place): (Id, _) = self.parse(&stored)?;
        Ok((kept == copy).then_some(place))
    }

    pub async fn keep_copy_place(&self, copy: Id, place: &str) -> Result<()> {
        self.keep(COPY, json(&(copy, place))).await
    }

    /// Where this node last opened the store.
    pub async fn store_place(&self) -> Result<Option<Place>> {
        self.get(PLACE).await?.map(|stored| self.parse(&stored)).transpose()
    }

    pub async fn keep_store_place(&self, settings: &StoreSettings) -> Result<()> {
        self.keep(PLACE, json(&Place::of(settings))).await
    }

    pub async fn header(&self) -> Result<Option<Vec<u8>>> {
        self.get(HEADER).await
    }

    /// Keeps the header that `tip` left, unless the mark has moved on and a later one may be there.
    pub async fn keep_header(&self, tip: &Tip, header: &[u8]) -> Result<()> {
        if *self.kept.lock() == Some(tip.entry.header) {
            return Ok(());
        }
        let (mark, writes) = (self.mark().await?, [(HEADER.into(), Some(header.to_vec()))]);
        if self.header().await?.as_deref() == Some(header)
            || (mark.position == tip.position
                && self.write(Some(mark), mark, writes.into()).await?)
        {
            *self.kept.lock() = Some(tip.entry.header);
        }
        Ok(())
    }

    /// Replaces all that was seen. Returns false if the mark is no longer `from`.
    ///
    /// A large difference takes several transactions. The mark goes last, so until then the node
    /// has neither joined nor accepted anything.
    pub async fn reset(
        &self,
        from: Option<Mark>,
        store: Id,
        position: Position,
        edits: &Edits,
    ) -> Result<bool> {
        let old = self.file.snapshot(EDITS).await.map_err(|error| self.unusable(error))?;
        let gone = old.under(EDITS).map(|entry| -> Result<_> {
            let (path, _) = entry?;
            Ok(edits.0.get(&path)?.is_none().then_some((path, None)))
        });
        let changed = edits.0.under(EDITS).map(|entry| {
            let (path, edit) = entry?;
            Ok((old.get(&path)?.as_ref() != Some(&edit)).then_some((path, Some(edit))))
        });
        let mut writes = Vec::new();
        for write in gone.chain(changed) {
            writes.extend(write?);
            if writes.len() == MOST_RESET && !self.commit(from, std::mem::take(&mut writes)).await?
            {
                return Ok(false);
            }
        }
        let mark = Mark { format: FORMAT, store, position, acceptance: Id::random() };
        self.write(from, mark, writes.into_iter().collect()).await
    }

    pub async fn try_writing(&self) -> Result<()> {
        let mark = json(&self.mark().await?);
        self.file.try_writing(MARK, &mark).await.map_err(|error| self.unusable(error))
    }

    async fn get(&self, path: &str) -> Result<Option<Vec<u8>>> {
        match self.file.get([path]).await {
            Ok([value]) => Ok(value),
            Err(StoreError::Missing(_)) => Ok(None),
            Err(error) => Err(self.unusable(error)),
        }
    }

    async fn keep(&self, path: &str, value: Vec<u8>) -> Result<()> {
        if self.get(path).await?.as_ref() != Some(&value) {
            let write = vec![(path.into(), Some(value))];
            let keeping = self.file.commit(Transaction { expect: Vec::new(), write });
            keeping.await.map_err(|error| self.unusable(error))?;
        }
        Ok(())
    }

    async fn write(
        &self,
        from: Option<Mark>,
        to: Mark,
        edits: BTreeMap<String, Option<Vec<u8>>>,
    ) -> Result<bool> {
        self.commit(from, [(MARK.into(), Some(json(&to)))].into_iter().chain(edits).collect()).await
    }

    async fn commit(
        &self,
        at: Option<Mark>,
        write: Vec<(String, Option<Vec<u8>>)>,
    ) -> Result<bool> {
        let expect = vec![(MARK.into(), at.as_ref().map(json))];
        self.file.commit(Transaction { expect, write }).await.map_err(|error| self.unusable(error))
    }

    fn parse<T: DeserializeOwned>(&self, stored: &[u8]) -> Result<T> {
        serde_json::from_slice(stored).map_err(|error| self.unusable(error))
    }

    pub fn unusable(&self, cause: impl Into<Cause>) -> KeyError {
        let Cause { why, remedy } = cause.into();
        let place = self.file.place();
        KeyError::Setup(format!(
            "cannot use {place}, this node's memory of the key store: {why}; {remedy}"
        ))
    }
}

/// A reason, without the advice that suits the key store itself.
pub struct Cause {
    why: String,
    remedy: &'static str,
}

impl From<StoreError> for Cause {
    fn from(error: StoreError) -> Self {
        // Removing a sound file would throw away what exposes a store that went back.
        let keep = |why| Self { why, remedy: "keep the file, and see to its disk and its owner" };
        match error {
            StoreError::Missing(_) => "it is missing".into(),
            StoreError::Hung(waited) => keep(format!("no answer in {waited:?}")),
            StoreError::Damaged(why) => why.as_str().into(),
            StoreError::Full(why)
            | StoreError::ReadOnly(why)
            | StoreError::Unreachable(why)
            | StoreError::Failed(why)
            | StoreError::Unfinished(why)
            | StoreError::Misconfigured(why) => keep(why),
        }
    }
}

impl From<serde_json::Error> for Cause {
    fn from(_: serde_json::Error) -> Self {
        "an entry cannot be read".into()
    }
}

impl From<&str> for Cause {
    fn from(why: &str) -> Self {
        let remedy = "if the file is lost or damaged, remove it and run `kesbox init --join`";
        Self { why: why.into(), remedy }
    }
}

fn json(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("stored types always serialise")
}
