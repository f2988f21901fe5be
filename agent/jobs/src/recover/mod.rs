//! The jobs that work on a copy of the store with its recovery key, and need nothing of its HSM.

mod export;
mod inventory;

use std::path::Path;

use anyhow::{Context, Result};
use kesbox_audit::{Action, Change};
use kesbox_base::inert::Inert;
use kesbox_base::time::date;
use kesbox_keystore::recovery::{RecoveryInfo, RecoveryKey};
use kesbox_keystore::{Backup, Keystore};
use kesbox_node::config::Config;
use kesbox_policy::Quoted;

use self::export::{Exported, export_to_kes};
use self::inventory::Inventory;
use crate::{Output, Session, Source, inheritance, standbys};

/// A copy with its recovery key.
pub struct Opened {
    backup: Backup,
    key: RecoveryKey,
}

impl Opened {
    /// `combine` puts the recovery key together from the custodians' shares.
    pub fn new(
        source: Source,
        combine: impl FnOnce(&RecoveryInfo) -> Result<RecoveryKey>,
    ) -> Result<Self> {
        let key = combine(&source.require_recovery()?)?;
        Ok(Self { backup: source.open_with_key(&key)?, key })
    }

    /// Proves that the shares open every key, and changes nothing.
    pub fn rehearse(self, out: &dyn Output) -> Result<()> {
        let (taken, copy) = (date(self.backup.taken_at()), self.backup.unseal(&self.key)?);
        let inventory = Inventory::of(&copy, out.meter("keys opened"))?;
        inventory.show(&taken, out)?;
        inheritance::show(copy.backup(), out)?;
        inventory.expect_complete()?;
        writeln!(out, "These shares would recover all of it. Nothing has been changed.")
    }

    /// Writes every key into the session's empty store, under its HSM.
    pub fn rebuild(self, session: &Session, accept_damage: bool, out: &dyn Output) -> Result<()> {
        let Config { store, state, hsms, .. } = &session.config;
        session.block_on(Backup::check_vacant(store))?;
        let (taken_at, copy) = (self.backup.taken_at(), self.backup.unseal(&self.key)?);
        let inventory = Inventory::of(&copy, out.meter("keys opened"))?;
        inventory.show(&date(taken_at), out)?;
        let must_resume = inheritance::must_resume(session, inheritance::show(copy.backup(), out)?);
        if !accept_damage {
            (inventory.expect_complete())
                .context("nothing has been changed; use another backup, or add --accept-damage")?;
        }

        session.create_state_folder()?;
        let (hsm, key) = (session.hsm()?, hsms[0].key.to_string());
        let change = Change::new(Action::Recover)
            .with("taken_at", taken_at)
            .with("recovery", self.key.sealer().info())
            .with("wrapping_key", &key)
            .with("versions", inventory.versions)
            .with("faults", inventory.faults.len());
        let (rebuilt, in_doubt) = session.apply(change, async {
            let rebuilt = copy.rebuild(hsm, out.meter("keys wrapped")).await?;
            let in_doubt = rebuilt.start_afresh(vec![hsm.clone()], must_resume).await?;
            rebuilt.restore(store).await?;
            // A node that knew the old store keeps what it saw, and so notices what the copy lacked.
            if !Keystore::has_joined(state).await? {
                Keystore::join(store, vec![hsm.clone()], state).await?;
            }
            Ok((rebuilt, in_doubt))
        })?;
        writeln!(out, "Rebuilt the store at {store} under {key}.")?;
        inheritance::show_doubts(&in_doubt, out)?;
        inheritance::show_awaited(&rebuilt, out)?;
        standbys::add_to_new_store(session, out)?;
        writeln!(out, "Next: run `kesbox store check`, start the server, and take a new backup.")
    }

    /// Writes the keys into a new folder, unencrypted, as a KES `fs` store.
    pub fn export(self, folder: &Path, out: &dyn Output) -> Result<()> {
        let (taken, copy) = (date(self.backup.taken_at()), self.backup.unseal(&self.key)?);
        let exported = export_to_kes(&copy, folder, out.meter("keys"))?;
        let [store, older] = [Exported::STORE, Exported::OLDER].map(|name| folder.join(name));

        exported.inventory.show(&taken, out)?;
        let (count, store) = (exported.written, Inert(store.display()));
        writeln!(out, "Wrote {count} live keys, unencrypted, to the KES fs store {store}.")?;
        if !exported.rotated.is_empty() {
            writeln!(
                out,
                "KES holds one version of a key. It cannot decrypt what the older versions of \
                 these encrypted, which are in {}:",
                Inert(older.display())
            )?;
            exported.rotated.iter().try_for_each(|name| writeln!(out, "- {}", Quoted(name)))?;
        }
        exported.inventory.expect_complete()
    }
}
