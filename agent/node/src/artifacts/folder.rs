//! An artifact store in a local or mounted folder.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tokio::task::spawn_blocking;

use super::{LISTING_LIMIT, POINTER_LIMIT};
use kesbox_base::files::{self, Access};

pub struct Folder {
    root: PathBuf,
}

impl Folder {
    pub fn new(root: &Path) -> Self {
        Self { root: root.to_owned() }
    }

    pub async fn read(&self, path: &str, limit: u64) -> Result<Option<Vec<u8>>> {
        self.with_path(path, move |file| read_if_present(file, limit)).await
    }

    /// The names in a subfolder, up to one more than the limit.
    pub async fn list(&self, path: &str) -> Result<Vec<String>> {
        self.with_path(path, |folder| {
            let entries = match fs::read_dir(folder) {
                Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
                entries => entries?.take(LISTING_LIMIT + 1),
            };
            entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
        })
        .await
    }

    pub async fn write(&self, path: &str, content: Vec<u8>) -> Result<()> {
        self.with_path(path, move |file| {
            fs::create_dir_all(files::folder_of(file))?;
            files::replace(file, &content, Access::Everyone)
        })
        .await
    }

    /// Writes a pointer if `check` accepts its present content, one publisher at a time.
    pub async fn replace(
        &self,
        path: &str,
        content: Vec<u8>,
        check: impl FnOnce(Option<Vec<u8>>) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        self.with_path(path, move |file| {
            let folder = files::folder_of(file);
            fs::create_dir_all(folder)?;
            let lock = File::open(folder)?;
            lock.lock()?;
            check(read_if_present(file, POINTER_LIMIT)?)?;
            files::replace(file, &content, Access::Everyone)
        })
        .await
    }

    /// Runs blocking work on a path in the store. A missing root is a mistyped name or a lost
    /// mount, never an empty store.
    async fn with_path<T: Send + 'static>(
        &self,
        path: &str,
        work: impl FnOnce(&Path) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (root, path) = (self.root.clone(), self.root.join(path));
        spawn_blocking(move || {
            fs::metadata(root).context("its folder must exist; create or mount it")?;
            work(&path)
        })
        .await?
    }
}

fn read_if_present(file: &Path, limit: u64) -> Result<Option<Vec<u8>>> {
    match fs::metadata(file) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        // Opening a named pipe would hold a thread for ever.
        metadata => ensure!(metadata?.is_file(), "it is not a regular file"),
    }
    files::read(file, limit).map(Some)
}
