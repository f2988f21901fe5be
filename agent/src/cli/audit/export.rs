//! `kesbox audit export`

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::LogArgs;
use crate::audit::{self, Chain, Cursor, Exported};
use crate::cli::output::{self, Stdout};
use crate::files;

#[derive(clap::Args)]
pub struct Export {
    #[command(flatten)]
    log: LogArgs,

    #[command(flatten)]
    destination: Destination,
}

#[derive(clap::Args)]
pub struct Destination {
    /// Go on from where this file says the last export ended, and update it; created if absent
    #[arg(long, value_name = "FILE")]
    cursor: Option<PathBuf>,

    /// Write a new file instead of standard output
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

impl Export {
    pub fn run(self) -> Result<()> {
        let state = &self.log.one_folder()?;
        self.destination.save(|cursor, mut out| audit::export(state, cursor, &mut out))
    }
}

impl Destination {
    /// Keeps what `export` writes, and then moves the cursor.
    pub fn save(
        &self,
        export: impl FnOnce(Option<&Cursor>, &mut dyn Write) -> Result<Exported>,
    ) -> Result<()> {
        let cursor = self.cursor.as_deref().map(Cursor::read).transpose()?.flatten();
        let export = |out: &mut dyn Write| -> Result<Exported> {
            let mut out = BufWriter::new(out);
            let exported = export(cursor.as_ref(), &mut out)?;
            out.flush()?;
            Ok(exported)
        };
        let exported = match &self.output {
            Some(path) => export_to_file(path, export)?,
            None => {
                ensure!(!output::is_terminal(), "an export is compressed; give --output FILE");
                export(&mut Stdout)?
            }
        };
        // Only now: a crash before this repeats records, which readers pass over, and loses none.
        self.cursor.iter().try_for_each(|path| exported.cursor.save(path))?;
        eprintln!("Exported {} records", exported.records);
        let lost = Vec::from_iter(exported.gaps.iter().map(Chain::to_string)).join(" and ");
        ensure!(
            lost.is_empty(),
            "there is a gap: some {lost} were pruned or archived before they could be exported. \
             Keep this export, which has all the rest; export more often or raise audit.budget"
        );
        Ok(())
    }
}

pub fn export_to_file<T>(
    path: &Path,
    export: impl FnOnce(&mut dyn Write) -> Result<T>,
) -> Result<T> {
    ensure!(!path.exists(), "{} exists, and may be the only copy of its records", path.display());
    let failure = || format!("cannot write {}", path.display());
    let folder = files::folder_of(path);
    let file = tempfile::NamedTempFile::new_in(folder).with_context(failure)?;
    let exported = export(&mut file.as_file())?;
    file.as_file().sync_all().with_context(failure)?;
    file.persist_noclobber(path).with_context(failure)?;
    File::open(folder)?.sync_all().with_context(failure)?;
    Ok(exported)
}
