//! The journal: a hash chain with one entry for each write, committed with it.
//!
//! It puts all writes in one order, tells nodes what to drop from their caches, and lets a node
//! recognise the history that it has seen. Unlike a database's revision numbers, it survives
//! compaction and moves between stores, and new writes cannot make an old snapshot look current.

use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Authenticator, Digest, Edit, Id, is_zero, path, peek};
use crate::keystore::error::{KeyError, Result};

#[derive(Clone, Serialize, Deserialize)]
pub struct JournalEntry {
    id: Id,
    pub previous: Option<Digest>,
    /// The header as this write left it.
    pub header: Digest,
    /// How many key versions the store has ever been given.
    pub versions_made: u64,
    pub changes: Vec<Change>,
    /// Earlier edits whose loss an operator has accepted.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub given_up: Vec<Id>,
    /// The paths that it wrote besides those of `changes`, so that a continuous copy can follow.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub also: Vec<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Change {
    pub subject: Subject,
    pub edit: Edit,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Subject {
    Key(String),
    Document(String),
    /// The recovery key, once it has been replaced.
    Custodians,
}

/// Names a journal entry, and with it the whole history up to there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    pub number: u64,
    pub digest: Digest,
    /// That of the store key which made the entry. A node remembers it, and refuses earlier ones.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub epoch: u32,
}

/// An authentic journal entry together with its stored form.
#[derive(Clone)]
pub struct Tip {
    pub position: Position,
    pub entry: JournalEntry,
    pub stored: Vec<u8>,
}

/// What the latest backup held. It is kept outside the journal, or restoring that very backup
/// would count as going back.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct BackupNote {
    pub at: Timestamp,
    pub versions_made: u64,
}

/// The header that a stored entry names, whether or not the entry is authentic.
pub fn header_named_by(stored: &[u8]) -> Option<Digest> {
    peek(path::JOURNAL, stored).ok().map(|entry: JournalEntry| entry.header)
}

impl Tip {
    /// An entry that follows no other.
    pub fn first(auth: &Authenticator, number: u64, header: &[u8], versions_made: u64) -> Self {
        let (id, header) = (Id::random(), Digest::of(header));
        let (changes, given_up, also) = Default::default();
        let entry =
            JournalEntry { id, previous: None, header, versions_made, changes, given_up, also };
        Self::encode(auth, number, entry)
    }

    pub fn next(
        &self,
        auth: &Authenticator,
        header: &[u8],
        new_versions: u64,
        changes: Vec<Change>,
        given_up: Vec<Id>,
    ) -> Self {
        let entry = JournalEntry {
            id: Id::random(),
            previous: Some(self.position.digest),
            header: Digest::of(header),
            versions_made: self.entry.versions_made + new_versions,
            changes,
            given_up,
            also: Vec::new(),
        };
        Self::encode(auth, self.position.number + 1, entry)
    }

    /// For an entry that has yet to be committed.
    pub fn also_writing(self, auth: &Authenticator, also: Vec<String>) -> Self {
        match also.is_empty() {
            true => self,
            false => Self::encode(auth, self.position.number, JournalEntry { also, ..self.entry }),
        }
    }

    /// Reads what should be entry `number`.
    pub fn decode(auth: &Authenticator, number: u64, stored: Vec<u8>) -> Option<Self> {
        let (entry, epoch) = auth.decode_dated(&path::journal(number), &stored).ok()?;
        Some(Self {
            position: Position { number, digest: Digest::of(&stored), epoch },
            entry,
            stored,
        })
    }

    /// Refuses an entry that a later release wrote, which must not pass for a break in the journal.
    pub fn check_format(auth: &Authenticator, number: u64, stored: &[u8]) -> Result<()> {
        match auth.decode_dated::<JournalEntry>(&path::journal(number), stored) {
            Err(newer @ KeyError::Newer(_)) => Err(newer),
            _ => Ok(()),
        }
    }

    /// Whether the store's last write can have been this one, and left this header. Each entry pins
    /// those before it, so only the last must be under the present store key.
    pub fn vouches_for(&self, auth: &Authenticator, header: &[u8]) -> bool {
        self.position.epoch == auth.epoch() && self.entry.header == Digest::of(header)
    }

    pub fn path(&self) -> String {
        path::journal(self.position.number)
    }

    fn encode(auth: &Authenticator, number: u64, entry: JournalEntry) -> Self {
        let stored = auth.encode(&path::journal(number), &entry);
        Self {
            position: Position { number, digest: Digest::of(&stored), epoch: auth.epoch() },
            entry,
            stored,
        }
    }
}

impl Position {
    /// Reads a run of the journal that should begin at this position: that entry, and the later
    /// ones. `None` if the run does not continue this history.
    pub fn follow(
        self,
        auth: &Authenticator,
        mut run: impl Iterator<Item = Vec<u8>>,
    ) -> Option<(Tip, Vec<Tip>)> {
        let own = Tip::decode(auth, self.number, run.next()?).filter(|tip| tip.position == self)?;
        let mut last = self;
        let later = run.map(|stored| {
            let tip = Tip::decode(auth, last.number + 1, stored)?;
            let follows =
                tip.entry.previous == Some(last.digest) && tip.position.epoch >= last.epoch;
            last = tip.position;
            follows.then_some(tip)
        });
        Some((own, later.collect::<Option<_>>()?))
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Key(name) => write!(f, "key {name:?}"),
            Self::Document(name) => write!(f, "document {name:?}"),
            Self::Custodians => f.write_str("the change of recovery custodians"),
        }
    }
}
