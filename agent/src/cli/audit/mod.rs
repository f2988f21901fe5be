//! `kesbox audit`

mod bundle;
mod export;
mod show;
mod verify;

use std::path::PathBuf;

use anyhow::Result;

pub use self::export::Destination;
pub use self::show::parse_time;
use crate::config::Config;

#[derive(clap::Subcommand)]
pub enum AuditCommand {
    /// Prove that no record has been changed, removed or reordered
    Verify(verify::Verify),
    /// Print records, and who signed the bundles that decided them
    Show(show::Show),
    /// Print who signed a bundle, or take the bundle out of the log
    Bundle(bundle::Bundle),
    /// Copy the log, or what is new in it, for safekeeping elsewhere
    Export(export::Export),
    /// Print the public key of the HSM's checkpoint signatures
    Key(verify::Key),
}

impl AuditCommand {
    pub fn run(self) -> Result<()> {
        match self {
            Self::Verify(command) => command.run(),
            Self::Show(command) => command.run(),
            Self::Bundle(command) => command.run(),
            Self::Export(command) => command.run(),
            Self::Key(command) => command.run(),
        }
    }
}

// Which log a command reads.
#[derive(clap::Args)]
struct LogArgs {
    /// The configuration of the node whose log to read
    #[arg(long, value_name = "FILE", required_unless_present = "paths")]
    config: Option<PathBuf>,

    /// Read a state folder, or exports in the order they were made, instead
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
}

impl LogArgs {
    fn paths(&self) -> Result<Vec<PathBuf>> {
        let Some(config) = self.config.as_ref().filter(|_| self.paths.is_empty()) else {
            return Ok(self.paths.clone());
        };
        let state = Config::load(config)?.state;
        anyhow::ensure!(state.is_dir(), "there is no state folder at {}", state.display());
        Ok(vec![state])
    }
}
