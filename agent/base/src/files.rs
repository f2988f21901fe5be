//! Reading files that people supply, and writing files that must survive a power cut.

use std::fmt::Display;
use std::fs::{DirBuilder, File, Permissions};
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, AtFlags, OFlag};
use nix::sys::stat::Mode;

use crate::inert::Inert;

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

/// What editors, merge tools and file managers leave behind, and notes for people.
pub fn is_leftover(name: &str) -> bool {
    const ENDINGS: [&str; 9] =
        ["~", ".swp", ".swo", ".bak", ".old", ".orig", ".rej", ".tmp", ".md"];
    let name = name.to_ascii_lowercase();
    name.starts_with(['.', '#', '~'])
        || ENDINGS.iter().any(|ending| name.ends_with(ending))
        || matches!(&*name, "thumbs.db" | "desktop.ini" | "readme" | "readme.txt" | "__macosx")
}

/// Puts the file before a message, and the first line on which `text` stands as a whole value.
pub fn place(path: &Path, text: Option<&str>, message: impl Display) -> String {
    let is_edge = |c: char| c.is_whitespace() || "\"'[]{},:".contains(c);
    let line = text.map(str::to_lowercase).and_then(|text| {
        let content = read_text(path, 32 * MIB).ok()?.to_lowercase();
        content.lines().position(|line| {
            !line.trim_start().starts_with('#')
                && line.match_indices(&text).any(|(start, _)| {
                    line[..start].chars().next_back().is_none_or(is_edge)
                        && line[start + text.len()..].chars().next().is_none_or(is_edge)
                })
        })
    });
    let line = line.map(|index| format!(", line {}", index + 1)).unwrap_or_default();
    format!("{}{line}: {message}", Inert(path.display()))
}

/// Replaces a file in one step: after a crash it holds either the old or the new content.
///
/// A symbolic link stays, and its target is replaced, since that is the file which others read.
pub fn write(path: &Path, content: &[u8], access: Access) -> Result<()> {
    if !path.exists() && !path.is_symlink() {
        return replace(path, content, access);
    }
    // The kernel follows the link first, so that its rules for shared folders such as /tmp hold.
    let (kind, target) = (path.metadata())
        .and_then(|kind| Ok((kind, path.canonicalize()?)))
        .with_context(|| format!("cannot follow the link {}", path.display()))?;
    ensure!(kind.is_file(), "cannot write {}: it is not a regular file", path.display());
    replace(&target, content, access)
}

/// [`write`] for a folder that is not trusted: a link there is replaced, and never followed.
pub fn replace(path: &Path, content: &[u8], access: Access) -> Result<()> {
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

/// Creates a file for its owner alone. It gets its name once it is whole and durable, so a process
/// that is killed leaves nothing. It never replaces a file.
pub fn create_whole(
    path: &Path,
    fill: impl FnOnce(&mut File) -> std::io::Result<()>,
) -> Result<()> {
    let (folder, flags) = (folder_of(path), OFlag::O_TMPFILE | OFlag::O_WRONLY | OFlag::O_CLOEXEC);
    let create = || -> std::io::Result<()> {
        let fill = |file: &mut File| fill(file).and_then(|()| file.sync_all());
        match nix::fcntl::open(folder, flags, Mode::S_IRUSR | Mode::S_IWUSR) {
            // NFS and FAT have no nameless files.
            Err(Errno::EOPNOTSUPP) => {
                let mut file = tempfile::NamedTempFile::new_in(folder)?;
                fill(file.as_file_mut())?;
                file.persist_noclobber(path)?;
            }
            nameless => {
                let mut file = File::from(nameless?);
                fill(&mut file)?;
                let own = format!("/proc/self/fd/{}", file.as_raw_fd());
                nix::unistd::linkat(AT_FDCWD, &*own, AT_FDCWD, path, AtFlags::AT_SYMLINK_FOLLOW)?;
            }
        }
        File::open(folder)?.sync_all()
    };
    create().with_context(|| format!("cannot write {}", path.display()))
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

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_write_goes_through_a_link_and_a_replacement_does_not() {
        let folder = tempfile::tempdir().unwrap();
        let [link, target] = ["link", "target"].map(|name| folder.path().join(name));
        symlink("target", &link).unwrap();
        assert!(write(&link, b"nowhere", Access::Owner).is_err());
        assert!(write(folder.path(), b"no file", Access::Owner).is_err());

        write(&target, b"first", Access::Owner).unwrap();
        write(&link, b"second", Access::Owner).unwrap();
        assert!(link.is_symlink());
        replace(&link, b"third", Access::Owner).unwrap();
        assert!(!link.is_symlink());
        assert_eq!(fs::read(target).unwrap(), b"second");
    }
}
