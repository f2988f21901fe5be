//! A record: every version that one name has, live or deleted, and the rules for changing them.

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::{Action, Authenticator, Blob, Digest, Edit, Header, Heritage, Id, is_zero, path};
use crate::crypto::Cipher;
use crate::hsm::Wrapped;
use crate::keystore::error::{KeyError, MOST_DELETED, MOST_VERSIONS, Result};

#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    pub edit: Edit,
    /// Numbers are never used twice, even after a purge.
    last_number: u32,
    /// The version with which the name was last created anew, or 0. The first release drops this
    /// field when it rewrites a record, which costs only a hint.
    #[serde(default, skip_serializing_if = "is_zero")]
    recreated_as: u32,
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
    /// Under the other wrapping keys, from when they are made until they are at their own paths.
    #[serde(skip)]
    pub new_copies: Vec<(Id, Wrapped)>,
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
    /// Whether the HMAC key that it carries has been replaced. Only format 2 has this.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub old_hmac: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub vault: Option<Heritage>,
    /// The number under which it may have encrypted, if a recovery had to give it another.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub drafted_as: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Deletion {
    pub at: Timestamp,
    pub by: Option<String>,
    /// The first release made none, and drops it. That voids a purge entry, and permits no other.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    id: Option<Id>,
}

