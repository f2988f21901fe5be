//! `kesbox bundle publish`.

use std::path::PathBuf;

use anyhow::Result;

use crate::bundles::{read_bundle, read_trust};
use crate::cli::output::print_line;
use crate::cli::signer::args::StoreArgs;
use crate::inert::Inert;
use crate::signing::{Publication, publish};

#[derive(clap::Args)]
#[command(mut_arg("store", |store| store.required(true)))]
pub struct Publish {
    /// The doubly signed bundle
    bundle: PathBuf,

    /// The trust file
    #[arg(long, value_name = "FILE")]
    trust: PathBuf,

    #[command(flatten)]
    store: StoreArgs,
}

impl Publish {
    pub fn run(self) -> Result<()> {
        let (bundle, trust) = (read_bundle(&self.bundle)?, read_trust(&self.trust)?);
        let publication = publish(&bundle, &trust, &self.store.open()?)?;
        let (manifest, digest) = (bundle.manifest(), bundle.digest());
        let (version, fleet) = (manifest.version, &manifest.fleet);
        print_line(format_args!("Published version {version} of fleet {fleet} as {digest}"))?;
        match publication {
            Publication::InOrder => Ok(()),
            Publication::Displaced(last, reason) => print_line(format_args!(
                "The versions were not compared, because the bundle before it, {last}, \
                 does not verify: {}",
                Inert(reason)
            )),
        }
    }
}
