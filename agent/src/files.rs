//! Reading files that people supply, and writing files that must survive a power cut.

use std::fs::{DirBuilder, File, Permissions};
use std::io::{Read, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};

pub const MIB: u64 = 1 << 20;

/// Who may read a file that we write.
#[derive(Clone, Copy)]
pub enum Access {
    Owner = 0o600,
    Everyone = 0o644,
}

/// Reads a whole file, refusing one of more than `limit` bytes.
pub fn read(path: &Path, limit: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| {
            // Sized up front, so that growing leaves no copy of a secret behind.
            bytes.reserve_exact(file.metadata()?.len().min(limit) as usize + 1);
            file.take(limit + 1).read_to_end(&mut bytes)
        })
        .with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(bytes.len() as u64 <= limit, "{} is over the limit of {limit} bytes", path.display());
    Ok(bytes)
}

/// Reads a UTF-8 file without the byte-order mark that some editors put first.
pub fn read_text(path: &Path, limit: u64) -> Result<String> {
    let mut text = String::from_utf8(read(path, limit)?)
        .map_err(|_| anyhow!("{} is not UTF-8 text; save it again as UTF-8", path.display()))?;
    if text.starts_with('\u{feff}') {
        text.remove(0);
    }
    Ok(text)
}

/// Replaces a file in one step: after a crash it holds either the old or the new content.
pub fn write(path: &Path, content: &[u8], access: Access) -> Result<()> {
    let folder = folder_of(path);
    let replace = || -> std::io::Result<()> {
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(content)?;
        file.as_file().set_permissions(Permissions::from_mode(access as u32))?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        File::open(folder)?.sync_all()
    };
    replace().with_context(|| format!("cannot write {}", path.display()))
}

/// Creates a folder, and any missing parents, that only its owner can enter.
pub fn create_private_folder(path: &Path) -> Result<()> {
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(path)
        .with_context(|| format!("cannot create {}", path.display()))
}

/// The folder that holds `path`, which is `.` for a bare file name.
pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}
