//! Opening a backup with the recovery key, when the HSM is gone.

use super::draft::new_key;
use super::error::{KeyError, Result};
use super::format::{Authenticator, Change, Header, Record, StoredVersion, Subject, path};
use super::keyring::{Protector, overlapped};
use super::survey::Contents;
use super::{Backup, Progress, Version};
use crate::crypto::{Cipher, HmacKey};
use crate::hsm::Hsm;
use crate::recovery::RecoveryKey;

/// Names whose secrets are in memory at once during a rebuild.
const BATCH: usize = 64;

/// A backup whose header, records and documents have been checked with the recovered store key.
pub struct Unsealed<'a> {
    backup: Backup,
    key: &'a RecoveryKey,
    auth: Authenticator,
    header: Header,
    contents: Contents,
}

/// What the seals of one name give back.
pub struct Opened {
    /// Oldest first. A purged name has none.
    pub versions: Vec<Version>,
    /// One for each version that does not open.
    pub faults: Vec<KeyError>,
}

/// What a rebuild makes of one name.
struct Rebuilt {
    entries: Vec<(String, Vec<u8>)>,
    /// Only if it has lost a version.
    change: Option<Change>,
    new_versions: u64,
}

impl Header {
    /// Opens the store key of an unchecked header.
    pub(super) fn unlock_with(&self, key: &RecoveryKey) -> Result<Authenticator> {
        let none = || KeyError::Setup("this store has no recovery key".into());
        let sealed = &self.recovery.as_ref().ok_or_else(none)?.sealed_store_key.0;
        let store_key = (key.open(sealed, &self.store.store_key_binding(self.epoch())))
            .map_err(|error| KeyError::Damaged(format!("the store's header: {error}")))?;
        Authenticator::of(self, &store_key)
    }
}

impl Backup {
    pub fn unseal(self, key: &RecoveryKey) -> Result<Unsealed<'_>> {
        let auth = self.unchecked_header()?.unlock_with(key)?;
        let header = auth.decode_header(&self.stored_header()?)?;
        let contents = self.contents(&auth)?;
        Ok(Unsealed { backup: self, key, auth, header, contents })
    }
}

