//! The files to read: a snapshot of a node's log, or exports in the order they were made.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use crate::format::batch::BatchReader;
use crate::format::folder::Folder;
use crate::format::tail::HeadFile;
use crate::format::{Chain, LogId, PerChain, Position};

pub struct Source {
    pub log: LogId,
    pub parts: PerChain<Vec<Part>>,
    /// Whether the parts are exports, which hold all chains and may overlap.
    pub is_export: bool,
    /// The size of interrupted writes at the ends of the chains.
    pub torn_bytes: u64,
}

/// A file of batches.
#[derive(Clone)]
pub struct Part {
    pub path: PathBuf,
    /// A segment's first batch. Zero for an export.
    pub first_batch: u64,
    /// Segments that may be pruned are held open, so that they can be read to their end.
    file: Option<Arc<File>>,
    /// Where to stop in a segment that may be growing.
    end: Option<u64>,
}

impl Source {
    /// Opens one state folder or audit folder, or any number of exports.
    pub fn open(paths: &[PathBuf]) -> Result<Self> {
        match paths {
            [folder] if folder.is_dir() => Ok(Self::snapshot(folder)?.0),
            exports => Self::exports(exports),
        }
    }

    /// The log in a state folder or audit folder as it is now, and how far that is.
    pub fn snapshot(path: &Path) -> Result<(Self, Position)> {
        let folder = Folder::find(path)?;
        let (mut parts, mut torn_bytes) = (PerChain::<Vec<Part>>::default(), 0);
        let mut logs = Vec::new();
        let heads = PerChain::try_from_fn(|chain| -> Result<_> {
            let head_file = HeadFile::for_reading(&folder, chain)?;
            let tail = head_file.find_tail()?;
            for first_batch in head_file.segments(&tail)? {
                let path = folder.segment_path(chain, first_batch);
                let file = (chain != Chain::Changes).then(|| open(&path)).transpose()?;
                let end = (first_batch == tail.segment).then_some(tail.end);
                parts[chain].push(Part { path, first_batch, file, end });
            }
            torn_bytes += tail.torn;
            logs.push(tail.log);
            Ok(tail.head)
        })?;
        let log = folder.one_log(logs)?;
        Ok((Self { log, parts, is_export: false, torn_bytes }, Position { log, heads }))
    }

    fn exports(paths: &[PathBuf]) -> Result<Self> {
        let part = |path: &PathBuf| -> Result<Part> {
            ensure!(!path.is_dir(), "{} is a folder; give one folder or files", path.display());
            Ok(Part { path: path.clone(), first_batch: 0, file: None, end: None })
        };
        let parts = PerChain::try_from_fn(|_| paths.iter().map(part).collect::<Result<Vec<_>>>())?;
        let first = parts[Chain::Changes].first().context("no audit log was named")?;
        let header = first.batches()?.next_header().and_then(|first| first.context("it is empty"));
        let log = header.with_context(|| format!("{} is no export", first.path.display()))?.log;
        Ok(Self { log, parts, is_export: true, torn_bytes: 0 })
    }
}

impl Part {
    pub fn batches(&self) -> Result<BatchReader> {
        let file = self.file.clone().map_or_else(|| open(&self.path), Ok)?;
        let metadata = file.metadata()?;
        ensure!(metadata.is_file(), "{} is not a regular file", self.path.display());
        Ok(BatchReader::new(file, 0, self.end.unwrap_or(metadata.len())))
    }
}

fn open(path: &Path) -> Result<Arc<File>> {
    Ok(Arc::new(File::open(path).with_context(|| format!("cannot read {}", path.display()))?))
}
