//! Creating, describing, rotating and removing master keys.

use std::collections::BTreeSet;

use jiff::Timestamp;
use kesbox_audit::{Action, Change};
use kesbox_base::console::AUDIT_TARGET;
use kesbox_base::inert::excerpt;
use kesbox_keystore::crypto::{Cipher, HmacKey, MasterKey};
use kesbox_keystore::kes_file::KesKey;
use kesbox_keystore::{KeyError, KeyInfo, Keystore, VersionId, VersionInfo};
use kesbox_policy::{DeletedVersion, Operation, Rules, listing_prefix};

use super::pass::{Pass, op};
use crate::failure::{Failure, Result};
use crate::key_change::{Asker, Condition};
use crate::shares::Lane;

pub struct Described {
    pub key: KeyInfo,
    /// Whether the active bundle refuses its delete and retire.
    pub is_protected: bool,
}

pub struct UsedVersion {
    pub info: VersionInfo,
    pub last_use: Option<Timestamp>,
}

impl Pass<'_, op::KeyCreate> {
    pub async fn create(self) -> Result<()> {
        let create = async |keys: Keystore, name: String, by| keys.create(&name, by).await;
        self.change(Change::new(Action::KeyCreate), "created", always, create).await.map(drop)
    }

    /// A key that was there is described only to a caller who may describe it.
    pub async fn create_unless_there(self, cipher: Cipher) -> Result<Option<Described>> {
        let create =
            async move |keys: Keystore, name: String, by| keys.create_for(cipher, &name, by).await;
        let key = match self.change(Change::new(Action::KeyCreate), "created", always, create).await
        {
            Err(Failure::Key(KeyError::AlreadyExists)) => {
                if self.judge_as(Operation::KeyDescribe).await?.0.is_err() {
                    return Ok(None);
                }
                self.keys().await?.describe(self.name).await?
            }
            created => created?,
        };
        Ok(Some(self.described(key)))
    }
}

impl Pass<'_, op::KeyImport> {
    pub async fn import(self, cipher: Cipher, bytes: &[u8; 32]) -> Result<()> {
        let master = MasterKey::from_bytes(cipher, bytes);
        let import = async |keys: Keystore, name: String, created_by| {
            let (hmac, created_at) = (Some(HmacKey::generate()), Some(Timestamp::now()));
            keys.import(&name, KesKey { master, hmac, created_at, created_by }).await
        };
        self.change(Change::new(Action::KeyImport), "created", always, import).await.map(drop)
    }
}

impl Pass<'_, op::KeyDelete> {
    pub async fn delete(self) -> Result<()> {
        let delete = async |keys: Keystore, name: String, by| keys.delete(&name, by).await;
        self.change(Change::new(Action::KeyDelete), "deleted", self.unprotected(), delete).await
    }
}

impl Pass<'_, op::KeyRotate> {
    pub async fn rotate(self) -> Result<Described> {
        let rotate = async |keys: Keystore, name: String, by| keys.rotate(&name, by).await;
        Ok(self.described(
            self.change(Change::new(Action::KeyRotate), "rotated", always, rotate).await?,
        ))
    }
}

impl Pass<'_, op::KeyRotateHmac> {
    pub async fn rotate(self) -> Result<Described> {
        let rotate =
            async |keys: Keystore, name: String, by| keys.rotate_with_hmac(&name, by).await;
        let change = Change::new(Action::KeyRotate).with("hmac", true);
        let rotating = self.change(change, "rotated with its HMAC key", self.unprotected(), rotate);
        Ok(self.described(rotating.await?))
    }
}

impl Pass<'_, op::KeyRetire> {
    /// Takes versions by number or ID, and returns them as they are now.
    pub async fn retire(self, versions: &[String]) -> Result<Vec<UsedVersion>> {
        if versions.is_empty() {
            return Err(Failure::Invalid("name the versions to retire"));
        }
        let is_previous = |version: &VersionInfo| version.deleted.is_none() && !version.current;
        let chosen = self.chosen(versions, "previous", is_previous).await?;
        let (change, ids) = (change_to(Action::KeyRetire, &chosen), ids_of(&chosen));
        let uses = self.keys().await?.last_uses(self.name, &ids).await?;
        let retire =
            async move |keys: Keystore, name: String, by| keys.retire(&name, &ids, by).await;
        Ok(with_uses(self.change(change, "retired", self.unprotected(), retire).await?, uses))
    }
}

