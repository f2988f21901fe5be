//! `kesbox store`: checking the key store, and putting it right.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use kesbox_jobs::Session;
use kesbox_jobs::store::{self, NamedBackup};
use kesbox_keystore::Backup;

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
        /// Not needed for the header, a bundle or blocks, of which this node has its own copies
        backup: Option<PathBuf>,
        #[command(flatten)]
        config: ConfigArg,
    },
    /// Write a backup into an empty store, SQLite or etcd
    Restore {
        /// A file from `kesbox backup`
        backup: PathBuf,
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
                let backup = backup.as_deref().map(read_backup).transpose()?;
                store::mend(&session, backup.as_ref(), &Terminal)
            }
            Command::Restore { backup, config } => {
                interruption::explain(interruption::OF_RESTORE)?;
                store::restore(&config.session()?, &read_backup(&backup)?, &Terminal)
            }
        }
    }
}

impl ConfigArg {
    pub fn session(&self) -> Result<Session> {
        Session::new(&self.path)
    }
}

pub fn read_backup(path: &Path) -> Result<NamedBackup> {
    let (backup, name) = (File::open(path).and_then(Backup::read), path.display().to_string());
    Ok(NamedBackup { backup: backup.with_context(|| format!("cannot read {name}"))?, name })
}
