//! `kesbox audit export`

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::LogArgs;
use crate::audit::{self, Cursor, Exported};
use crate::cli::output::{self, Stdout};
use crate::files::{self, Access, MIB};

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
        let paths = self.log.paths()?;
        let [state] = &paths[..] else { anyhow::bail!("an export is made from one state folder") };
        self.destination.save(|cursor, mut out| audit::export(state, cursor, &mut out))
    }
}

impl Destination {
    /// Keeps what `export` writes, and then moves the cursor.
    pub fn save(
        &self,
        export: impl FnOnce(Option<&Cursor>, &mut dyn Write) -> Result<Exported>,
    ) -> Result<()> {
        let cursor = self.cursor.as_deref().map(read_cursor).transpose()?.flatten();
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
        if let Some(path) = &self.cursor {
            let json = serde_json::to_string_pretty(&exported.cursor)? + "\n";
            files::write(path, json.as_bytes(), Access::Owner)?;
        }
        for chain in exported.gaps {
            eprintln!(
                "Warning: some {chain} were pruned before they could be exported; \
                 export more often or raise audit.budget"
            );
        }
        eprintln!("Exported {} records", exported.records);
        Ok(())
    }
}

fn read_cursor(path: &Path) -> Result<Option<Cursor>> {
    if !path.try_exists().with_context(|| format!("cannot read {}", path.display()))? {
        return Ok(None);
    }
    serde_json::from_str(&files::read_text(path, MIB)?).map(Some).with_context(|| {
        format!("{} is not a cursor; without it, the export starts afresh", path.display())
    })
}

fn export_to_file(
    path: &Path,
    export: impl FnOnce(&mut dyn Write) -> Result<Exported>,
) -> Result<Exported> {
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
