//! `kesbox bundle resign`.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use kesbox_policy::Digest;

use crate::bundles::read_trust;
use crate::cli::output::{print_line, print_raw};
use crate::cli::signer::args::{PinArgs, StoreArgs};
use crate::inert::Inert;
use crate::signing::{Keys, Resigner, SignerFile, Step, resigner_policy};

#[derive(clap::Args)]
#[command(mut_arg("store", |store| store.required(true)))]
pub struct Resign {
    /// The signer file; its newest trusted key signs
    #[arg(long, value_name = "FILE")]
    signer: PathBuf,

    /// The trust file, with both the old and the new key
    #[arg(long, value_name = "FILE")]
    trust: PathBuf,

    #[command(flatten)]
    store: StoreArgs,

    /// Take over the signatures of another signer with the same role
    #[arg(long, value_name = "NAME")]
    replace: Option<String>,

    /// Sign nothing, and print the Vault policy for the re-signer's token
    #[arg(long)]
    vault_policy: bool,

    #[command(flatten)]
    pin: PinArgs,
}

impl Resign {
    pub fn run(self) -> Result<()> {
        let (signer, trust) = (SignerFile::read(&self.signer)?, read_trust(&self.trust)?);
        let artifacts = self.store.open()?;
        let resigner = Resigner::new(&signer, self.replace.as_deref(), &trust, &artifacts)?;
        let stored = artifacts.digests()?;
        if self.vault_policy {
            return print_raw(resigner_policy(&resigner, &stored)?.as_bytes());
        }
        resign_all(&resigner, &stored, &*signer.open(|| self.pin.read())?)
    }
}

fn resign_all(resigner: &Resigner, stored: &[Digest], keys: &dyn Keys) -> Result<()> {
    let (mut resigned, mut refused) = (0, 0);
    for digest in stored {
        let stopped = || format!("stopped at {digest}; the same command resumes there");
        match resigner.examine(digest).with_context(stopped)? {
            Step::Nothing => {}
            Step::Resign(due) => {
                resigner.resign(&due, keys).with_context(stopped)?;
                resigned += 1;
                print_line(format_args!("{digest}  re-signed"))?;
            }
            Step::Refuse(reason) => {
                refused += 1;
                print_line(format_args!("{digest}  refused: {}", Inert(reason)))?;
            }
        }
    }
    let (total, version) = (stored.len(), resigner.key_version());
    print_line(format_args!("Re-signed {resigned} of {total} stored bundles with {version}."))?;
    ensure!(
        refused == 0,
        "{refused} stored bundle(s) did not verify and got no signature; \
         find out why, then restore them or move them out of the store"
    );
    Ok(())
}
