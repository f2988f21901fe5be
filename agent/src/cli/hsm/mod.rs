//! `kesbox hsm`

mod check;
mod rewrap;
mod worker;

use std::path::Path;

use kesbox_keystore::hsm::{Hsm, HsmError, HsmSettings};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Try each operation on the token, and print what works and the settings to use
    Check(check::Args),
    /// Move every key to the wrapping key in `hsm.next`, while serving
    Rewrap(rewrap::Args),
    /// Serve one PKCS#11 token on the socket on standard input (started by kesbox or systemd)
    Worker(worker::Args),
}

impl Args {
    pub fn run(self) -> anyhow::Result<()> {
        match self.command {
            Command::Check(args) => args.run(),
            Command::Rewrap(args) => args.run(),
            Command::Worker(args) => args.run(),
        }
    }
}

/// Connects to the HSM, with this program as the worker.
pub fn start(settings: HsmSettings, state_dir: &Path) -> Result<Hsm, HsmError> {
    // This path names the running program even after an upgrade has replaced its file.
    let worker = ["/proc/self/exe", "hsm", "worker"];
    Hsm::start(settings, worker.map(Into::into).into(), state_dir)
}
