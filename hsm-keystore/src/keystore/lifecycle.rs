//! Creating, describing, rotating, retiring, deleting, restoring and purging keys.
//!
//! Callers check names and permissions and write the audit log. A change that has returned is
//! durable, and this node's cache already reflects it.

use std::sync::Arc;

use jiff::Timestamp;

use super::access::{Attempts, Found, Write};
use super::error::{KeyError, Result};
use super::follow::View;
use super::format::{Action, Edit, Id, KeyInfo, Record, StoredVersion, VersionInfo, path};
use super::{Keystore, Version};
use crate::crypto::{Cipher, HmacKey, MasterKey};
use crate::kes_file::KesKey;

/// A change to a record that exists, and what it was made from.
struct Draft<'a> {
    keystore: &'a Keystore,
    view: Arc<View>,
    found: Found,
    record: Record,
    new_versions: u64,
}

impl Keystore {
    /// Creates an AES-256 key. `by` is the creator's identity. Deleted versions of the name stay
    /// restorable.
    pub async fn create(&self, name: &str, by: Option<String>) -> Result<KeyInfo> {
        self.add_key(name, new_key(Cipher::Aes256, Some(HmacKey::generate()), by), |_| Ok(())).await
    }

    /// Like [`Keystore::create`], but a name that was deleted, or even purged, counts as existing.
    pub async fn create_once(&self, name: &str, by: Option<String>) -> Result<KeyInfo> {
        let key = new_key(Cipher::Aes256, Some(HmacKey::generate()), by);
        self.add_key(name, key, |_| Err(KeyError::AlreadyExists)).await
    }

    /// Creates a key from given material. It must not take a deleted key's place, or whoever may
    /// delete and import could choose the key that encrypts other people's data.
    pub async fn import(&self, name: &str, key: KesKey) -> Result<KeyInfo> {
        let is_purged = |old: &Record| match old.versions.is_empty() {
            true => Ok(()),
            false => Err(KeyError::HasDeletedVersions),
        };
        self.add_key(name, key, is_purged).await
    }

    pub async fn describe(&self, name: &str) -> Result<KeyInfo> {
        self.draft(name).await?.record.describe()
    }

    /// Every version that has not been purged, oldest first.
    pub async fn versions(&self, name: &str) -> Result<Vec<VersionInfo>> {
        Ok(self.draft(name).await?.record.versions.into_iter().map(|it| it.info).collect())
    }

    /// Adds a version, with the same cipher and HMAC key, which encrypts from now on.
    pub async fn rotate(&self, name: &str, by: Option<String>) -> Result<KeyInfo> {
        self.rotate_if(name, by, |_| true).await
    }

    /// Rotates only the very version that `is_due` was shown, so of several nodes that try, one
    /// succeeds. The others get [`KeyError::Conflict`].
    pub async fn rotate_if(
        &self,
        name: &str,
        by: Option<String>,
        is_due: impl Fn(&VersionInfo) -> bool,
    ) -> Result<KeyInfo> {
        let attempts = Attempts::new();
        loop {
            let mut draft = self.draft(name).await?;
            if !is_due(draft.record.current().ok_or(KeyError::NotFound)?) {
                return Err(KeyError::Conflict);
            }
            draft.record.edit = Edit::after(Some(&draft.record.edit), Action::Rotated);
            draft.add_version(draft.hmac_key().await?, &by).await?;
            if draft.commit().await? {
                return draft.record.describe();
            }
            attempts.again()?;
        }
    }

    /// Disables every live version, and keeps them restorable.
    pub async fn delete(&self, name: &str, by: Option<String>) -> Result<()> {
        let attempts = Attempts::new();
        loop {
            let mut draft = self.draft(name).await?;
            draft.record.delete(by.as_deref())?;
            if draft.commit().await? {
                return Ok(());
            }
            attempts.again()?;
        }
    }

    /// Disables versions that only decrypt, and returns them. They stay restorable.
    pub async fn retire(
        &self,
        name: &str,
        ids: &[Id],
        by: Option<String>,
    ) -> Result<Vec<VersionInfo>> {
        let attempts = Attempts::new();
        loop {
            let mut draft = self.draft(name).await?;
            let hmac = draft.hmac_key().await?;
            draft.record.retire(ids, by.as_deref())?;
            if draft.hmac_key().await? != hmac {
                return Err(KeyError::WouldChangeHmac);
            }
            if draft.commit().await? {
                let all = draft.record.versions.into_iter().map(|version| version.info);
                return Ok(all.filter(|info| ids.contains(&info.id)).collect());
            }
            attempts.again()?;
        }
    }

