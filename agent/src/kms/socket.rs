//! The socket. KMS v2 has no credentials, so who may open it is all that guards the key.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::stat::{Mode, umask};
use nix::unistd::geteuid;
use tokio::net::{UnixListener, UnixStream};

use crate::files;

/// Its file goes when it is dropped.
pub struct Socket {
    listener: UnixListener,
    path: PathBuf,
}

impl Socket {
    pub fn bind(path: &Path) -> Result<Self> {
        let bind = || {
            // Another user's socket in its place would be handed the API server's keys.
            let mode = files::folder_of(path).metadata()?.permissions().mode();
            ensure!(mode & 0o002 == 0, "every user can write to its folder; use a private one");
            clear_leftover(path)?;
            // A mode that was set afterwards would leave a moment in which others could connect.
            umask(Mode::from_bits_truncate(0o177));
            Ok(Self { listener: UnixListener::bind(path)?, path: path.into() })
        };
        bind().with_context(|| format!("cannot listen on {}", path.display()))
    }

    /// Turns other users away even if the file's mode has been widened. Nothing keeps root out.
    pub async fn accept(&self) -> Result<UnixStream> {
        loop {
            let (stream, _) = self.listener.accept().await.context("cannot take a connection")?;
            match stream.peer_cred()?.uid() {
                user if user == 0 || user == geteuid().as_raw() => return Ok(stream),
                user => tracing::warn!("turned away user {user}, who does not own the socket"),
            }
        }
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// Removes the socket of a plugin that was killed, and nothing else.
fn clear_leftover(path: &Path) -> Result<()> {
    match path.symlink_metadata() {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        found => ensure!(found?.file_type().is_socket(), "it exists, and is not a socket"),
    }
    match std::os::unix::net::UnixStream::connect(path) {
        Ok(_) => bail!("another program is listening there"),
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => Ok(fs::remove_file(path)?),
        Err(error) => Err(error.into()),
    }
}