/// A live key. The date and the creator are those of its oldest live version since the name
/// was last created.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KeyInfo {
    pub cipher: Cipher,
    pub created_at: Option<Timestamp>,
    pub created_by: Option<String>,
    pub current: VersionInfo,
    /// The deleted versions of an earlier key of this name, if none of that key's is live.
    pub displaced: Vec<u32>,
    /// The number and date of each live version, oldest first.
    pub live: Vec<(u32, Option<Timestamp>)>,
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

    /// The first of these that has an HMAC key supplies the one in force. It is the oldest, so that
    /// neither a rotation nor a mistaken delete and create changes an HMAC.
    pub fn hmac_sources(&self) -> impl Iterator<Item = &StoredVersion> {
        self.live().filter(|version| !version.info.old_hmac)
    }

    /// Vault's number for the HMAC key in force, if that came from Vault.
    pub fn hmac_label(&self) -> Option<u32> {
        self.hmac_sources().next()?.info.vault?.hmac_label
    }

    pub fn deleted(&self) -> impl Iterator<Item = (&VersionInfo, &Deletion)> {
        self.versions.iter().filter_map(|it| Some((&it.info, it.info.deleted.as_ref()?)))
    }

    pub fn latest_deletion(&self) -> Option<&Deletion> {
        self.deleted().map(|(_, deletion)| deletion).max_by_key(|deletion| deletion.at)
    }

    pub fn describe(&self) -> Result<KeyInfo> {
        let current = self.current().ok_or(KeyError::NotFound)?;
        let is_earlier = |info: &VersionInfo| info.number < self.recreated_as;
        let live = || self.live().map(|version| &version.info);
        let first = live().find(|info| !is_earlier(info)).unwrap_or(current);
        let is_rejoined = live().any(is_earlier);
        let displaced = self.deleted().filter(|(info, _)| is_earlier(info) && !is_rejoined);
        Ok(KeyInfo {
            cipher: current.cipher,
            created_at: first.created_at,
            created_by: first.created_by.clone(),
            current: current.clone(),
            displaced: displaced.map(|(info, _)| info.number).collect(),
            live: live().map(|info| (info.number, info.created_at)).collect(),
        })
    }

    /// Gives `version` the next number and makes it the current one.
    pub fn with_version(old: Option<&Self>, version: StoredVersion) -> Result<Self> {
        let is_live = old.and_then(Self::current).is_some();
        let action = if is_live { Action::Rotated } else { Action::Created };
        let edit = Edit::after(old.map(|old| &old.edit), action);
        let (last_number, recreated_as, versions, migrated) = Default::default();
        let empty = Self { edit, last_number, recreated_as, versions, migrated };
        let mut record = Self { edit, ..old.cloned().unwrap_or(empty) };
        record.push(version)?;
        if old.is_some() && !is_live {
            record.recreated_as = record.last_number;
        }
        Ok(record)
    }

    /// [`Record::with_version`] within an edit that has begun.
    pub fn push(&mut self, mut version: StoredVersion) -> Result<()> {
        if self.versions.len() >= MOST_VERSIONS {
            return Err(KeyError::TooManyVersions);
        }
        version.info.vault = version.info.vault.or_else(|| self.heritage());
        self.last_number = (self.last_number + 1).max(version.info.vault_label().unwrap_or(0));
        self.versions.iter_mut().for_each(|older| older.info.current = false);
        (version.info.number, version.info.current) = (self.last_number, true);
        self.versions.push(version);
        Ok(())
    }

    /// Adds the versions of a rival for the same edit, when it is not known which one won. No
    /// limit applies, since either may have encrypted.
    pub fn take_in(&mut self, mut rival: Self) {
        // An HMAC key that one of them replaces may have leaked, and must not come back.
        let replaces = |one: &Self, other: &Self| {
            let in_force = other.hmac_sources().next().map(|version| version.info.id);
            one.versions.iter().any(|it| Some(it.info.id) == in_force && it.info.old_hmac)
        };
        if replaces(&rival, self) {
            std::mem::swap(self, &mut rival);
        }
        for mut version in rival.versions {
            if self.versions.iter().all(|own| own.info.id != version.info.id) {
                self.last_number += 1;
                version.info.drafted_as.get_or_insert(version.info.number);
                version.info.old_hmac = true;
                (version.info.number, version.info.current) = (self.last_number, false);
                self.versions.push(version);
            }
        }
    }

    /// Whether no version has been added since [`Record::take_in`] added one.
    pub fn ends_with_rivals(&self) -> bool {
        self.versions.last().is_some_and(|last| last.info.drafted_as.is_some())
    }

    /// That of the version which a new one supersedes.
    pub fn next_cipher(&self) -> Cipher {
        let newest = || self.live().last().map(|version| &version.info);
        match self.current().or_else(newest).map(|info| info.cipher) {
            None | Some(Cipher::Untyped) => Cipher::Aes256,
            Some(cipher) => cipher,
        }
    }

    pub fn delete(&mut self, by: Option<&str>) -> Result<()> {
        self.current().ok_or(KeyError::NotFound)?;
        if self.deleted().count() >= MOST_DELETED {
            return Err(KeyError::TooManyDeleted);
        }
        self.disable(Action::Deleted, by, |_| true);
        Ok(())
    }

    /// Refuses unless each of `ids` only decrypts.
    pub fn retire(&mut self, ids: &[Id], by: Option<&str>) -> Result<()> {
        let is_previous = |id: &Id| self.live().any(|it| it.info.id == *id && !it.info.current);
        if ids.is_empty() || !ids.iter().all(is_previous) {
            return Err(KeyError::Conflict);
        }
        // Not `Deleted`, at which nodes drop the key and need the HSM to load it again.
        self.disable(Action::Written, by, |info| ids.contains(&info.id));
        Ok(())
    }

    /// With no `ids`, it undoes the latest deletion.
    ///
    /// A version that another has superseded never encrypts again. So the record may be left with
    /// no current version, and the caller must then [`Record::push`] one.
    pub fn restore(&mut self, ids: &[Id]) -> Result<()> {
        let latest = self.latest_deletion().ok_or(KeyError::NothingDeleted)?.clone();
        if !ids.iter().all(|id| self.deleted().any(|(info, _)| info.id == *id)) {
            return Err(KeyError::NothingDeleted);
        }
        let may_encrypt = self.current().is_none() && !self.ends_with_rivals();
        for StoredVersion { info, .. } in &mut self.versions {
            let is_of_latest = info.deleted.as_ref() == Some(&latest);
            if ids.contains(&info.id) || (ids.is_empty() && is_of_latest) {
                info.deleted = None;
                info.current = may_encrypt && is_of_latest && info.number == self.last_number;
            }
        }
        self.edit = Edit::after(Some(&self.edit), Action::Restored);
        Ok(())
    }

    /// Refuses unless each of `doomed` is deleted, by the very deletion that it names.
    pub fn purge(&mut self, doomed: &[VersionInfo]) -> Result<()> {
        let is_deleted = |wanted: &VersionInfo| self.deleted().any(|(info, _)| info == wanted);
        if doomed.is_empty() || !doomed.iter().all(is_deleted) {
            return Err(KeyError::NothingDeleted);
        }
        self.versions.retain(|version| !doomed.contains(&version.info));
        self.edit = Edit::after(Some(&self.edit), Action::Purged);
        Ok(())
    }

    /// Gives up versions that can no longer be opened. If the current one is among them, the caller
    /// must then [`Record::push`] one.
    pub fn abandon(&mut self, is_lost: impl Fn(&VersionInfo) -> bool) {
        self.versions.retain(|version| !is_lost(&version.info));
        self.edit = Edit::after(Some(&self.edit), Action::Written);
    }

    /// What a new version inherits. It ignores the context only if every live version does, since a
    /// name may hold two keys.
    fn heritage(&self) -> Option<Heritage> {
        self.live().find(|version| version.info.vault.is_some())?;
        Some(Heritage {
            label: None,
            hmac_label: self.hmac_label(),
            derived: !self.live().all(|version| version.info.ignores_context()),
        })
    }

    fn disable(&mut self, action: Action, by: Option<&str>, chosen: impl Fn(&VersionInfo) -> bool) {
        self.edit = Edit::after(Some(&self.edit), action);
        // Deletions are ordered by their times, and nodes' clocks differ.
        let earliest = self.latest_deletion().map(|last| last.at + SignedDuration::from_nanos(1));
        let at = self.edit.at.max(earliest.unwrap_or(Timestamp::MIN));
        let deletion = Deletion { at, by: by.map(Into::into), id: Some(Id::random()) };
        for StoredVersion { info, .. } in &mut self.versions {
            if info.deleted.is_none() && chosen(info) {
                (info.current, info.deleted) = (false, Some(deletion.clone()));
            }
        }
    }
}