impl Pass<'_, op::KeyRestore> {
    /// With no versions, it undoes the latest deletion.
    pub async fn restore(self, versions: &[String]) -> Result<Described> {
        let chosen = self.chosen(versions, "deleted", is_deleted).await?;
        let (change, ids) = (change_to(Action::KeyRestore, &chosen), ids_of(&chosen));
        let is_protected = self.node().rules.load().protects(self.name);
        let condition: Condition = if is_protected { Box::new(always) } else { self.unprotected() };
        let restore = async move |keys: Keystore, name: String, by| {
            keys.restore_keeping(is_protected, &name, &ids, by).await
        };
        match self.change(change, "restored", condition, restore).await {
            Err(Failure::Key(KeyError::ChangesHmacKey)) => Err(protected(self.name)),
            restored => Ok(self.described(restored?)),
        }
    }
}

impl Pass<'_, op::KeyPurge> {
    /// Returns the versions that it has destroyed.
    pub async fn purge(self, versions: &[String]) -> Result<Vec<UsedVersion>> {
        let doomed = self.chosen(versions, "deleted", is_deleted).await?;
        if doomed.is_empty() {
            return Err(Failure::Invalid("a purge must name the versions to destroy"));
        }
        let entries = Vec::from_iter(doomed.iter().filter_map(|version| {
            let deletion = version.deleted.as_ref()?.id().to_string();
            Some(DeletedVersion { key: self.name.into(), version: version.number, deletion })
        }));
        let is_signed_for =
            move |rules: &Rules| match entries.iter().find(|it| !rules.may_purge(it)) {
                Some(entry) => Err(Failure::Forbidden(format!(
                    "the active bundle does not name {entry} for purging"
                ))),
                None => Ok(()),
            };
        let change = change_to(Action::KeyPurge, &doomed);
        let uses = self.keys().await?.last_uses(self.name, &ids_of(&doomed)).await?;
        let purge = async move |keys: Keystore, name: String, _| {
            keys.purge(&name, &doomed).await.map(|()| doomed)
        };
        Ok(with_uses(self.change(change, "purged", is_signed_for, purge).await?, uses))
    }
}

impl Pass<'_, op::KeyDescribe> {
    pub async fn describe(self) -> Result<Described> {
        Ok(self.described(self.keys().await?.describe(self.name).await?))
    }
}

impl Pass<'_, op::KeyVersions> {
    pub async fn versions(self) -> Result<Vec<UsedVersion>> {
        let keys = self.keys().await?;
        let versions = keys.versions(self.name).await?;
        let uses = keys.last_uses(self.name, &ids_of(&versions)).await?;
        Ok(with_uses(versions, uses))
    }
}

impl Pass<'_, op::KeyListDeleted> {
    pub async fn list(self) -> Result<Vec<String>> {
        let prefix = listing_prefix(self.name).ok_or(Failure::InvalidName)?;
        let mut names = self.keys().await?.list_deleted(prefix).await?;
        let (rules, listing) = (self.node().rules.load(), Operation::KeyListDeleted);
        rules.keep_listable(&self.peer()?.identity_under(&rules), listing, self.name, &mut names);
        Ok(names)
    }
}

impl Pass<'_, op::KeyList> {
    pub async fn list(self) -> Result<Vec<String>> {
        let prefix = listing_prefix(self.name).ok_or(Failure::InvalidName)?;
        let mut names = self.keys().await?.list(prefix).await?;
        let (rules, listing) = (self.node().rules.load(), Operation::KeyList);
        rules.keep_listable(&self.peer()?.identity_under(&rules), listing, self.name, &mut names);
        Ok(names)
    }
}

