//! A source folder to edit and build.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use kesbox_harness::{Run, kesbox};
use tempfile::TempDir;

pub const MINIO: &str = "aaaa1111aaaa1111aaaa1111aaaa1111aaaa1111aaaa1111aaaa1111aaaa1111";
pub const BACKUP: &str = "bbbb2222bbbb2222bbbb2222bbbb2222bbbb2222bbbb2222bbbb2222bbbb2222";
pub const ROOT: &str = "cccc3333cccc3333cccc3333cccc3333cccc3333cccc3333cccc3333cccc3333";

pub const MANIFEST: &str = "manifest.yaml";
pub const POLICY: &str = "policies/minio.yaml";

pub struct Sources(TempDir);

impl Sources {
    pub fn create() -> Self {
        let sources = Self(TempDir::new().unwrap());
        fs::create_dir(sources.path("policies")).unwrap();
        let manifest =
            "fleet: prod\nversion: 1\ncreated_at: 2027-01-02\nauthor: Ann\nticket: SEC-1";
        sources.write(MANIFEST, format!("{manifest}\nroot: {ROOT}\n"));
        let rules = "allow:\n- /v1/key/generate/minio-*\n- /v1/key/decrypt/minio-*\n\
                     deny:\n- /v1/key/*/minio-secret*";
        sources
            .write(POLICY, format!("{rules}\nidentities:\n- {MINIO}\nlabels:\n  {MINIO}: MinIO\n"));
        let backup =
            format!("allow: [/v1/status]\nidentities: [{BACKUP}]\nlabels: {{{BACKUP}: Backup}}");
        sources.write("policies/backup.yaml", backup);
        sources
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> &Self {
        fs::write(self.path(name), content).unwrap();
        self
    }

    pub fn replace(&self, name: &str, from: &str, to: &str) -> &Self {
        assert!(self.read(name).contains(from), "{name} has no {from:?}");
        self.write(name, self.read(name).replace(from, to))
    }

    /// `kesbox ARGS`, run in the folder.
    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = kesbox();
        command.args(args).current_dir(&self.0);
        command
    }

    /// Builds into a file of the folder, and returns its bytes.
    pub fn build(&self, out: &str) -> Vec<u8> {
        self.command(&["bundle", "build", ".", "--out", out]).succeeds();
        fs::read(self.path(out)).unwrap()
    }
}