impl Header {
    /// Whether the present custodians can open the secret, and no earlier ones.
    pub fn is_sealed(&self, secret: &Protection) -> bool {
        let seal = secret.seal.as_ref();
        self.recovery.iter().all(|key| seal.is_some_and(|seal| key.info.is_named_by(&seal.0)))
    }

    /// Whether no version of the record needs a retired wrapping key.
    pub fn can_unwrap(&self, record: &Record) -> bool {
        record.versions.iter().all(|version| self.knows(version.secret.wrapping))
    }
}

impl Deletion {
    /// The same for all versions that one call deleted.
    pub fn id(&self) -> Id {
        self.id.unwrap_or_else(|| {
            let digest = Digest::of(format!("deletion {}", self.at.as_nanosecond()).as_bytes());
            Id(*digest.0.first_chunk().expect("a digest is longer than an ID"))
        })
    }
}

impl VersionInfo {
    /// Vault's number for it, if Vault made it.
    #[inline]
    pub fn vault_label(&self) -> Option<u32> {
        self.vault?.label
    }

    #[inline]
    pub(in crate::keystore) fn ignores_context(&self) -> bool {
        self.vault.is_some_and(|heritage| !heritage.derived)
    }

    /// What ties this version's secret to the store, the name and the version.
    pub(in crate::keystore) fn binding(&self, store: Id, name: &str) -> Vec<u8> {
        store.binding(&format!("version {} of {name}", self.id))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn largest_version() -> StoredVersion {
        let identity = "a".repeat(64);
        let info = VersionInfo {
            id: Id::random(),
            number: 0,
            cipher: Cipher::ChaCha20,
            created_at: Some(Timestamp::now()),
            created_by: Some(identity),
            deleted: None,
            current: false,
            old_hmac: true,
            vault: Some(Heritage { label: None, hmac_label: Some(u32::MAX), derived: false }),
            drafted_as: None,
        };
        // RSA-4096 with a signature and a long label.
        let wrapped = Wrapped::from_bytes(vec![0; 800]);
        let seal = Some(Blob(vec![0; 121]));
        let secret = Protection { wrapping: Id::random(), wrapped, seal, new_copies: Vec::new() };
        StoredVersion { info, secret }
    }

    #[test]
    fn creating_and_deleting_ends_with_a_live_key_that_can_rotate_and_restore() {
        let mut record = Record::with_version(None, largest_version()).unwrap();
        while record.delete(None).is_ok() {
            record = Record::with_version(Some(&record), largest_version()).unwrap();
        }
        record.restore(&[record.versions[0].info.id]).unwrap();
        record.push(largest_version()).unwrap();
        assert_eq!(record.describe().unwrap().current.number as usize, MOST_DELETED + 2);
    }

    #[test]
    fn what_a_later_release_adds_is_refused_as_newer() {
        let auth = Authenticator::for_new_store();
        let record = Record::with_version(None, largest_version()).unwrap();
        let read = |change: fn(&mut serde_json::Value)| {
            let mut value = serde_json::to_value(&record).unwrap();
            change(&mut value);
            auth.decode::<Record>("key/live/a", &auth.encode("key/live/a", &value))
        };
        assert!(read(|it| it["versions"][0]["info"]["number"] = 77.into()).is_ok());
        for newer in [
            read(|it| it["more"] = 1.into()),
            read(|it| it["versions"][0]["secret"]["more"] = "AA==".into()),
            read(|it| it["versions"][0]["info"]["cipher"] = "derived".into()),
        ] {
            assert!(matches!(newer, Err(KeyError::Newer(_))));
        }
    }

    #[test]
    fn the_fullest_record_can_be_deleted_and_rewritten_within_one_etcd_request() {
        let (identity, mut record) =
            ("a".repeat(64), Record::with_version(None, largest_version()).unwrap());
        for _ in 1..MOST_VERSIONS {
            record = Record::with_version(Some(&record), record.versions[0].clone()).unwrap();
        }
        let one_more = Record::with_version(Some(&record), record.versions[0].clone());
        assert!(matches!(one_more, Err(KeyError::TooManyVersions)));

        record.delete(Some(&identity)).unwrap();
        record.migrated = vec![Digest::of(b""); MOST_VERSIONS];
        let auth = Authenticator::for_new_store();
        let [(_, stored), _] = record.encode(&auth, "name");
        let size = stored.unwrap().len();
        assert!(2 * size < (3 << 19) - (64 << 10), "{size}");
    }
}
