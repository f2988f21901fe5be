//! `kesbox signer rotate` and `kesbox signer retire`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use kesbox_policy::Trust;

use super::args::{PinArgs, StoreArgs};
use super::trust::print_trust;
use crate::bundles::read_trust;
use crate::cli::output::print_line;
use crate::signing::{Retirement, Scope, SignerFile, remove_signer, rotate, write_trust};

#[derive(clap::Args)]
pub struct Rotate {
    /// Your signer file
    #[arg(long, value_name = "FILE")]
    signer: PathBuf,

    /// The trust file, which gains the new version
    #[arg(long, value_name = "FILE")]
    trust: PathBuf,

    #[command(flatten)]
    pin: PinArgs,
}

impl Rotate {
    pub fn run(self) -> Result<()> {
        let mut signer = SignerFile::read(&self.signer)?;
        let trust = rotate(&mut signer, &read_trust(&self.trust)?, || self.pin.read())?;
        signer.write(&self.signer)?;
        write_trust(&self.trust, &trust)?;
        print_trust(&trust)?;
        print_line("\nGive every node the new trust file, then run `kesbox bundle resign`.")
    }
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("whose").required(true).args(["signer", "lost"]))]
#[command(group = clap::ArgGroup::new("why").required(true).args(["store", "compromised", "lost"]))]
pub struct Retire {
    /// Your signer file; every version but the newest is retired
    #[arg(long, value_name = "FILE")]
    signer: Option<PathBuf>,

    /// The trust file, which loses the retired keys
    #[arg(long, value_name = "FILE")]
    trust: PathBuf,

    #[command(flatten)]
    store: StoreArgs,

    /// Retire the newest version too, and so the whole signer
    #[arg(long)]
    all: bool,

    /// Retire at once, even if stored bundles need the key
    #[arg(long)]
    compromised: bool,

    /// Untrust at once a whole signer whose keys are out of reach
    #[arg(long, value_name = "NAME")]
    lost: Option<String>,

    #[command(flatten)]
    pin: PinArgs,
}

impl Retire {
    pub fn run(self) -> Result<()> {
        let trust = read_trust(&self.trust)?;
        let remaining = match &self.signer {
            Some(file) => self.untrust_and_disable(file, &trust)?,
            None => {
                let remaining = remove_signer(&trust, self.lost.as_deref().unwrap_or_default())?;
                write_trust(&self.trust, &remaining)?;
                remaining
            }
        };
        print_trust(&remaining)?;
        print_line("\nOnly these keys are still trusted. Give every node the new trust file.")?;
        if self.compromised || self.lost.is_some() {
            print_line(
                "A node takes it once it has a bundle that the remaining keys have signed.",
            )?;
        }
        Ok(())
    }

    fn untrust_and_disable(&self, file: &Path, trust: &Trust) -> Result<Trust> {
        let mut signer = SignerFile::read(file)?;
        let scope = if self.all { Scope::All } else { Scope::AllButNewest };
        let retirement = Retirement::plan(&signer, trust, scope)?;
        if !self.compromised {
            retirement.require_unneeded(&self.store.open()?)?;
        }
        // Untrusting is what protects the nodes, so it does not wait for the token or Vault.
        write_trust(&self.trust, retirement.remaining_trust())?;
        let is_disabled = retirement
            .disable(&mut signer, || self.pin.read())
            .context("the keys are untrusted now, but not yet disabled; run this command again")?;
        signer.write(file)?;
        if !is_disabled {
            print_line(
                "This token or Vault has none of the keys, so none was disabled. Unless they have \
                 been destroyed, they still sign wherever they are.\n",
            )?;
        }
        Ok(retirement.remaining_trust().clone())
    }
}
