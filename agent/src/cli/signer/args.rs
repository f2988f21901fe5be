//! The flags that the signing commands share.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use kesbox_keystore::hsm::Pin;

use crate::artifacts::{ArtifactSettings, Location};
use crate::signing::BlockingArtifacts;

#[derive(clap::Args)]
pub struct PinArgs {
    /// The file that holds the token's PIN [default: ask at the terminal]
    #[arg(long, value_name = "FILE")]
    pin_file: Option<PathBuf>,
}

impl PinArgs {
    pub fn read(&self) -> Result<Pin> {
        if let Some(file) = &self.pin_file {
            return Ok(Pin::read(file)?);
        }
        let pin = rpassword::prompt_password("Enter the token's PIN: ")
            .context("cannot ask for the PIN without a terminal; give --pin-file")?;
        // Offering it to the token would cost an attempt.
        ensure!(!pin.is_empty(), "no PIN was entered");
        Ok(Pin::new(pin))
    }
}

#[derive(clap::Args)]
pub struct StoreArgs {
    /// The artifact store: a folder, or s3://BUCKET/PREFIX with the AWS_* variables
    #[arg(long, value_name = "STORE")]
    store: Option<Location>,

    /// PEM certificates to trust for the store, instead of the system's
    #[arg(long, value_name = "FILE")]
    store_ca: Option<PathBuf>,
}

impl StoreArgs {
    pub fn is_given(&self) -> bool {
        self.store.is_some()
    }

    pub fn open(&self) -> Result<BlockingArtifacts> {
        let location = self.store.clone().context("give the artifact store with --store")?;
        let ca = self.store_ca.clone();
        BlockingArtifacts::open(&ArtifactSettings { ca, ..ArtifactSettings::at(location) })
    }
}
