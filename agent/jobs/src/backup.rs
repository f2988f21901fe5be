//! Taking a checked copy of the store.

use std::fmt;
use std::path::Path;

use anyhow::{Context, Result};
use kesbox_audit::{Action, Change};
use kesbox_base::files;
use kesbox_keystore::{Backup, KeyError};

use crate::{Output, Session, store};

pub enum Destination<'a> {
    File(&'a Path),
    /// For the caller to send on.
    Download(&'a mut Vec<u8>),
}

/// With a failing HSM or a damaged record this fails, but leaves a copy that is worth having.
pub fn take(session: &Session, mut to: Destination, out: &dyn Output) -> Result<()> {
    let keystore = session.keystore()?;
    let survey = match session.block_on(keystore.survey()) {
        Err(outage @ KeyError::Hsm(_)) => {
            to.write(&session.block_on(Backup::of_store(&session.config.store))?)?;
            return Err(outage).context(format!("{to} is written, but is not checked"));
        }
        survey => survey?,
    };
    to.write(&survey.copy)?;
    writeln!(out, "Wrote {} to {to}.", store::contents(&survey))?;
    store::expect_sound(&survey, out)?;
    let mut change = Change::new(Action::Backup).with("versions", survey.versions);
    if let Destination::File(file) = to {
        change = change.with("file", std::path::absolute(file)?);
    }
    session.apply(change, keystore.note_backup(&survey)).with_context(|| {
        format!("{to} is a good backup, but `status` will not count it, as that could not be noted")
    })
}

impl Destination<'_> {
    fn write(&mut self, backup: &Backup) -> Result<()> {
        match self {
            Self::File(path) => files::create_whole(path, |file| backup.write(file)),
            Self::Download(bytes) => Ok(backup.write(bytes)?),
        }
    }
}

impl fmt::Display for Destination<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(path) => path.display().fmt(f),
            Self::Download(_) => f.write_str("the download"),
        }
    }
}
