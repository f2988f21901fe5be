//! `kesbox bundle push` and `download`: bundles straight to and from a node.

use std::path::PathBuf;

use anyhow::{Context, Result};
use kesbox_policy::{Operation, UnverifiedBundle};

use crate::bundles::read_bundle;
use crate::cli::output::print_line;
use crate::client::ConnectionArgs;
use crate::files::{self, Access};
use crate::wire::{ENDORSEMENT_HEADER, LoadedBundle};

#[derive(clap::Args)]
pub struct Push {
    /// The doubly signed bundle
    bundle: PathBuf,

    #[command(flatten)]
    connection: ConnectionArgs,
}

#[derive(clap::Args)]
pub struct Download {
    /// Where to write the bundle
    #[arg(short, long, value_name = "FILE")]
    out: PathBuf,

    #[command(flatten)]
    connection: ConnectionArgs,
}

impl Push {
    pub fn run(self) -> Result<()> {
        let bundle = read_bundle(&self.bundle)?;
        let endorsement = serde_json::to_string(&bundle.endorsement())?;
        let client = self.connection.connect()?.with_header(ENDORSEMENT_HEADER, &endorsement)?;
        let LoadedBundle { digest, version, .. } =
            client.post_bytes(Operation::BundlePush.path(), bundle.to_archive())?;
        print_line(format_args!("Version {version}, {digest}, is active."))?;
        print_line("The fleet's other nodes take it from the key store.")
    }
}

impl Download {
    pub fn run(self) -> Result<()> {
        let archive = self.connection.connect()?.get_bytes(Operation::BundleActive.path())?;
        let bundle = UnverifiedBundle::read(&archive).context("the server's reply")?;
        files::write(&self.out, &archive, Access::Everyone)?;
        print_line(bundle.digest())
    }
}
