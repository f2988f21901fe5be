//! `kesbox hsm`

mod check;
mod rewrap;
mod worker;

use std::path::PathBuf;

use kesbox_jobs::standbys;

use super::store::ConfigArg;
use super::terminal::Terminal;
use crate::worker_units;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Try each operation on the token, and print what works and the settings to use
    Check(check::Args),
    /// Wrap every key under each HSM in `hsm` and `hsm.standby` that lacks them, while serving
    Add(ConfigArg),
    /// Drop each wrapping key that no HSM in the configuration holds, while serving
    Remove(ConfigArg),
    /// Move every key to the wrapping key in `hsm.next`, while serving
    Rewrap(rewrap::Args),
    /// Serve one PKCS#11 token on the socket on standard input, or on one that it listens on
    Worker(worker::Args),
    /// Write the units of each further worker in /etc/kesbox-hsm (run by systemd, as a generator)
    #[command(hide = true)]
    Units { folder: PathBuf },
}

impl Args {
    pub fn run(self) -> anyhow::Result<()> {
        match self.command {
            Command::Check(args) => args.run(),
            Command::Add(config) => standbys::add(&config.session()?, &Terminal),
            Command::Remove(config) => standbys::remove(&config.session()?, &Terminal),
            Command::Rewrap(args) => args.run(),
            Command::Worker(args) => args.run(),
            Command::Units { folder } => worker_units::write("/".as_ref(), &folder).map(drop),
        }
    }
}
