//! Writing files without ever losing one that was there.

use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::{PermissionsExt, fchown};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use nix::unistd::Gid;
use zeroize::Zeroizing;

use crate::files::{self, Access, MIB};

#[derive(Clone, Copy)]
pub enum Readers {
    Everyone,
    /// The owner, and this group if there is one.
    Only(Option<Gid>),
}

/// Creates a file and its folder. The same file from an interrupted run is accepted.
pub fn create(path: &Path, text: &str, readers: Readers) -> Result<()> {
    if path.exists() {
        return require_absent_or(path, text);
    }
    create_folder(files::folder_of(path))?;
    let (mode, group) = match readers {
        Readers::Everyone => (0o644, None),
        Readers::Only(None) => (0o600, None),
        Readers::Only(Some(group)) => (0o640, Some(group.as_raw())),
    };
    files::create_whole(path, |file| {
        file.write_all(text.as_bytes())?;
        fchown(&*file, None, group)?;
        file.set_permissions(Permissions::from_mode(mode))
    })
}

pub fn create_folder(path: &Path) -> Result<()> {
    fs::create_dir_all(path).with_context(|| format!("cannot create {}", path.display()))
}

pub fn is_absent_or(path: &Path, text: &str) -> Result<bool> {
    Ok(!path.try_exists()? || *Zeroizing::new(files::read(path, 16 * MIB)?) == text.as_bytes())
}

pub fn require_absent_or(path: &Path, text: &str) -> Result<()> {
    ensure!(
        is_absent_or(path, text)?,
        "{} exists with other content, and setup overwrites nothing; move it away",
        path.display()
    );
    Ok(())
}

/// As [`create`], but it takes the place of the package's `sample` if nobody has edited that.
pub fn create_over_sample(path: &Path, sample: &str, text: &str, access: Access) -> Result<()> {
    match is_absent_or(path, sample)? {
        true => files::write(path, text.as_bytes(), access),
        false => require_absent_or(path, text),
    }
}
