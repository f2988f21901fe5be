//! Creating, describing, rotating, deleting, restoring and purging keys.
//!
//! Callers check names and permissions and write the audit log. A change that has returned is
//! durable, and this node's cache already reflects it.

use std::sync::Arc;

use jiff::Timestamp;

use super::access::{Attempts, Found, Write};
use super::error::{KeyError, Result};
use super::follow::View;
use super::format::{Id, KeyInfo, Record, VersionInfo, path};
use super::{Keystore, Version};
use crate::crypto::{Cipher, HmacKey, MasterKey};
use crate::kes_file::KesKey;

impl Keystore {
    /// Creates an AES-256 key. `by` is the creator's identity.
    pub async fn create(&self, name: &str, by: Option<String>) -> Result<()> {
        self.import(name, new_key(Cipher::Aes256, Some(HmacKey::generate()), by)).await
    }

    /// Creates a key from given material. Deleted versions of the name stay restorable.
    pub async fn import(&self, name: &str, key: KesKey) -> Result<()> {
        let (version, attempts) = (Version::from(key), Attempts::new());
        loop {
            let (view, found) = match self.inner.find(name).await {
                // Without the HSM no record can be checked, but MinIO starts on this answer.
                Err(error @ KeyError::Hsm(_)) => {
                    let [live, _] = path::shelves(name);
                    let [record] = self.inner.store.get([&live]).await?;
                    return Err(record.map_or(error, |_| KeyError::AlreadyExists));
                }
                other => other?,
            };
            if found.record.clone()?.is_some_and(|record| record.current().is_some()) {
                return Err(KeyError::AlreadyExists);
            }
            if self.add_version(&view, &found, &version).await?.is_some() {
                return Ok(());
            }
            attempts.again()?;
        }
    }

    pub async fn describe(&self, name: &str) -> Result<KeyInfo> {
        self.record(name).await?.describe()
    }

    /// Every version that has not been purged, oldest first.
    pub async fn versions(&self, name: &str) -> Result<Vec<VersionInfo>> {
        let versions = self.record(name).await?.versions;
        if versions.is_empty() {
            return Err(KeyError::NotFound);
        }
        Ok(versions.into_iter().map(|version| version.info).collect())
    }

    /// The live keys whose names begin with `prefix`, in byte order.
    pub async fn list(&self, prefix: &str) -> Result<Vec<String>> {
        let paths = self.inner.store.paths(&format!("{}{prefix}", path::LIVE)).await?;
        self.inner.read(&[]).await?.0.tip()?;
        Ok(paths.iter().filter_map(|path| path::name_in(path)).map(str::to_owned).collect())
    }

    /// Adds a version, with the same cipher and HMAC key, which encrypts from now on.
    pub async fn rotate(&self, name: &str, by: Option<String>) -> Result<KeyInfo> {
        let attempts = Attempts::new();
        loop {
            let (view, found) = self.inner.find(name).await?;
            let record = found.record.clone()?.ok_or(KeyError::NotFound)?;
            let cipher = match record.describe()?.cipher {
                Cipher::Untyped => Cipher::Aes256,
                cipher => cipher,
            };
            let cached = self.inner.cache.with(name, Arc::clone).ok();
            let key = self.inner.unwrap_key(&view.header, name, &record, cached).await?;
            // Each version carries the HMAC key, so that purging some of them cannot lose it.
            let version = new_key(cipher, key.hmac_key().cloned(), by.clone()).into();
            if let Some(record) = self.add_version(&view, &found, &version).await? {
                return record.describe();
            }
            attempts.again()?;
        }
    }

    /// Disables every live version, and keeps them restorable.
    pub async fn delete(&self, name: &str, by: Option<String>) -> Result<()> {
        self.edit(name, |record| record.delete(by.as_deref())).await
    }

    /// Brings back the deleted versions that `chosen` picks.
    pub async fn restore(
        &self,
        name: &str,
        chosen: impl Fn(&VersionInfo) -> bool,
    ) -> Result<KeyInfo> {
        self.edit(name, |record| record.restore(&chosen)).await
    }

    /// Destroys the deleted versions that `chosen` picks, and returns them.
    pub async fn purge(
        &self,
        name: &str,
        chosen: impl Fn(&VersionInfo) -> bool,
    ) -> Result<Vec<VersionInfo>> {
        self.edit(name, |record| record.purge(&chosen)).await
    }

    async fn record(&self, name: &str) -> Result<Record> {
        self.inner.find(name).await?.1.record?.ok_or(KeyError::NotFound)
    }

    /// Returns `None` if the record has changed since it was found.
    async fn add_version(
        &self,
        view: &View,
        found: &Found,
        version: &Version,
    ) -> Result<Option<Record>> {
        let protector = self.inner.keyring.protector(&view.header).await?;
        let stored = protector.protect(view.header.store, &found.name, version).await?;
        let record = Record::with_version(found.record.clone()?.as_ref(), stored)?;
        let mut write = Write::default();
        write.edit(view, found, &record);
        write.new_versions = 1;
        Ok(self.commit_approved(view, &write).await?.then_some(record))
    }

    async fn edit<T>(&self, name: &str, change: impl Fn(&mut Record) -> Result<T>) -> Result<T> {
        let attempts = Attempts::new();
        loop {
            let (view, found) = self.inner.find(name).await?;
            let record = found.record.clone()?.filter(|record| !record.versions.is_empty());
            let mut record = record.ok_or(KeyError::NotFound)?;
            let outcome = change(&mut record)?;
            let mut write = Write::default();
            write.edit(&view, &found, &record);
            if self.commit_approved(&view, &write).await? {
                return Ok(outcome);
            }
            attempts.again()?;
        }
    }
}

/// A version that has no place in a record yet.
impl From<KesKey> for Version {
    fn from(KesKey { master, hmac, created_at, created_by }: KesKey) -> Self {
        let info = VersionInfo {
            id: Id::random(),
            number: 0,
            cipher: master.cipher(),
            created_at,
            created_by,
            deleted: None,
            current: false,
        };
        Self { info, master, hmac }
    }
}

fn new_key(cipher: Cipher, hmac: Option<HmacKey>, created_by: Option<String>) -> KesKey {
    let (master, created_at) = (MasterKey::generate(cipher), Some(Timestamp::now()));
    KesKey { master, hmac, created_at, created_by }
}
