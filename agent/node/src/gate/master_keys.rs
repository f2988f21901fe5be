//! Creating, describing, rotating and removing master keys.

use std::collections::BTreeSet;

use jiff::Timestamp;
use kesbox_audit::{Action, Change};
use kesbox_base::console::AUDIT_TARGET;
use kesbox_base::inert::excerpt;
use kesbox_keystore::crypto::{Cipher, HmacKey, MasterKey};
use kesbox_keystore::kes_file::KesKey;
use kesbox_keystore::{KeyError, KeyInfo, Keystore, VersionInfo};
use kesbox_policy::{Operation, Rules, listing_prefix};

use super::pass::{Pass, op};
use crate::failure::{Failure, Result};
use crate::key_change::Asker;
use crate::shares::Lane;

impl Pass<'_, op::KeyCreate> {
    pub async fn create(self) -> Result<()> {
        let create = async |keys: Keystore, name: String, by| keys.create(&name, by).await;
        self.change(Change::new(Action::KeyCreate), "created", always, create).await
    }
}

impl Pass<'_, op::KeyImport> {
    pub async fn import(self, cipher: Cipher, bytes: &[u8; 32]) -> Result<()> {
        let master = MasterKey::from_bytes(cipher, bytes);
        let import = async |keys: Keystore, name: String, created_by| {
            let (hmac, created_at) = (Some(HmacKey::generate()), Some(Timestamp::now()));
            keys.import(&name, KesKey { master, hmac, created_at, created_by }).await
        };
        self.change(Change::new(Action::KeyImport), "created", always, import).await
    }
}

impl Pass<'_, op::KeyDelete> {
    pub async fn delete(self) -> Result<()> {
        let delete = async |keys: Keystore, name: String, by| keys.delete(&name, by).await;
        self.change(Change::new(Action::KeyDelete), "deleted", always, delete).await
    }
}

impl Pass<'_, op::KeyRotate> {
    pub async fn rotate(self) -> Result<KeyInfo> {
        let rotate = async |keys: Keystore, name: String, by| keys.rotate(&name, by).await;
        self.change(Change::new(Action::KeyRotate), "rotated", always, rotate).await
    }
}

impl Pass<'_, op::KeyRestore> {
    /// With no IDs, it restores every deleted version.
    pub async fn restore(self, ids: &[String]) -> Result<KeyInfo> {
        let ids = self.deleted_versions(ids).await?;
        let change = Change::new(Action::KeyRestore).with("versions", &ids);
        let restore = async move |keys: Keystore, name: String, _| {
            keys.restore(&name, |version| ids.is_empty() || ids.contains(&version.id.to_string()))
                .await
        };
        self.change(change, "restored", always, restore).await
    }
}

impl Pass<'_, op::KeyPurge> {
    /// Returns the versions that it has destroyed.
    pub async fn purge(self, ids: &[String]) -> Result<Vec<VersionInfo>> {
        let ids = self.deleted_versions(ids).await?;
        if ids.is_empty() {
            return Err(Failure::Invalid("a purge must name the versions to destroy"));
        }
        let (change, named) = (Change::new(Action::KeyPurge).with("versions", &ids), ids.clone());
        let is_signed_for = move |rules: &Rules| match named.iter().find(|id| !rules.may_purge(id))
        {
            Some(id) => Err(Failure::Forbidden(format!(
                "the active bundle does not name version {id} for purging"
            ))),
            None => Ok(()),
        };
        let purge = async move |keys: Keystore, name: String, _| {
            keys.purge(&name, |version| ids.contains(&version.id.to_string())).await
        };
        self.change(change, "purged", is_signed_for, purge).await
    }
}

impl Pass<'_, op::KeyDescribe> {
    pub async fn describe(self) -> Result<KeyInfo> {
        Ok(self.keys().await?.describe(self.name).await?)
    }
}

impl Pass<'_, op::KeyVersions> {
    pub async fn versions(self) -> Result<Vec<VersionInfo>> {
        Ok(self.keys().await?.versions(self.name).await?)
    }
}

impl Pass<'_, op::KeyList> {
    pub async fn list(self) -> Result<Vec<String>> {
        let prefix = listing_prefix(self.name).ok_or(Failure::InvalidName)?;
        let mut names = self.keys().await?.list(prefix).await?;
        self.node().rules.load().hide_denied(&self.identity()?, Operation::KeyList, &mut names);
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

        let asker = Asker { identity, path: exchange.path.into(), condition: Box::new(condition) };
        let (change, own_name) = (change.by(identity).key(name), name.to_owned());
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

    /// The IDs, if each is a deleted version of this key: a typing error changes nothing.
    async fn deleted_versions(&self, ids: &[String]) -> Result<BTreeSet<String>> {
        let versions = self.keys().await?.versions(self.name).await?;
        let deleted = versions.iter().filter(|version| version.deleted.is_some());
        let deleted: BTreeSet<_> = deleted.map(|version| version.id.to_string()).collect();
        let chosen: BTreeSet<_> = ids.iter().map(|id| id.to_ascii_lowercase()).collect();
        if let Some(id) = chosen.difference(&deleted).next() {
            let (name, id) = (self.name, excerpt(id));
            return Err(Failure::Mismatch(format!("key '{name}' has no deleted version '{id}'")));
        }
        Ok(chosen)
    }
}

fn always(_: &Rules) -> Result<()> {
    Ok(())
}
