//! A record in the middle of a change, and the versions that a change adds.

use std::sync::Arc;

use jiff::Timestamp;

use super::error::Result;
use super::format::{Id, Record, StoredVersion, VersionInfo};
use super::key::{Key, Need};
use super::view::View;
use super::write::{Found, Write};
use super::{Keystore, Version};
use crate::crypto::{Cipher, HmacKey, MasterKey};
use crate::kes_file::KesKey;

/// A change to a record, and what it was made from.
pub struct Draft<'a> {
    pub keystore: &'a Keystore,
    pub view: Arc<View>,
    pub found: Found,
    pub record: Record,
    pub new_versions: u64,
}

impl Draft<'_> {
    /// Each version carries the HMAC key, so that purging some of them cannot lose it.
    pub async fn add_version(&mut self, hmac: Option<HmacKey>, by: &Option<String>) -> Result<()> {
        let version = new_key(self.record.next_cipher(), hmac, by.clone()).into();
        self.record.push(self.keystore.protect(&self.view, &self.found.name, &version).await?)?;
        self.new_versions += 1;
        Ok(())
    }

    /// The one that [`Key::hmac`](super::Key::hmac) would use.
    pub async fn hmac_key(&self) -> Result<Option<HmacKey>> {
        let sources: Vec<_> = self.record.hmac_sources().collect();
        for stored in sources {
            if let Some(hmac) = self.hmac_key_of(stored).await? {
                return Ok(Some(hmac));
            }
        }
        Ok(None)
    }

    /// For a name that has had two keys, when the first one's versions are being retired.
    pub async fn keep_in_force(
        &mut self,
        hmac: Option<HmacKey>,
        by: &Option<String>,
    ) -> Result<()> {
        for at in 0..self.record.versions.len() {
            let stored = &self.record.versions[at];
            if stored.info.deleted.is_none() && self.hmac_key_of(stored).await? != hmac {
                self.record.versions[at].info.old_hmac = true;
            }
        }
        match self.record.current().is_some_and(|current| current.old_hmac) {
            true => self.add_version(hmac, by).await,
            false => Ok(()),
        }
    }

    /// The versions of one key share its HMAC key, which tells them from another key's.
    pub async fn is_current_of_oldest_key(&self) -> Result<bool> {
        let current = self.record.live().find(|version| version.info.current);
        let Some((oldest, current)) = self.record.hmac_sources().next().zip(current) else {
            return Ok(false);
        };
        Ok(oldest.info.current
            || self.hmac_key_of(oldest).await? == self.hmac_key_of(current).await?)
    }

    async fn hmac_key_of(&self, stored: &StoredVersion) -> Result<Option<HmacKey>> {
        let (inner, name) = (&self.keystore.inner, &self.found.name);
        let cached = |key: &Arc<Key>| Some(key.version(stored.info.id)?.hmac.clone());
        match inner.cache.with(name, Need::CurrentVersion, cached).ok().flatten() {
            Some(cached) => Ok(cached),
            None => Ok(inner.reveal(&self.view, name, stored).await?.hmac),
        }
    }

    /// Returns false if the record has changed since it was found.
    pub async fn commit(&self) -> Result<bool> {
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
            old_hmac: false,
            vault: None,
            drafted_as: None,
        };
        Self { info, master, hmac }
    }
}

pub(super) fn new_key(cipher: Cipher, hmac: Option<HmacKey>, created_by: Option<String>) -> KesKey {
    let (master, created_at) = (MasterKey::generate(cipher), Some(Timestamp::now()));
    KesKey { master, hmac, created_at, created_by }
}
