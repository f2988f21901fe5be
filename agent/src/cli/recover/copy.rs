//! Naming a copy of the store: a backup, or a store whose HSM is gone.

use std::path::PathBuf;

use anyhow::{Context, Result};
use kesbox_jobs::Session;
use kesbox_jobs::recover::{Opened, recovery_of};
use kesbox_keystore::Backup;

use super::shares::ShareArgs;
use crate::cli::output::{date, print_rows};
use crate::cli::store::read_backup;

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

impl CopyArgs {
    pub fn show(&self) -> Result<()> {
        let backup = self.read()?;
        let info = recovery_of(&backup)?;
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
        Opened::new(self.read()?, |info| shares.combine(info))
    }

    fn read(&self) -> Result<Backup> {
        if let Some(file) = &self.backup {
            return Ok(read_backup(file)?.backup);
        }
        let session = Session::new(self.store.as_deref().context("give --backup or --store")?)?;
        Ok(session.block_on(Backup::of_store(&session.config.store))?)
    }
}
