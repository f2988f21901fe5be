//! Taking over a key of Vault's Transit engine.
//!
//! Vault's versions only decrypt here. Each take-over ends with a fresh version that encrypts, so
//! whoever has seen or chosen Vault's material gains no new ciphertext by it.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;

use super::access::Attempts;
use super::draft::Draft;
use super::error::{KeyError, MOST_VERSIONS, Result};
use super::format::{Heritage, Record};
use super::view::View;
use super::write::Found;
use super::{Keystore, Moved, Version};
use crate::crypto::{HmacKey, MasterKey};
use crate::kes_file::KesKey;

/// It leaves room for the version that encrypts.
pub const MOST_VAULT_VERSIONS: usize = MOST_VERSIONS - 1;

pub struct VaultKey {
    pub is_derived: bool,
    /// By their numbers in Vault.
    pub versions: BTreeMap<u32, VaultVersion>,
}

pub struct VaultVersion {
    pub master: MasterKey,
    pub hmac: HmacKey,
    pub created_at: Option<Timestamp>,
}

enum Plan {
    Leave(Moved),
    Add(Vec<Version>),
}

impl Keystore {
    /// Whether a key that has never been here could be taken over under this name.
    pub async fn has_room_for_vault_key(&self, name: &str) -> Result<bool> {
        let (_, found) = self.find_for_vault_key(name).await?;
        Ok(found.record?.is_none_or(|record| record.current().is_none()))
    }

    /// Adds the versions that the store has never had. A name that is live gains them only if one of
    /// its live versions is this key's.
    pub async fn take_over(&self, name: &str, key: &VaultKey) -> Result<Moved> {
        let (attempts, mut has_written) = (Attempts::new(), false);
        loop {
            let (view, found) = self.find_for_vault_key(name).await?;
            let missing = match (self.plan(&view, &found, key).await?, has_written) {
                (Plan::Leave(moved), false) => return Ok(moved),
                (Plan::Add(missing), false) => missing,
                (Plan::Leave(Moved::Present | Moved::PresentButDeleted), true) => {
                    return Ok(Moved::Added);
                }
                (_, true) => {
                    return Err(KeyError::Damaged(format!("key {name:?} did not read back")));
                }
            };
            let record = self.with_versions(&view, &found, missing).await?;
            let before = found.record.clone()?.map_or(0, |old| old.versions.len());
            let new_versions = (record.versions.len() - before) as u64;
            let mut draft = Draft { keystore: self, view, found, record, new_versions };
            draft.add_version(draft.hmac_key().await?, &None).await?;
            has_written = draft.commit().await?;
            if !has_written {
                attempts.again()?;
            }
        }
    }

    async fn find_for_vault_key(&self, name: &str) -> Result<(Arc<View>, Found)> {
        let (view, found) = self.inner.find(name).await?;
        view.tip()?;
        view.require_format_2("taking over Vault's keys")?;
        Ok((view, found))
    }

    async fn plan(&self, view: &View, found: &Found, key: &VaultKey) -> Result<Plan> {
        let Some(record) = found.record.clone()? else {
            return Ok(Plan::Add(key.to_versions().collect()));
        };
        let (mut missing, mut is_known, mut is_in_use) = (Vec::new(), false, false);
        for wanted in key.to_versions() {
            let mut is_there =
                view.auth.fingerprints(&wanted.secret()).any(|it| record.migrated.contains(&it));
            let label = wanted.info.vault_label();
            for stored in record.versions.iter().filter(|it| it.info.vault_label() == label) {
                let have = self.inner.reveal(view, &found.name, stored).await?;
                let is_same = (&have.master, &have.hmac, have.info.vault)
                    == (&wanted.master, &wanted.hmac, wanted.info.vault);
                let is_live = stored.info.deleted.is_none();
                if is_live && !is_same {
                    return Ok(Plan::Leave(Moved::Different));
                }
                is_there |= is_same;
                is_in_use |= is_live;
            }
            is_known |= is_there;
            missing.extend((!is_there).then_some(wanted));
        }
        let is_live = record.current().is_some();
        Ok(match (missing.is_empty(), is_in_use) {
            (true, true) => Plan::Leave(Moved::Present),
            (true, false) => Plan::Leave(Moved::PresentButDeleted),
            (false, true) => Plan::Add(missing),
            (false, false) if is_live => Plan::Leave(Moved::Different),
            (false, false) if is_known => Plan::Leave(Moved::DeletedAndBehind),
            (false, false) => Plan::Add(missing),
        })
    }

    /// The caller must then add the version that encrypts.
    async fn with_versions(
        &self,
        view: &View,
        found: &Found,
        versions: Vec<Version>,
    ) -> Result<Record> {
        let mut record = found.record.clone()?;
        for (index, version) in versions.iter().enumerate() {
            let mut stored = self.protect(view, &found.name, version).await?;
            // As in Vault, the HMAC key with the highest number is in force. One of kesbox's stays.
            if let Some(record) = record.as_mut().filter(|record| record.current().is_some()) {
                if record.hmac_label().is_some_and(|label| Some(label) < stored.info.vault_label())
                {
                    let own = record.versions.iter_mut().filter(|it| it.info.vault.is_some());
                    own.for_each(|older| older.info.old_hmac = true);
                } else {
                    stored.info.old_hmac = true;
                }
            }
            match &mut record {
                Some(record) if index > 0 => record.push(stored)?,
                _ => record = Some(Record::with_version(record.as_ref(), stored)?),
            }
            let fingerprint = view.auth.fingerprints(&version.secret()).next();
            record.iter_mut().for_each(|record| record.migrated.extend(fingerprint));
        }
        record.ok_or(KeyError::NotFound)
    }
}

impl VaultKey {
    /// Oldest first.
    fn to_versions(&self) -> impl Iterator<Item = Version> {
        self.versions.iter().map(|(&number, VaultVersion { master, hmac, created_at })| {
            let (master, hmac, created_at) = (master.clone(), Some(hmac.clone()), *created_at);
            let mut version = Version::from(KesKey { master, hmac, created_at, created_by: None });
            let label = Some(number);
            version.info.vault =
                Some(Heritage { label, hmac_label: label, derived: self.is_derived });
            version
        })
    }
}