impl<Op> Pass<'_, Op> {
    /// Waits for the caller's turn, and runs `work` with the key's name and the caller's identity.
    /// The rules must meet `condition` when the change commits.
    async fn change<T: Send + 'static, F>(
        &self,
        change: Change,
        done: &str,
        condition: impl Fn(&Rules) -> Result<()> + Send + Sync + 'static,
        work: impl FnOnce(Keystore, String, Option<String>) -> F + Send + 'static,
    ) -> Result<T>
    where
        F: Future<Output = Result<T, KeyError>> + Send + 'static,
    {
        let (exchange, identity, name) = (self.exchange, self.identity()?, self.name);
        let turn = self.node().shares.turn(identity, Lane::Keys).await?;
        exchange.confirm().await?;

        let (peer, path) = (self.peer()?.clone(), exchange.path.into());
        let (change, own_name) = (change.by_holder(identity, peer.key).key(name), name.to_owned());
        let asker = Asker { peer, path, condition: Box::new(condition) };
        let work = move |keys| work(keys, own_name, Some(identity.to_string()));
        let changing = self.node().clone().change_key(change, Some(asker), work);
        let (outcome, grounds) = self.detach(turn.during(changing)).await?;
        let value = match grounds {
            Some(grounds) => exchange.conclude(outcome, grounds),
            None => outcome,
        }?;
        tracing::info!(
            target: AUDIT_TARGET,
            {
                req.method = exchange.method,
                req.path = exchange.path,
                req.ip = %exchange.caller.address,
                req.identity = %identity,
                res.code = 200,
                res.time = ?exchange.started.elapsed(),
            },
            "secret key '{name}' {done}"
        );
        Ok(value)
    }

    /// The versions with these numbers or IDs, oldest first, if each is in the `state` that
    /// `is_in_state` tests: a typing error changes nothing.
    async fn chosen(
        &self,
        wanted: &[String],
        state: &str,
        is_in_state: impl Fn(&VersionInfo) -> bool,
    ) -> Result<Vec<VersionInfo>> {
        let mut wanted: BTreeSet<_> = wanted.iter().map(|text| text.to_ascii_lowercase()).collect();
        let mut versions = self.keys().await?.versions(self.name).await?;
        versions.retain(|it| {
            is_in_state(it)
                && (wanted.remove(&it.id.to_string()) | wanted.remove(&it.number.to_string()))
        });
        if let Some(unknown) = wanted.first() {
            let (name, unknown) = (self.name, excerpt(unknown));
            return Err(Failure::Mismatch(format!(
                "key '{name}' has no {state} version '{unknown}'"
            )));
        }
        Ok(versions)
    }

    fn unprotected(&self) -> Condition {
        let name = self.name.to_owned();
        Box::new(move |rules| match rules.protects(&name) {
            true => Err(protected(&name)),
            false => Ok(()),
        })
    }

    fn described(&self, key: KeyInfo) -> Described {
        Described { key, is_protected: self.node().rules.load().protects(self.name) }
    }
}

fn protected(name: &str) -> Failure {
    Failure::Forbidden(format!(
        "the active bundle protects key '{name}' from delete, retire and a change of its HMAC key"
    ))
}

fn change_to(action: Action, versions: &[VersionInfo]) -> Change {
    let numbers: Vec<_> = versions.iter().map(|version| version.number).collect();
    Change::new(action).with("versions", ids_of(versions)).with("numbers", numbers)
}

fn ids_of(versions: &[VersionInfo]) -> Vec<VersionId> {
    versions.iter().map(|version| version.id).collect()
}

fn with_uses(versions: Vec<VersionInfo>, uses: Vec<Option<Timestamp>>) -> Vec<UsedVersion> {
    versions.into_iter().zip(uses).map(|(info, last_use)| UsedVersion { info, last_use }).collect()
}

fn is_deleted(version: &VersionInfo) -> bool {
    version.deleted.is_some()
}

fn always(_: &Rules) -> Result<()> {
    Ok(())
}
