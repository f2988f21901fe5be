//! What the store holds, as plain data. Nothing here does I/O. `docs/formats.md` has the paths.
//!
//! Format 2 grows by optional fields and new variants, with no conversion: a release that does not
//! know one refuses the value as newer. What all nodes must heed goes in the header, which shuts
//! earlier releases out of the whole store.

mod envelope;
mod header;
mod heritage;
mod journal;
mod record;

use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

pub use envelope::{Authenticator, NEWEST_FORMAT, peek};
pub use header::{Epoch, Header, MOST_HSMS, Recovery, StoredDocument, Wrapping};
pub use heritage::Heritage;
pub use journal::{BackupNote, Change, Position, Subject, Tip, header_named_by};
pub use record::{Deletion, KeyInfo, Protection, Record, StoredVersion, VersionInfo};

pub mod path {
    use super::{Digest, Id};

    pub const HEADER: &str = "header";
    pub const BACKUP_NOTE: &str = "backup";
    /// Present while a backup is being restored, and the header is not.
    pub const RESTORING: &str = "restoring";
    pub const COPIES: &str = "copy/";
    pub const JOURNAL: &str = "journal/";
    /// Both shelves of records, so that one range sees a record that is moving between them.
    pub const RECORDS: &str = "key/";
    pub const PARTS: &str = "part/";
    pub const LIVE: &str = "key/live/";
    pub const DELETED: &str = "key/deleted/";

    pub fn journal(number: u64) -> String {
        format!("{JOURNAL}{number:016}")
    }

    /// `None` for a path that no journal entry would have.
    pub fn number_in(path: &str) -> Option<u64> {
        let number = path.strip_prefix(JOURNAL)?.parse().ok()?;
        (path == journal(number) && number < u64::MAX / 2).then_some(number)
    }

    /// The two places where a name's record may be: live, and deleted.
    pub fn shelves(name: &str) -> [String; 2] {
        [LIVE, DELETED].map(|shelf| format!("{shelf}{name}"))
    }

    pub fn name_in(path: &str) -> Option<&str> {
        path.strip_prefix(LIVE).or_else(|| path.strip_prefix(DELETED))
    }

    /// Where a value is kept that was overwritten at `path`.
    pub fn replaced(path: &str, value: &[u8]) -> String {
        format!("{}{}", all_replaced(path), hex::encode(&Digest::of(value).0[..8]))
    }

    pub fn all_replaced(path: &str) -> String {
        format!("replaced/{path}/")
    }

    /// Where a version's secret is kept under a wrapping key other than the one in its record.
    /// With all its copies, a record would not fit one etcd request.
    pub fn copy(wrapping: Id, version: Id) -> String {
        format!("{}{version}", copies_under(wrapping))
    }

    pub fn copies_under(wrapping: Id) -> String {
        format!("{COPIES}{wrapping}/")
    }

    pub const USES: &str = "used/";

    pub fn uses(name: &str) -> String {
        format!("{USES}{name}")
    }

    pub fn part(document: Id, index: usize) -> String {
        format!("{PARTS}{document}/{index:02}")
    }
}

/// A random name, written as 32 hexadecimal digits.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Id(#[serde(with = "hex")] [u8; 16]);

/// A SHA-256 hash.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Digest(#[serde(with = "hex")] pub [u8; 32]);

/// The latest change to a record or a document.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Edit {
    /// Counts from 1 for each name.
    pub number: u64,
    /// Tells apart edits that got the same number in two histories of one store.
    pub id: Id,
    pub action: Action,
    pub at: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Created,
    Rotated,
    Deleted,
    Restored,
    Purged,
    Written,
}

impl Id {
    pub(super) fn random() -> Self {
        Self(crate::crypto::random())
    }

    /// It names the epoch, so that an earlier key cannot be passed off as a later one.
    pub(super) fn store_key_binding(self, epoch: u32) -> Vec<u8> {
        match epoch {
            0 => self.binding("store key"),
            _ => self.binding(&format!("store key {epoch}")),
        }
    }

    /// What ties a wrapped or sealed secret to this store, and to its purpose there.
    pub(super) fn binding(self, purpose: &str) -> Vec<u8> {
        format!("kesbox 1 store {self} {purpose}").into_bytes()
    }
}

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        Self(Sha256::digest(bytes).into())
    }
}

fn is_zero(number: &u32) -> bool {
    *number == 0
}

impl Edit {
    pub(super) fn after(previous: Option<&Self>, action: Action) -> Self {
        let number = previous.map_or(1, |previous| previous.number + 1);
        Self { number, id: Id::random(), action, at: Timestamp::now() }
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", u128::from_be_bytes(self.0))
    }
}

impl fmt::Debug for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl fmt::Display for Edit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let action = format!("{:?}", self.action).to_lowercase();
        write!(f, "{action} at {:.0} (change {})", self.at, self.number)
    }
}

/// Bytes that JSON holds as base64.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Blob(pub Vec<u8>);

impl TryFrom<String> for Blob {
    type Error = base64::DecodeError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        base64::Engine::decode(&base64::prelude::BASE64_STANDARD, text).map(Self)
    }
}

impl From<Blob> for String {
    fn from(blob: Blob) -> Self {
        base64::Engine::encode(&base64::prelude::BASE64_STANDARD, blob.0)
    }
}
