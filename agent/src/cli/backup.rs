//! `kesbox backup`

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use kesbox_jobs::backup::{self, Destination};

use super::interruption;
use super::store::ConfigArg;
use super::terminal::Terminal;

#[derive(clap::Args)]
pub struct Args {
    /// Where to write the backup. An existing file is never replaced
    file: PathBuf,
    #[command(flatten)]
    config: ConfigArg,
}

impl Args {
    pub fn run(self) -> Result<()> {
        require_new(&self.file)?;
        let file = self.file.display();
        interruption::explain(format!("If {file} exists it is whole, and nothing else is left"))?;
        backup::take(&self.config.session()?, Destination::File(&self.file), &Terminal)
    }
}

/// A file that exists may be the last good backup, or the store itself.
pub fn require_new(file: &Path) -> Result<()> {
    ensure!(!file.exists(), "{} exists already; give a new name", file.display());
    Ok(())
}
