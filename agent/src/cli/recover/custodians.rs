//! Naming the custodians of a new recovery key, at first and when they are replaced.

use std::path::PathBuf;

use anyhow::{Context, Result};
use kesbox_jobs::custodians::{self, Appointment};
use kesbox_keystore::recovery::Purpose;

use super::shares::{ShareArgs, read_public_key};
use crate::cli::store::ConfigArg;
use crate::cli::terminal::Terminal;

#[derive(clap::Args)]
pub struct CustodianArgs {
    /// A custodian's age or SSH public key, or a file that holds one; give one for each custodian
    #[arg(long = "custodian", value_name = "KEY", num_args = 1.., requires = "threshold")]
    keys: Vec<String>,

    /// How many custodians it takes to recover
    #[arg(long, value_name = "K", requires = "keys")]
    threshold: Option<u8>,

    /// The folder to write the encrypted shares to
    #[arg(long, value_name = "DIR", default_value = "recovery-shares")]
    shares: PathBuf,
}

#[derive(clap::Args)]
pub struct ReplaceArgs {
    #[command(flatten)]
    config: ConfigArg,

    #[command(flatten)]
    present: ShareArgs,

    #[command(flatten)]
    new: CustodianArgs,
}

impl ReplaceArgs {
    pub fn run(self) -> Result<()> {
        let (session, new) = (self.config.session()?, self.new.appointment()?);
        custodians::replace(&session, |info| self.present.combine(info), new.as_ref(), &Terminal)
    }
}

impl CustodianArgs {
    /// `None` if no custodians are given.
    pub fn appointment(&self) -> Result<Option<Appointment>> {
        let Some(threshold) = self.threshold else { return Ok(None) };
        let read = |(key, number): (&String, usize)| {
            read_public_key(key).with_context(|| format!("custodian {number}"))
        };
        let custodians = self.keys.iter().zip(1..).map(read).collect::<Result<_>>()?;
        let (names, folder) = (self.keys.clone(), self.shares.clone());
        Ok(Some(Appointment { custodians, names, threshold, purpose: Purpose::Store, folder }))
    }
}
