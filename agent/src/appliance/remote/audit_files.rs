//! An appliance's audit logs as their files lie, for when one is too damaged to export.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::path::Path;

use anyhow::{Context, Result};
use jiff::Timestamp;
use kesbox_jobs::Output;

const IN_USE: &str = "audit";
const SET_ASIDE: &str = "audit-until-";

pub(super) fn set_aside(state: &Path, out: &dyn Output) -> Result<()> {
    let aside = format!("{SET_ASIDE}{}", Timestamp::now().as_second());
    fs::rename(state.join(IN_USE), state.join(&aside)).context("cannot move the audit log")?;
    writeln!(out, "The old audit log is now {aside}; `kesbox appliance audit-files` fetches it.")
}

/// Writes a tar archive of the log in use, and of each that was set aside.
pub(super) fn pack(state: &Path, out: impl Write) -> Result<()> {
    let mut archive = tar::Builder::new(out);
    for folder in fs::read_dir(state)? {
        let folder = folder?;
        let name = folder.file_name().display().to_string();
        if name != IN_USE && !name.starts_with(SET_ASIDE) {
            continue;
        }
        for entry in fs::read_dir(folder.path())? {
            let entry = entry?;
            // A link could lead to the store or a secret.
            if !entry.file_type()?.is_file() {
                continue;
            }
            // The server may be pruning the file, or writing it.
            let file = match File::open(entry.path()) {
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                file => file?,
            };
            let mut header = tar::Header::new_gnu();
            header.set_metadata(&file.metadata()?);
            let content = file.chain(io::repeat(0)).take(header.size()?);
            archive.append_data(&mut header, Path::new(&name).join(entry.file_name()), content)?;
        }
    }
    Ok(archive.finish()?)
}
