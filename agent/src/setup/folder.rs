//! Where a node's files are, and whose they are.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::sys::stat::{Mode, umask};
use nix::unistd::{Gid, Uid, User, setgroups, setresgid, setresuid};

pub const PACKAGE_FOLDER: &str = "/etc/kesbox";

/// The package's folder, or one that holds a whole node for the user who runs the command.
pub struct Folder {
    path: PathBuf,
    /// Only under the package, where root owns the settings and another user runs the server.
    pub(super) server_user: Option<User>,
}

impl Folder {
    pub const CONFIG: &str = "config.yaml";
    pub const TRUST: &str = "trust.json";
    pub const SOURCES: &str = "sources";
    pub const CASES: &str = "cases.yaml";
    pub const BUNDLE: &str = "bundle.tar.gz";
    pub const ARTIFACTS: &str = "artifacts";
    pub const SHARES: &str = "shares";
    pub const SERVER_CERT: &str = "server.crt";
    /// Clients' private keys, until their owners have them. The package's server cannot read it.
    pub const HANDOVER: &str = "handover";
    /// The key pair to which custodians release their shares for the rehearsal.
    pub const ONCE_KEY: &str = "handover/.once";
    pub const ONCE_PUBLIC: &str = "once.pub";
    pub(super) const REHEARSED: &str = ".rehearsed";
    pub(super) const PLAN: &str = "setup.json";
    pub(super) const SERVER_KEY: &str = "secrets/server.key";
    pub(super) const CLIENTS: &str = "clients";

    pub fn at(path: &Path) -> Result<Self> {
        let path = std::path::absolute(path)?;
        if path.canonicalize().as_ref().unwrap_or(&path) != Path::new(PACKAGE_FOLDER) {
            return Ok(Self { path, server_user: None });
        }
        let user = User::from_name("kesbox")?.context(
            "the package is not installed; install it, or name a folder of your own with --dir",
        )?;
        ensure!(Uid::current().is_root(), "run this as root, or name a folder with --dir");
        // The server must be able to enter the folders that root makes.
        umask(Mode::S_IWGRP | Mode::S_IWOTH);
        Ok(Self { path, server_user: Some(user) })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn file(&self, name: impl AsRef<Path>) -> PathBuf {
        self.path.join(name)
    }

    pub fn is_packaged(&self) -> bool {
        self.server_user.is_some()
    }

    pub fn is_rehearsed(&self) -> Result<bool> {
        self.has(Self::REHEARSED)
    }

    /// Runs `work` as the server will run, so that it sees the same and leaves no file of root's.
    pub fn as_server<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let Some(User { uid, gid, .. }) = self.server_user else { return work() };
        let (root, own_group) = (Uid::current(), Gid::current());
        setgroups(&[])?;
        setresgid(gid, gid, gid)?;
        setresuid(uid, uid, root)?;
        let outcome = work();
        setresuid(root, root, root)?;
        setresgid(own_group, own_group, own_group)?;
        outcome
    }

    pub(super) fn has(&self, name: &str) -> Result<bool> {
        let path = self.file(name);
        path.try_exists().with_context(|| format!("cannot read {}", path.display()))
    }
}
