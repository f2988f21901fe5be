//! An artifact store in a local or mounted folder.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use kesbox_keystore::Stamp;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;

use super::{LISTING_LIMIT, POINTER_LIMIT};
use kesbox_base::files::{self, Access};

/// A mount that hangs keeps each thread that touches it.
const THREADS: usize = 4;

pub struct Folder {
    root: PathBuf,
    threads: Arc<Semaphore>,
}

impl Folder {
    pub fn new(root: &Path) -> Self {
        Self { root: root.to_owned(), threads: Semaphore::new(THREADS).into() }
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

    /// Creates the root, but none of its parents, which may be a mount that is missing.
    pub async fn create(&self) -> Result<()> {
        let root = self.root.clone();
        self.on_a_thread(move || match fs::create_dir(&root) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
            created => Ok(created.and_then(|()| File::open(files::folder_of(&root))?.sync_all())?),
        })
        .await
    }

    /// The root's files.
    pub async fn stamps(&self) -> Result<BTreeMap<String, Stamp>> {
        self.with_path("", |root| {
            let mut stamps = BTreeMap::new();
            for (entry, count) in fs::read_dir(root)?.zip(1..) {
                ensure!(count <= LISTING_LIMIT, "it has over {LISTING_LIMIT} files");
                let entry = entry?;
                let file = match entry.metadata() {
                    Err(error) if error.kind() == ErrorKind::NotFound => continue,
                    file => file?,
                };
                let stamp = Stamp { size: file.len(), modified: file.modified()? };
                stamps.insert(entry.file_name().to_string_lossy().into_owned(), stamp);
            }
            Ok(stamps)
        })
        .await
    }

    pub async fn has(&self, path: &str) -> Result<bool> {
        self.with_path(path, |file| Ok(file.try_exists()?)).await
    }

    /// Writes a new file, for its owner alone.
    pub async fn add(&self, path: &str, content: Vec<u8>) -> Result<()> {
        self.with_path(path, move |file| files::create_whole(file, |it| it.write_all(&content)))
            .await
    }

    pub async fn remove(&self, path: &str) -> Result<()> {
        self.with_path(path, |file| match fs::remove_file(file) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            removed => Ok(removed?),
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
        self.on_a_thread(move || {
            fs::metadata(root).context("its folder must exist; create or mount it")?;
            work(&path)
        })
        .await
    }

    async fn on_a_thread<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let thread = self.threads.clone().acquire_owned().await?;
        spawn_blocking(move || {
            let _thread = thread;
            work()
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
