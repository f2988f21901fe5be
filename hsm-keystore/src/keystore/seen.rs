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

use super::error::{KeyError, Result};
use super::format::{Digest, Edit, Id, Position, Subject, Tip};
use crate::store::{Store, StoreError, StoreSettings, Transaction};

const FORMAT: u8 = 1;
const MARK: &str = "mark";
const HEADER: &str = "header";
const EDITS: &str = "edit/";
const KEY: &str = "edit/key/";
const DOCUMENT: &str = "edit/document/";
const CUSTODIANS: &str = "edit/custodians";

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

    pub async fn all_edits(&self) -> Result<BTreeMap<Subject, Edit>> {
        let mut edits = BTreeMap::new();
        for (path, edit) in self.file.scan(EDITS).await.map_err(|error| self.unusable(error))? {
            let key = path.strip_prefix(KEY).map(|name| Subject::Key(name.into()));
            let document = path.strip_prefix(DOCUMENT).map(|name| Subject::Document(name.into()));
            let custodians = (path == CUSTODIANS).then_some(Subject::Custodians);
            let subject = key
                .or(document)
                .or(custodians)
                .ok_or_else(|| self.unusable("an entry is unknown"))?;
            edits.insert(subject, self.parse(&edit)?);
        }
        Ok(edits)
    }

    /// Adds the entries that follow `from`, unless another process has moved the mark meanwhile.
    pub async fn advance(&self, from: Mark, entries: &[Tip]) -> Result<()> {
        let position = entries.last().map_or(from.position, |last| last.position);
        let changes = entries.iter().flat_map(|tip| &tip.entry.changes);
        let edits = changes.map(|change| (path_of(&change.subject), Some(json(&change.edit))));
        self.write(Some(from), Mark { position, ..from }, edits.collect()).await.map(drop)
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
    pub async fn reset(
        &self,
        from: Option<Mark>,
        store: Id,
        position: Position,
        edits: &BTreeMap<Subject, Edit>,
    ) -> Result<bool> {
        let old = self.file.paths(EDITS).await.map_err(|error| self.unusable(error))?;
        let mut writes: BTreeMap<_, _> = old.into_iter().map(|path| (path, None)).collect();
        writes.extend(edits.iter().map(|(subject, edit)| (path_of(subject), Some(json(edit)))));
        let mark = Mark { format: FORMAT, store, position, acceptance: Id::random() };
        self.write(from, mark, writes).await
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

    async fn write(
        &self,
        from: Option<Mark>,
        to: Mark,
        edits: BTreeMap<String, Option<Vec<u8>>>,
    ) -> Result<bool> {
        let transaction = Transaction {
            expect: vec![(MARK.into(), from.as_ref().map(json))],
            write: [(MARK.into(), Some(json(&to)))].into_iter().chain(edits).collect(),
        };
        self.file.commit(transaction).await.map_err(|error| self.unusable(error))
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
            StoreError::Full(why) | StoreError::ReadOnly(why) => keep(why),
            StoreError::Unreachable(why)
            | StoreError::Failed(why)
            | StoreError::Misconfigured(why) => why.as_str().into(),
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

fn path_of(subject: &Subject) -> String {
    match subject {
        Subject::Key(name) => format!("{KEY}{name}"),
        Subject::Document(name) => format!("{DOCUMENT}{name}"),
        Subject::Custodians => CUSTODIANS.into(),
    }
}

fn json(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("stored types always serialise")
}
