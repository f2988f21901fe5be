//! Creating, describing, rotating, retiring, deleting, restoring and purging keys.
//!
//! Callers check names and permissions and write the audit log. A change that has returned is
//! durable, and this node's cache already reflects it.

use super::access::Attempts;
use super::draft::{Draft, new_key};
use super::error::{KeyError, MOST_VERSIONS, Result};
use super::format::{Action, Edit, Id, KeyInfo, Record, StoredVersion, VersionInfo, path};
use super::spare_changes::SpareChanges;
use super::view::View;
use super::{Keystore, Version};
use crate::crypto::{Cipher, HmacKey};
use crate::kes_file::KesKey;

impl Keystore {
    /// Creates an AES-256 key. `by` is the creator's identity. Deleted versions of the name stay
    /// restorable.
    pub async fn create(&self, name: &str, by: Option<String>) -> Result<KeyInfo> {
        self.create_for(Cipher::Aes256, name, by).await
    }

    pub async fn create_for(
        &self,
        cipher: Cipher,
        name: &str,
        by: Option<String>,
    ) -> Result<KeyInfo> {
        self.add_key(name, new_key(cipher, Some(HmacKey::generate()), by), |_| Ok(())).await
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

    /// Adds a version with a new HMAC key. No restore brings an earlier one back.
    pub async fn rotate_with_hmac(&self, name: &str, by: Option<String>) -> Result<KeyInfo> {
        let attempts = Attempts::new();
        loop {
            let mut draft = self.draft(name).await?;
            draft.record.current().ok_or(KeyError::NotFound)?;
            draft.view.require_format_2("replacing an HMAC key")?;
            draft.record.edit = Edit::after(Some(&draft.record.edit), Action::Rotated);
            draft.record.versions.iter_mut().for_each(|version| version.info.old_hmac = true);
            draft.add_version(Some(HmacKey::generate()), &by).await?;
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
                draft.view.require_format_2("retiring the version that holds the HMAC key")?;
                draft.keep_in_force(hmac, &by).await?;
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
        self.restore_keeping(false, name, ids, by).await
    }

    /// With `keeps_hmac`, it refuses to bring back an earlier key's HMAC key over the one in force.
    pub async fn restore_keeping(
        &self,
        keeps_hmac: bool,
        name: &str,
        ids: &[Id],
        by: Option<String>,
    ) -> Result<KeyInfo> {
        let attempts = Attempts::new();
        loop {
            let mut draft = self.draft(name).await?;
            let kept = if keeps_hmac { draft.hmac_key().await? } else { None };
            draft.record.restore(ids)?;
            if kept.is_some() && draft.hmac_key().await? != kept {
                return Err(KeyError::ChangesHmacKey);
            }
            // Or one person could put a deleted key out of reach, by rotating its successor.
            let must_do_without =
                draft.record.versions.len() >= MOST_VERSIONS && draft.record.current().is_some();
            if !must_do_without && !draft.is_current_of_oldest_key().await? {
                let hmac = match draft.record.hmac_sources().next().is_some() {
                    true => draft.hmac_key().await?,
                    false => Some(HmacKey::generate()),
                };
                draft.add_version(hmac, &by).await?;
            }
            if draft.commit().await? {
                return draft.record.describe();
            }
            attempts.again()?;
        }
    }

    /// Destroys versions, if each is still as [`Keystore::versions`] gave it: deleted, and not
    /// restored since. Many take several commits, since each goes together with its copies.
    pub async fn purge(&self, name: &str, doomed: &[VersionInfo]) -> Result<()> {
        let mut left = doomed;
        let outcome = self.purge_in_steps(name, &mut left).await;
        outcome.map_err(|error| match &doomed[..doomed.len() - left.len()] {
            [] => error,
            gone @ [.., last] => KeyError::PartlyPurged(gone.len(), last.number, error.into()),
        })
    }

    /// Takes from `doomed` what each commit has destroyed.
    async fn purge_in_steps(&self, name: &str, doomed: &mut &[VersionInfo]) -> Result<()> {
        let mut attempts = Attempts::new();
        loop {
            let mut draft = self.draft(name).await?;
            draft.record.clone().purge(doomed)?;
            let (some, rest) =
                doomed.split_at(doomed.len().min(SpareChanges::most_removed(&draft.view)));
            draft.record.purge(some)?;
            // These copies go first: once the record has lost a version, no purge can name it.
            self.seek_approval(&draft.view, false).await?;
            self.inner.purge_set_aside(name, some).await?;
            match draft.commit().await? {
                true if rest.is_empty() => return Ok(()),
                true => (*doomed, attempts) = (rest, Attempts::new()),
                false => attempts.again()?,
            }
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
        let protector = self.inner.keyring.protector(view).await?;
        protector.protect(view.header.store, name, version).await
    }

    async fn draft(&self, name: &str) -> Result<Draft<'_>> {
        let (view, found) = self.inner.find(name).await?;
        let record = found.record.clone()?.filter(|record| !record.versions.is_empty());
        let record = record.ok_or(KeyError::NotFound)?;
        Ok(Draft { keystore: self, view, found, record, new_versions: 0 })
    }
}
