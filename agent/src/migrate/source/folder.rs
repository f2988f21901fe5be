//! KES's `fs` store: one file a key.

use std::path::{Path, PathBuf};
use std::{fmt, fs, io};

use anyhow::{Context, Result, ensure};
use kesbox_keystore::kes_file;

use super::{Entry, Source};
use crate::files;

pub struct Folder(PathBuf);

impl Folder {
    pub fn new(path: &Path) -> Result<Self> {
        Ok(Self(std::path::absolute(path)?))
    }

    fn entry(&self, name: &str) -> Entry {
        let path = self.0.join(name);
        // Checked first, because opening a pipe would wait for ever.
        ensure!(fs::metadata(&path).context("cannot read it")?.is_file(), "it is not a file");
        Ok(files::read(&path, kes_file::MAX_SIZE as u64)?.into())
    }
}

impl Source for Folder {
    fn names(&self) -> Result<Vec<String>> {
        let name =
            |entry: io::Result<fs::DirEntry>| Ok(entry?.file_name().to_string_lossy().into());
        let names: io::Result<_> = fs::read_dir(&self.0).and_then(|all| all.map(name).collect());
        names.with_context(|| {
            format!(
                "cannot list {self}; a relative path starts from the working directory, as in KES"
            )
        })
    }

    fn read(&mut self, names: &[String]) -> Result<Vec<Entry>> {
        Ok(names.iter().map(|name| self.entry(name)).collect())
    }
}

impl fmt::Display for Folder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the folder {}", self.0.display())
    }
}
