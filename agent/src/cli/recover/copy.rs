//! The commands that work on a copy of the store and need nothing of its HSM.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use kesbox_keystore::recovery::{RecoveryInfo, RecoveryKey};
use kesbox_keystore::{Backup, Keystore, Unsealed};
use kesbox_policy::Quoted;

use super::shares::ShareArgs;
use crate::audit::{Action, Change, ChangeLog};
use crate::cli::output::{Inert, date, print_line, print_rows};
use crate::cli::progress::Progress;
use crate::cli::store::read_backup;
use crate::config::Config;
use crate::files;
use crate::recovery::{Exported, Inventory, export_to_kes};
use crate::session::{runtime, start_hsm};

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
pub struct CopyArgs {
    /// A file made by `kesbox backup`
    #[arg(long, value_name = "FILE")]
    backup: Option<PathBuf>,

    /// A configuration file whose key store is to be read instead
    #[arg(long, value_name = "CONFIG")]
    store: Option<PathBuf>,
}

/// A copy with its recovery key.
pub struct Opened {
    backup: Backup,
    key: RecoveryKey,
}

impl CopyArgs {
    pub fn show(&self) -> Result<()> {
        let (backup, info) = self.read()?;
        let custodians = info.custodians();
        let mut rows = vec![
            ("Copy taken".to_owned(), date(backup.taken_at())),
            ("Recovery key".into(), info.fingerprint().to_string()),
            ("Shares needed".into(), format!("{} of {}", info.threshold(), custodians.len())),
        ];
        rows.extend(
            custodians.zip(1..).map(|(key, number)| (format!("Share {number}"), key.into())),
        );
        print_rows(&Vec::from_iter(rows.iter().map(|(label, value)| (label.as_str(), value))))
    }

    pub fn open(&self, shares: &ShareArgs) -> Result<Opened> {
        let (backup, info) = self.read()?;
        Ok(Opened { key: shares.combine(&info)?, backup })
    }

    fn read(&self) -> Result<(Backup, RecoveryInfo)> {
        let backup = match (&self.backup, &self.store) {
            (Some(file), _) => read_backup(file)?,
            (None, config) => {
                let config = Config::load(config.as_deref().context("give --backup or --store")?)?;
                runtime()?.block_on(Backup::of_store(&config.store))?
            }
        };
        let info = backup.recovery()?.context(
            "this store was made with --no-recovery, so only its HSM can open it; while that \
             works, `kesbox recover custodians` gives it a recovery key",
        )?;
        Ok((backup, info))
    }
}

impl Opened {
    pub fn rehearse(self) -> Result<()> {
        let taken_at = self.backup.taken_at();
        let inventory = inventory(&self.backup.unseal(&self.key)?);
        report(&inventory, taken_at)?;
        expect_complete(&inventory)?;
        print_line("These shares would recover all of it. Nothing has been changed.")
    }

    pub fn rebuild(self, config: &Path, accept_damage: bool) -> Result<()> {
        let (config, runtime) = (Config::load(config)?, runtime()?);
        ensure!(
            runtime.block_on(Backup::of_store(&config.store)).is_err(),
            "there is a key store at {}, and recovery overwrites nothing; give `keystore` another \
             path or prefix",
            config.store
        );
        let (taken_at, copy) = (self.backup.taken_at(), self.backup.unseal(&self.key)?);
        let inventory = inventory(&copy);
        report(&inventory, taken_at)?;
        if !accept_damage {
            expect_complete(&inventory)
                .context("nothing has been changed; use another backup, or add --accept-damage")?;
        }

        files::create_private_folder(&config.state)?;
        let hsm = start_hsm(&config.hsms[0], &config.state)?;
        let change = Change::new(Action::Recover)
            .with("taken_at", taken_at)
            .with("recovery", self.key.sealer().info())
            .with("wrapping_key", config.hsms[0].key.to_string())
            .with("versions", inventory.versions)
            .with("faults", inventory.faults.len());
        runtime.block_on(ChangeLog::open(&config.state)?.apply(change, async {
            let bar = Progress::new("keys wrapped");
            let rebuilt = copy.rebuild(&hsm, |at| bar.show(at.done, at.total));
            rebuilt.await?.restore(&config.store).await?;
            // A node that knew the old store keeps its memory, and so notices what the copy lacked.
            match Keystore::has_joined(&config.state).await? {
                true => Ok(()),
                false => Keystore::join(&config.store, vec![hsm.clone()], &config.state).await,
            }
        }))??;
        print_line(format_args!(
            "Rebuilt the store at {} under {}.",
            config.store, config.hsms[0].key
        ))?;
        print_line("Next: run `kesbox store check`, start the server, and take a new backup.")
    }

    pub fn export(self, folder: &Path) -> Result<()> {
        let bar = Progress::new("keys");
        let (taken_at, copy) = (self.backup.taken_at(), self.backup.unseal(&self.key)?);
        let exported = export_to_kes(&copy, folder, move |at| bar.show(at.done, at.total))?;
        let [store, older] = [Exported::STORE, Exported::OLDER].map(|name| folder.join(name));

        report(&exported.inventory, taken_at)?;
        let (count, store) = (exported.written, Inert(store.display()));
        print_line(format_args!(
            "Wrote {count} live keys, unencrypted, to the KES fs store {store}."
        ))?;
        if !exported.rotated.is_empty() {
            print_line(format_args!(
                "KES holds one version of a key. It cannot decrypt what the older versions of \
                 these encrypted, which are in {}:",
                Inert(older.display())
            ))?;
            exported
                .rotated
                .iter()
                .try_for_each(|name| print_line(format_args!("- {}", Quoted(name))))?;
        }
        expect_complete(&exported.inventory)
    }
}

fn report(Inventory { keys, versions, faults }: &Inventory, taken_at: Timestamp) -> Result<()> {
    faults.iter().try_for_each(|fault| print_line(format_args!("- {}", Inert(fault))))?;
    print_line(format_args!(
        "Opened {keys} keys with {versions} versions, deleted ones included, in the copy of {}.",
        date(taken_at)
    ))
}

fn inventory(copy: &Unsealed) -> Inventory {
    let bar = Progress::new("keys opened");
    Inventory::of(copy, |at| bar.show(at.done, at.total))
}

fn expect_complete(inventory: &Inventory) -> Result<()> {
    let count = inventory.faults.len();
    ensure!(count == 0, "{count} of the store's records cannot be recovered from this copy");
    Ok(())
}
