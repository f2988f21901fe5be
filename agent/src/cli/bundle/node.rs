//! `kesbox bundle push` and `download`: bundles straight to and from a node.

use std::path::PathBuf;

use anyhow::{Context, Result};
use kesbox_policy::{Operation, UnverifiedBundle};

use crate::bundles::read_bundle;
use crate::cli::output::print_line;
use crate::client::ConnectionArgs;
use crate::files::{self, Access};
use crate::wire::LoadedBundle;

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
        let archive = read_bundle(&self.bundle)?.to_archive();
        let LoadedBundle { digest, version, .. } =
            self.connection.connect()?.post_bytes(Operation::BundlePush.path(), archive)?;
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
