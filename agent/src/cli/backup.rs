//! `kesbox backup`

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use kesbox_keystore::{Backup, KeyError};

use super::output::print_line;
use super::store::{self, ConfigArg};
use crate::audit::{Action, Change};
use crate::files::{self, Access};
use crate::session::Session;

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
        let session = Session::open(&self.config.path)?;
        let survey = match session.block_on(session.keystore.survey()) {
            // A failing HSM is when a copy is wanted most.
            Err(outage @ KeyError::Hsm(_)) => {
                self.write(&session.block_on(Backup::of_store(&session.config.store))?)?;
                let file = self.file.display();
                return Err(outage).context(format!("{file} is written, but is not checked"));
            }
            survey => survey?,
        };
        self.write(&survey.copy)?;
        print_line(format_args!("Wrote {} to {}.", store::contents(&survey), self.file.display()))?;
        store::expect_sound(&survey)?;
        let change = Change::new(Action::Backup).with("file", std::path::absolute(&self.file)?);
        let change = change.with("versions", survey.versions);
        session.apply(change, session.keystore.note_backup(&survey))
    }

    fn write(&self, backup: &Backup) -> Result<()> {
        files::replace_with(&self.file, Access::Owner, |file| backup.write(file))
    }
}

/// A file that exists may be the last good backup, or the store itself.
pub fn require_new(file: &Path) -> Result<()> {
    ensure!(!file.exists(), "{} exists already; give a new name", file.display());
    Ok(())
}