    /// Brings back deleted versions: those named, or else those of the latest deletion.
    ///
    /// A fresh version encrypts afterwards if otherwise a superseded one would, or one of another
    /// key that had taken the name. Whoever made that key may know it.
    pub async fn restore(&self, name: &str, ids: &[Id], by: Option<String>) -> Result<KeyInfo> {
        let attempts = Attempts::new();
        loop {
            let mut draft = self.draft(name).await?;
            draft.record.restore(ids)?;
            if !draft.is_current_of_oldest_key().await? {
                draft.add_version(draft.hmac_key().await?, &by).await?;
            }
            if draft.commit().await? {
                return draft.record.describe();
            }
            attempts.again()?;
        }
    }

    /// Destroys versions, if each is still as [`Keystore::versions`] gave it: deleted, and not
    /// restored since.
    pub async fn purge(&self, name: &str, doomed: &[VersionInfo]) -> Result<()> {
        let attempts = Attempts::new();
        loop {
            let mut draft = self.draft(name).await?;
            draft.record.purge(doomed)?;
            // These copies go first: once the record has lost a version, no purge can name it.
            self.seek_approval(&draft.view).await?;
            self.inner.purge_set_aside(name, doomed).await?;
            if draft.commit().await? {
                return Ok(());
            }
            attempts.again()?;
        }
    }

    /// `may_reuse` judges the record of a name that has been deleted.
    async fn add_key(
        &self,
        name: &str,
        key: KesKey,
        may_reuse: impl Fn(&Record) -> Result<()>,
    ) -> Result<KeyInfo> {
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
            let old = found.record.clone()?;
            match &old {
                Some(old) if old.current().is_some() => return Err(KeyError::AlreadyExists),
                Some(old) => may_reuse(old)?,
                None => {}
            }
            let stored = self.protect(&view, name, &version).await?;
            let record = Record::with_version(old.as_ref(), stored)?;
            let draft = Draft { keystore: self, view, found, record, new_versions: 1 };
            if draft.commit().await? {
                return draft.record.describe();
            }
            attempts.again()?;
        }
    }

    pub(super) async fn protect(
        &self,
        view: &View,
        name: &str,
        version: &Version,
    ) -> Result<StoredVersion> {
        let protector = self.inner.keyring.protector(&view.header).await?;
        protector.protect(view.header.store, name, version).await
    }

    async fn draft(&self, name: &str) -> Result<Draft<'_>> {
        let (view, found) = self.inner.find(name).await?;
        let record = found.record.clone()?.filter(|record| !record.versions.is_empty());
        let record = record.ok_or(KeyError::NotFound)?;
        Ok(Draft { keystore: self, view, found, record, new_versions: 0 })
    }
}

impl Draft<'_> {
    /// Each version carries the HMAC key, so that purging some of them cannot lose it.
    async fn add_version(&mut self, hmac: Option<HmacKey>, by: &Option<String>) -> Result<()> {
        let newest = || self.record.live().last().map(|version| &version.info);
        let cipher = match self.record.current().or_else(newest).map(|info| info.cipher) {
            None | Some(Cipher::Untyped) => Cipher::Aes256,
            Some(cipher) => cipher,
        };
        let version = new_key(cipher, hmac, by.clone()).into();
        self.record.push(self.keystore.protect(&self.view, &self.found.name, &version).await?)?;
        self.new_versions += 1;
        Ok(())
    }

    /// The one that [`Key::hmac`](super::Key::hmac) would use.
    async fn hmac_key(&self) -> Result<Option<HmacKey>> {
        let sources: Vec<_> = self.record.live().collect();
        for stored in sources {
            if let Some(hmac) = self.hmac_key_of(stored).await? {
                return Ok(Some(hmac));
            }
        }
        Ok(None)
    }

    /// The versions of one key share its HMAC key, which tells them from another key's.
    async fn is_current_of_oldest_key(&self) -> Result<bool> {
        let current = self.record.live().find(|version| version.info.current);
        let Some((oldest, current)) = self.record.live().next().zip(current) else {
            return Ok(false);
        };
        Ok(oldest.info.current
            || self.hmac_key_of(oldest).await? == self.hmac_key_of(current).await?)
    }

    async fn hmac_key_of(&self, stored: &StoredVersion) -> Result<Option<HmacKey>> {
        let (inner, name) = (&self.keystore.inner, &self.found.name);
        match inner.cache.with(name, |key| key.version(stored.info.id)).ok().flatten() {
            Some(cached) => Ok(cached.hmac.clone()),
            None => Ok(inner.keyring.reveal(&self.view.header, name, stored).await?.hmac),
        }
    }

    /// Returns false if the record has changed since it was found.
    async fn commit(&self) -> Result<bool> {
        let mut write = Write::default();
        write.edit(&self.view, &self.found, &self.record);
        write.new_versions = self.new_versions;
        self.keystore.commit_approved(&self.view, &write).await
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

pub(super) fn new_key(cipher: Cipher, hmac: Option<HmacKey>, created_by: Option<String>) -> KesKey {
    let (master, created_at) = (MasterKey::generate(cipher), Some(Timestamp::now()));
    KesKey { master, hmac, created_at, created_by }
}
