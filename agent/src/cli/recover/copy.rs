//! Naming a copy of the store: a backup, a continuous copy, or a store whose HSM is gone.

use std::path::PathBuf;

use anyhow::{Context, Result};
use kesbox_jobs::recover::Opened;
use kesbox_jobs::{Session, Source};
use kesbox_keystore::Backup;

use super::shares::ShareArgs;
use crate::cli::output::{date, print_rows};
use crate::config::Config;

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
pub struct CopyArgs {
    /// A file made by `kesbox backup`, or the folder or s3:// address of a continuous copy
    #[arg(long, value_name = "COPY")]
    backup: Option<PathBuf>,

    /// A configuration file whose key store is to be read instead
    #[arg(long, value_name = "CONFIG")]
    store: Option<PathBuf>,
}

impl CopyArgs {
    pub fn show(&self) -> Result<()> {
        let backup = self.read(None)?;
        let info = backup.require_recovery()?;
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

    pub fn open(&self, shares: &ShareArgs, config: Option<&Config>) -> Result<Opened> {
        Opened::new(self.read(config)?, |info| shares.combine(info))
    }

    fn read(&self, config: Option<&Config>) -> Result<Source> {
        if let Some(place) = &self.backup {
            return Source::at(place, config);
        }
        let session = Session::new(self.store.as_deref().context("give --backup or --store")?)?;
        Ok(Source::Whole(session.block_on(Backup::of_store(&session.config.store))?))
    }
}
