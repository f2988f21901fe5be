//! `kesbox audit`

mod access;
mod archive;
mod bundle;
mod choice;
mod export;
mod follow;
mod show;
mod verify;

use std::path::PathBuf;

use anyhow::Result;

pub use self::choice::parse_time;
pub use self::export::{Destination, export_to_file};
pub use self::verify::read_public_keys;
use crate::audit::Gap;
use crate::cli::output::Inert;
use crate::config::Config;

#[derive(clap::Subcommand)]
pub enum AuditCommand {
    /// Prove that no record has been changed, removed or reordered
    Verify(verify::Verify),
    /// Print records, and who signed the bundles that decided them
    Show(show::Show),
    /// Print who could use a key, and who did
    Access(access::Access),
    /// Print every record as JSON, and go on as more are written
    Follow(follow::Follow),
    /// Print who signed a bundle, or take the bundle out of the log
    Bundle(bundle::Bundle),
    /// Copy the log, or what is new in it, for safekeeping elsewhere
    Export(export::Export),
    /// Remove from the log the changes that verified exports hold
    Archive(archive::Archive),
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
            Self::Access(command) => command.run(),
            Self::Follow(command) => command.run(),
            Self::Archive(command) => command.run(),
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

    /// Read state folders, or exports in the order they were made, instead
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

    fn one_folder(&self) -> Result<PathBuf> {
        match <[_; 1]>::try_from(self.paths()?) {
            Ok([state]) if !state.is_file() => Ok(state),
            _ => anyhow::bail!("this command reads one state folder"),
        }
    }
}

/// On standard error, which keeps them in sight when the records are piped on.
fn tell_of(gaps: &[Gap]) {
    gaps.iter().for_each(|gap| eprintln!("Note: {}", Inert(gap)));
}