impl Unsealed<'_> {
    /// Every name that has a record, deleted and damaged ones included.
    pub fn names(&self) -> impl Iterator<Item = Result<String>> + use<> {
        self.backup.names()
    }

    pub fn name_count(&self) -> usize {
        self.contents.names
    }

    pub fn backup(&self) -> &Backup {
        &self.backup
    }

    /// Opens the seal of each version of a name. It fails only if the record itself is damaged.
    pub fn versions(&self, name: &str) -> Result<Opened> {
        let (mut versions, mut faults) = (Vec::new(), Vec::new());
        for stored in &self.record(name)?.versions {
            match self.open(name, stored) {
                Ok(version) => versions.push(version),
                Err(fault) => faults.push(fault),
            }
        }
        Ok(Opened { versions, faults })
    }

    /// What is wrong with the copy, apart from what [`Unsealed::versions`] tells.
    pub fn faults(&self) -> Result<Vec<String>> {
        let Self { contents, .. } = self;
        let journal = contents.tip.is_none().then(|| {
            "the journal's end is damaged or is not this header's, so the latest changes may be \
             missing"
                .to_owned()
        });
        let losses = (contents.losses())
            .map(|(subject, seen)| Ok(contents.behind(subject.clone(), *seen)?.to_string()));
        let losses = losses.collect::<Result<Vec<_>>>()?;
        let documents = (contents.damaged.iter())
            .filter(|(subject, _)| matches!(subject, Subject::Document(_)))
            .map(|(_, fault)| fault.to_string());
        Ok(self.backup.gaps.iter().cloned().chain(journal).chain(losses).chain(documents).collect())
    }

    /// The same store under the wrapping key in `hsm`, which is created or adopted. It goes on from
    /// the backup's journal, so nodes recognise it, and notice what the backup lacked.
    ///
    /// A version that does not open is set aside, and the key goes on without it. A name of which
    /// nothing opens keeps its record. It is then refused, and never reported as absent.
    pub async fn rebuild(self, hsm: &Hsm, progress: impl Fn(Progress)) -> Result<Backup> {
        if let Some(newer) =
            self.contents.damaged.values().find(|it| matches!(it, KeyError::Newer(_)))
        {
            return Err(newer.clone());
        }
        // Whoever has the old HSM has the old store key.
        let auth = &self.auth.successor().accepting_from(self.auth.epoch() + 1);
        let sealer = self.key.sealer();
        hsm.create_or_adopt_keys().await?;
        let (protector, wrapping) = Protector::adopt(hsm, Some(sealer.clone()), auth).await?;
        let recovery = protector.recovery(auth).await?;
        let epoch = Some(auth.describe());
        let header = Header {
            wrapping,
            standbys: Vec::new(),
            previous: None,
            recovery,
            epoch,
            ..self.header.successor()
        };

        let (mut names, mut done, entries) = (self.names(), 0, &self.backup.entries);
        // Each batch's changes get a journal entry of their own, which bounds its size.
        let mut writes = Vec::new();
        while done < self.name_count() {
            let batch = names.by_ref().take(BATCH).collect::<Result<Vec<_>>>()?;
            let jobs: Vec<_> =
                batch.iter().map(|name| self.rebuild_one(&protector, auth, name)).collect();
            let (mut changes, mut new_versions) = (Vec::new(), 0);
            for rebuilt in overlapped(jobs).await?.into_iter().flatten() {
                rebuilt.entries.iter().try_for_each(|(path, value)| entries.put(path, value))?;
                changes.extend(rebuilt.change);
                new_versions += rebuilt.new_versions;
            }
            writes.extend((!changes.is_empty()).then_some((changes, new_versions)));
            done = self.name_count().min(done + BATCH);
            progress(Progress { done, total: self.name_count() });
        }

        let header = auth.encode(path::HEADER, &header);
        let mut tip = match &self.contents.tip {
            Some(last) => last.next(auth, &header, 0, Vec::new(), Vec::new()),
            None => self.backup.restart_journal(auth, &self.contents, &header)?,
        };
        for (changes, new_versions) in writes {
            entries.put(&tip.path(), &tip.stored)?;
            tip = tip.next(auth, &header, new_versions, changes, Vec::new());
        }
        entries.put(&tip.path(), &tip.stored)?;
        entries.put(path::HEADER, &header)?;
        // No backup opens with the new HSM.
        entries.remove(path::BACKUP_NOTE)?;
        Ok(self.backup)
    }

    async fn rebuild_one(
        &self,
        protector: &Protector,
        auth: &Authenticator,
        name: &str,
    ) -> Result<Option<Rebuilt>> {
        let Ok(Some(mut record)) = self.backup.record(&self.auth, name)? else { return Ok(None) };
        let Opened { versions, faults } = self.versions(name)?;
        let mut rebuilt = Rebuilt { entries: Vec::new(), change: None, new_versions: 0 };
        let (store, was_live) = (self.header.store, record.current().is_some());
        let [(shelf, _), _] = record.encode(auth, name);
        if !faults.is_empty() && !versions.is_empty() {
            // The old HSM, if it turns up, still opens what is set aside.
            let old = self.backup.entries.get(&shelf)?;
            rebuilt.entries.extend(old.map(|old| (path::replaced(&shelf, &old), old)));
            record.abandon(|info| !versions.iter().any(|opened| opened.info.id == info.id));
            rebuilt.change = Some(Change { subject: Subject::Key(name.into()), edit: record.edit });
        }
        for (stored, version) in record.versions.iter_mut().zip(&versions) {
            *stored = protector.protect(store, name, version).await?;
        }
        if was_live && record.current().is_none() {
            // The versions that are left were superseded, and so must not encrypt.
            let mut live =
                versions.iter().filter(|it| it.info.deleted.is_none() && !it.info.old_hmac);
            let hmac = live.find_map(|version| version.hmac.clone());
            let fresh = new_key(Cipher::Aes256, hmac.or_else(|| Some(HmacKey::generate())), None);
            record.push(protector.protect(store, name, &fresh.into()).await?)?;
            rebuilt.new_versions = 1;
        }
        let [(_, stored), _] = record.encode(auth, name);
        rebuilt.entries.extend(stored.map(|stored| (shelf, stored)));
        Ok(Some(rebuilt))
    }

    fn record(&self, name: &str) -> Result<Record> {
        self.backup.record(&self.auth, name)??.ok_or(KeyError::NotFound)
    }

    fn open(&self, name: &str, StoredVersion { info, secret }: &StoredVersion) -> Result<Version> {
        let fault = |why: &dyn std::fmt::Display| {
            KeyError::Damaged(format!("version {} of key {name:?}: {why}", info.number))
        };
        let seal = secret.seal.as_ref().ok_or_else(|| fault(&"it has no recovery seal"))?;
        let secret = self.key.open(&seal.0, &info.binding(self.header.store, name));
        Version::from_secret(info, &secret.map_err(|error| fault(&error))?)
    }
}
