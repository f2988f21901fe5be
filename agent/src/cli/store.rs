//! `kesbox store`: checking the key store, and putting it right.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use kesbox_jobs::store::{self, NamedBackup};
use kesbox_jobs::{Session, Source};

use super::interruption;
use super::terminal::Terminal;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Args)]
pub struct ConfigArg {
    /// The configuration file
    #[arg(long = "config", value_name = "FILE")]
    pub path: PathBuf,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Check every record, and compare the store with what this node has seen
    Check(ConfigArg),
    /// Show what a store that went back has lost, and then go on without it
    Accept {
        #[command(flatten)]
        config: ConfigArg,
        /// The code that was printed with the list of what is missing
        #[arg(long, value_name = "CODE")]
        confirm: Option<String>,
    },
    /// Put back the header or single records that are damaged or missing, from a backup
    Mend {
        /// A file or a continuous copy. Not needed for the header, a bundle or blocks, of which this node has its own copies
        backup: Option<PathBuf>,
        #[command(flatten)]
        config: ConfigArg,
    },
    /// Write a backup into an empty store, SQLite or etcd
    Restore {
        /// A file from `kesbox backup`, or the folder or s3:// address of a continuous copy
        backup: PathBuf,
        /// Go on although files of the continuous copy are damaged or missing
        #[arg(long)]
        accept_damage: bool,
        #[command(flatten)]
        config: ConfigArg,
    },
    /// Convert the store to the newest format, once every node runs this release
    Upgrade(ConfigArg),
}

impl Args {
    pub fn run(self) -> Result<()> {
        match self.command {
            Command::Check(config) => {
                interruption::explain(interruption::OF_READING)?;
                store::check(&config.session()?, &Terminal)
            }
            Command::Upgrade(config) => store::upgrade(&config.session()?, &Terminal),
            Command::Accept { config, confirm } => {
                store::accept(&config.session()?, confirm.as_deref(), &Terminal)
            }
            Command::Mend { backup, config } => {
                let session = config.session()?;
                let backup =
                    backup.as_deref().map(|place| read_backup(place, &session)).transpose()?;
                store::mend(&session, backup.as_ref(), &Terminal)
            }
            Command::Restore { backup, accept_damage, config } => {
                interruption::explain(interruption::OF_RESTORE)?;
                let session = config.session()?;
                let from = read_backup(&backup, &session)?;
                ensure!(
                    accept_damage || from.backup.gaps.is_empty(),
                    "{}; nothing has been changed. Use another backup, or add --accept-damage",
                    from.backup.gaps.join("; ")
                );
                store::restore(&session, &from, &Terminal)
            }
        }
    }
}

impl ConfigArg {
    pub fn session(&self) -> Result<Session> {
        Session::new(&self.path)
    }
}

fn read_backup(place: &Path, session: &Session) -> Result<NamedBackup> {
    let backup = Source::at(place, Some(&session.config))?.open_with_hsm(session)?;
    Ok(NamedBackup { backup, name: place.display().to_string() })
}
