//! `kesbox signer approval`.

use std::path::PathBuf;

use anyhow::Result;

use crate::bundles::{read_bundle, read_trust};
use crate::cli::output::print_raw;
use crate::signing::{SignerFile, approval_policy};

#[derive(clap::Args)]
pub struct Approval {
    /// The bundle to be signed
    bundle: PathBuf,

    /// The signer file of the key that may sign it
    #[arg(long, value_name = "FILE")]
    signer: PathBuf,

    /// The trust file
    #[arg(long, value_name = "FILE")]
    trust: PathBuf,
}

impl Approval {
    pub fn run(self) -> Result<()> {
        let (bundle, trust) = (read_bundle(&self.bundle)?, read_trust(&self.trust)?);
        print_raw(approval_policy(&bundle, &trust, &SignerFile::read(&self.signer)?)?.as_bytes())
    }
}
