//! Taking in many keys from KES.

use std::collections::HashSet;

use super::access::Attempts;
use super::error::{KeyError, Result};
use super::format::Record;
use super::keyring::{Protector, overlapped};
use super::view::View;
use super::write::{Found, MOST_RECORDS, Write};
use super::{Keystore, Version};
use crate::kes_file::KesKey;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Moved {
    /// Wrapped, unwrapped and compared, committed, and read back.
    Added,
    /// A live version of the name has this material.
    Present,
    /// The material has been deleted or purged here. It is left that way.
    PresentButDeleted,
    /// The same, but the source has gained versions since, which have not been added.
    DeletedAndBehind,
    /// The name is live with other material.
    Different,
}

impl Keystore {
    /// Adds each key that the store has never had, unless its name is live with other material.
    /// The outer error is one that would stop every key.
    pub async fn migrate_keys(&self, keys: Vec<(String, KesKey)>) -> Result<Vec<Result<Moved>>> {
        let keys: Vec<_> = keys.into_iter().map(|(name, key)| (name, key.into())).collect();
        let mut outcomes = Vec::with_capacity(keys.len());
        while outcomes.len() < keys.len() {
            // A repeated name waits for the next batch, which compares it with the first.
            let (rest, mut names) = (&keys[outcomes.len()..], HashSet::new());
            let size =
                rest.iter().take(MOST_RECORDS).take_while(|key| names.insert(&key.0)).count();
            let attempts = Attempts::new();
            outcomes.extend(loop {
                match self.migrate_batch(&rest[..size]).await? {
                    Some(batch) => break batch,
                    None => attempts.again()?,
                }
            });
        }
        Ok(outcomes)
    }

    /// Returns `None` if one of the names, or the header, changed meanwhile.
    async fn migrate_batch(
        &self,
        keys: &[(String, Version)],
    ) -> Result<Option<Vec<Result<Moved>>>> {
        let names: Vec<_> = keys.iter().map(|(name, _)| name.clone()).collect();
        let (view, found) = self.inner.find_all(&names).await?;
        view.tip()?;
        let protector = self.inner.keyring.protector(&view).await?;
        let (view, protector) = (&*view, &protector);
        let jobs = found.iter().zip(keys).map(|(found, (_, version))| async move {
            match self.prepare_key(view, protector, found, version).await {
                Err(own) if own.concerns_one_key() => Ok((Err(own), None)),
                other => other.map(|(moved, record)| (Ok(moved), record)),
            }
        });
        let jobs: Vec<_> = jobs.collect();
        let (mut outcomes, added): (Vec<_>, Vec<_>) = overlapped(jobs).await?.into_iter().unzip();

        let mut write = Write::default();
        for (found, record) in found.iter().zip(&added) {
            if let Some(record) = record {
                write.edit(view, found, record);
                write.new_versions += 1;
            }
        }
        if write.new_versions == 0 {
            return Ok(Some(outcomes));
        }
        if !self.inner.commit(view, &write).await? {
            return Ok(None);
        }

        let (view, found) = self.inner.find_all(&names).await?;
        for (index, (record, found)) in added.iter().zip(&found).enumerate() {
            if record.as_ref().is_some_and(|record| !found.is_stored_as(&view.auth, record)) {
                outcomes[index] = self.check_changed(&view, found, &keys[index].1).await;
            }
        }
        Ok(Some(outcomes))
    }

    /// What becomes of one key, and the record to write for it, if any.
    async fn prepare_key(
        &self,
        view: &View,
        protector: &Protector,
        found: &Found,
        version: &Version,
    ) -> Result<(Moved, Option<Record>)> {
        let old = found.record.clone()?;
        if let Some(old) = &old {
            let moved = self.compare(view, &found.name, old, version).await?;
            if moved != Moved::Different || old.current().is_some() {
                return Ok((moved, None));
            }
        }
        let stored = protector.protect(view.header.store, &found.name, version).await?;
        let mut record = Record::with_version(old.as_ref(), stored)?;
        record.migrated.extend(view.auth.fingerprints(&version.secret()).next());
        Ok((Moved::Added, Some(record)))
    }

    /// A record that reads back differently may just have been rotated or rewrapped already.
    async fn check_changed(&self, view: &View, found: &Found, wanted: &Version) -> Result<Moved> {
        let lost = || KeyError::Damaged(format!("key {:?} did not read back", found.name));
        let record = found.record.clone()?.ok_or_else(lost)?;
        match self.compare(view, &found.name, &record, wanted).await? {
            Moved::Different => Err(lost()),
            _ => Ok(Moved::Added),
        }
    }

    async fn compare(
        &self,
        view: &View,
        name: &str,
        record: &Record,
        wanted: &Version,
    ) -> Result<Moved> {
        let was_migrated =
            view.auth.fingerprints(&wanted.secret()).any(|it| record.migrated.contains(&it));
        let mut outcome = if was_migrated { Moved::PresentButDeleted } else { Moved::Different };
        for stored in &record.versions {
            let have = self.inner.reveal(view, name, stored).await?;
            if have.master == wanted.master && have.hmac == wanted.hmac {
                if stored.info.deleted.is_none() {
                    return Ok(Moved::Present);
                }
                outcome = Moved::PresentButDeleted;
            }
        }
        Ok(outcome)
    }
}
