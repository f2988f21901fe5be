//! Opening a backup with the recovery key, when the HSM is gone.

use super::error::{KeyError, Result};
use super::format::{Authenticator, Header, Record, StoredVersion, Subject, path};
use super::keyring::{Protector, overlapped};
use super::survey::Contents;
use super::{Backup, Progress, Version};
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

impl Backup {
    pub fn unseal(self, key: &RecoveryKey) -> Result<Unsealed<'_>> {
        let Header { store, recovery, .. } = self.unchecked_header()?;
        let recovery =
            recovery.ok_or_else(|| KeyError::Setup("this store has no recovery key".into()))?;
        let store_key = (key.open(&recovery.sealed_store_key.0, &store.binding(Header::STORE_KEY)))
            .map_err(|error| KeyError::Damaged(format!("the store's header: {error}")))?;
        let auth = Authenticator::new(store, &store_key)?;
        let header = auth.decode(path::HEADER, self.stored_header()?)?;
        let contents = self.contents(&auth)?;
        Ok(Unsealed { backup: self, key, auth, header, contents })
    }
}

impl Unsealed<'_> {
    /// Every name that has a record, deleted and damaged ones included, in byte order.
    pub fn names(&self) -> Vec<&str> {
        self.backup.names().into_iter().collect()
    }

    /// Opens the seal of every version of a name, oldest first. A purged name has none.
    pub fn versions(&self, name: &str) -> Result<Vec<Version>> {
        self.record(name)?.versions.iter().map(|stored| self.open(name, stored)).collect()
    }

    /// What is wrong with the copy, apart from the names for which [`Unsealed::versions`] fails.
    pub fn faults(&self) -> Vec<String> {
        let Self { contents, .. } = self;
        let journal = contents.tip.is_none().then(|| {
            "the journal's end is damaged or is not this header's, so the latest changes may be \
             missing"
                .to_owned()
        });
        let losses = (contents.losses())
            .map(|(subject, seen)| contents.behind(subject.clone(), *seen).to_string());
        let documents = (contents.damaged.iter())
            .filter(|(subject, _)| matches!(subject, Subject::Document(_)))
            .map(|(_, fault)| fault.to_string());
        journal.into_iter().chain(losses).chain(documents).collect()
    }

    /// The same store under the wrapping key in `hsm`, which is created or adopted. It goes on from
    /// the backup's journal, so nodes recognise it, and notice what the backup lacked.
    ///
    /// A name for which [`Unsealed::versions`] fails keeps its record as it is. It is then refused,
    /// and never reported as absent.
    pub async fn rebuild(mut self, hsm: &Hsm, progress: impl Fn(Progress)) -> Result<Backup> {
        let sealer = self.key.sealer();
        hsm.create_or_adopt_keys().await?;
        let (protector, wrapping) = Protector::adopt(hsm, Some(sealer.clone()), &self.auth).await?;
        let recovery = protector.recovery(&self.auth).await?;
        let header = Header { wrapping, previous: None, recovery, ..self.header.successor() };

        let (names, mut done) = (Vec::from_iter(self.names().into_iter().map(String::from)), 0);
        for batch in names.chunks(BATCH) {
            let jobs: Vec<_> =
                batch.iter().map(|name| self.rebuild_one(&protector, name)).collect();
            let records = overlapped(jobs).await?;
            self.backup.entries.extend(records.into_iter().flatten());
            done += batch.len();
            progress(Progress { done, total: names.len() });
        }

        let header = self.auth.encode(path::HEADER, &header);
        let tip = match &self.contents.tip {
            Some(last) => last.next(&self.auth, &header, 0, Vec::new(), Vec::new()),
            None => self.backup.restart_journal(&self.auth, &self.contents, &header),
        };
        self.backup.entries.extend([(tip.path(), tip.stored), (path::HEADER.into(), header)]);
        Ok(self.backup)
    }

    async fn rebuild_one(
        &self,
        protector: &Protector,
        name: &str,
    ) -> Result<Option<(String, Vec<u8>)>> {
        let (Ok(mut record), Ok(versions)) = (self.record(name), self.versions(name)) else {
            return Ok(None);
        };
        for (stored, version) in record.versions.iter_mut().zip(&versions) {
            *stored = protector.protect(self.header.store, name, version).await?;
        }
        let [(path, stored), _] = record.encode(&self.auth, name);
        Ok(stored.map(|stored| (path, stored)))
    }

    fn record(&self, name: &str) -> Result<Record> {
        self.backup.record(&self.auth, name)?.ok_or(KeyError::NotFound)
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
