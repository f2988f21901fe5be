//! A record: every version that one name has, live or deleted, and the rules for changing them.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Action, Authenticator, Blob, Digest, Edit, Id, path};
use crate::crypto::Cipher;
use crate::hsm::Wrapped;
use crate::keystore::error::{KeyError, Result};

/// One etcd request holds the old and the new record, which at this size fit even with RSA-4096.
pub const MOST_VERSIONS: usize = 400;

#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    pub edit: Edit,
    /// Numbers are never used twice, even after a purge.
    last_number: u32,
    /// In the order of their numbers.
    pub versions: Vec<StoredVersion>,
    /// Fingerprints of what a migration brought in, so that a later one does not undo a purge.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub migrated: Vec<Digest>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct StoredVersion {
    pub info: VersionInfo,
    pub secret: Protection,
}

/// A version's master key and HMAC key, in the forms that may be stored.
#[derive(Clone, Serialize, Deserialize)]
pub struct Protection {
    pub wrapping: Id,
    pub wrapped: Wrapped,
    pub seal: Option<Blob>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct VersionInfo {
    pub id: Id,
    pub number: u32,
    pub cipher: Cipher,
    /// Keys from old KES releases have no date and no creator.
    pub created_at: Option<Timestamp>,
    pub created_by: Option<String>,
    pub deleted: Option<Deletion>,
    /// Whether this is the version that encrypts.
    pub current: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Deletion {
    pub at: Timestamp,
    pub by: Option<String>,
}

/// A live key. The date and the creator are those of its oldest live version.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KeyInfo {
    pub cipher: Cipher,
    pub created_at: Option<Timestamp>,
    pub created_by: Option<String>,
    /// The number of the current version.
    pub version: u32,
    /// How many versions are live.
    pub versions: usize,
}

impl Record {
    /// Reads a name's two shelves, of which at most one holds a record.
    pub fn decode(
        auth: &Authenticator,
        name: &str,
        shelves: [Option<&[u8]>; 2],
    ) -> Result<Option<Self>> {
        let [live, deleted] = path::shelves(name);
        match shelves {
            [None, None] => Ok(None),
            [Some(stored), None] => auth.decode(&live, stored).map(Some),
            [None, Some(stored)] => auth.decode(&deleted, stored).map(Some),
            [Some(_), Some(_)] => {
                Err(KeyError::Damaged(format!("the store has both {live:?} and {deleted:?}")))
            }
        }
    }

    /// The writes that put this record on its shelf and clear the other.
    pub fn encode(&self, auth: &Authenticator, name: &str) -> [(String, Option<Vec<u8>>); 2] {
        let mut shelves = path::shelves(name);
        if self.current().is_none() {
            shelves.reverse();
        }
        let [own, other] = shelves;
        let stored = auth.encode(&own, self);
        [(own, Some(stored)), (other, None)]
    }

    pub fn current(&self) -> Option<&VersionInfo> {
        self.versions.iter().map(|version| &version.info).find(|info| info.current)
    }

    /// Oldest first.
    pub fn live(&self) -> impl Iterator<Item = &StoredVersion> {
        self.versions.iter().filter(|version| version.info.deleted.is_none())
    }

    pub fn describe(&self) -> Result<KeyInfo> {
        let (current, oldest) = self.current().zip(self.live().next()).ok_or(KeyError::NotFound)?;
        Ok(KeyInfo {
            cipher: current.cipher,
            created_at: oldest.info.created_at,
            created_by: oldest.info.created_by.clone(),
            version: current.number,
            versions: self.live().count(),
        })
    }

    /// Gives `version` the next number and makes it the current one.
    pub fn with_version(old: Option<&Self>, mut version: StoredVersion) -> Result<Self> {
        let mut versions = old.map_or(Vec::new(), |old| old.versions.clone());
        if versions.len() >= MOST_VERSIONS {
            return Err(KeyError::TooManyVersions);
        }
        let is_live = old.and_then(Self::current).is_some();
        let action = if is_live { Action::Rotated } else { Action::Created };
        let last_number = old.map_or(0, |old| old.last_number) + 1;
        versions.iter_mut().for_each(|older| older.info.current = false);
        (version.info.number, version.info.current) = (last_number, true);
        versions.push(version);
        let edit = Edit::after(old.map(|old| &old.edit), action);
        let migrated = old.map_or(Vec::new(), |old| old.migrated.clone());
        Ok(Self { edit, last_number, versions, migrated })
    }

    pub fn delete(&mut self, by: Option<&str>) -> Result<()> {
        self.current().ok_or(KeyError::NotFound)?;
        self.edit = Edit::after(Some(&self.edit), Action::Deleted);
        for StoredVersion { info, .. } in &mut self.versions {
            info.current = false;
            info.deleted
                .get_or_insert_with(|| Deletion { at: self.edit.at, by: by.map(Into::into) });
        }
        Ok(())
    }

    /// A key that is live keeps its current version; restored ones go beneath it.
    pub fn restore(&mut self, chosen: impl Fn(&VersionInfo) -> bool) -> Result<KeyInfo> {
        let was_live = self.current().is_some();
        let mut newest = None;
        for StoredVersion { info, .. } in &mut self.versions {
            if info.deleted.is_some() && chosen(info) {
                info.deleted = None;
                newest = Some(info);
            }
        }
        newest.ok_or(KeyError::NothingDeleted)?.current = !was_live;
        self.edit = Edit::after(Some(&self.edit), Action::Restored);
        self.describe()
    }

    pub fn purge(&mut self, chosen: impl Fn(&VersionInfo) -> bool) -> Result<Vec<VersionInfo>> {
        let is_doomed =
            |version: &mut StoredVersion| version.info.deleted.is_some() && chosen(&version.info);
        let purged: Vec<_> =
            self.versions.extract_if(.., is_doomed).map(|gone| gone.info).collect();
        if purged.is_empty() {
            return Err(KeyError::NothingDeleted);
        }
        self.edit = Edit::after(Some(&self.edit), Action::Purged);
        Ok(purged)
    }
}

impl VersionInfo {
    /// What ties this version's secret to the store, the name and the version.
    pub(in crate::keystore) fn binding(&self, store: Id, name: &str) -> Vec<u8> {
        store.binding(&format!("version {} of {name}", self.id))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fullest_record_can_be_deleted_and_rewritten_within_one_etcd_request() {
        let identity = "a".repeat(64);
        let info = VersionInfo {
            id: Id::random(),
            number: 0,
            cipher: Cipher::ChaCha20,
            created_at: Some(Timestamp::now()),
            created_by: Some(identity.clone()),
            deleted: None,
            current: false,
        };
        // RSA-4096 with a signature and a long label.
        let wrapped = Wrapped::from_bytes(vec![0; 800]);
        let secret = Protection { wrapping: Id::random(), wrapped, seal: Some(Blob(vec![0; 121])) };
        let mut record = Record::with_version(None, StoredVersion { info, secret }).unwrap();
        for _ in 1..MOST_VERSIONS {
            record = Record::with_version(Some(&record), record.versions[0].clone()).unwrap();
        }
        let one_more = Record::with_version(Some(&record), record.versions[0].clone());
        assert!(matches!(one_more, Err(KeyError::TooManyVersions)));

        record.delete(Some(&identity)).unwrap();
        let auth = Authenticator::new(Id::random(), &[0; 32]).unwrap();
        let [(_, stored), _] = record.encode(&auth, "name");
        let size = stored.unwrap().len();
        assert!(2 * size < (3 << 19) - (64 << 10), "{size}");
    }
}
