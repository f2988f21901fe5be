//! The files of one log: exports in the order they were made, and then a snapshot of the node's.

use std::fs::File;
use std::ops::RangeBounds;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use crate::format::batch::BatchReader;
use crate::format::folder::Folder;
use crate::format::tail::HeadFile;
use crate::format::{Chain, LogId, PerChain, Position};

pub struct Source {
    pub log: LogId,
    pub parts: PerChain<Vec<Part>>,
    /// The size of interrupted writes at the ends of the chains.
    pub torn_bytes: u64,
}

/// A file of batches: a segment, or an export, which holds all chains and may overlap others.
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
    /// Opens exports and at most one folder, all of the same log.
    pub fn open(paths: &[PathBuf]) -> Result<Self> {
        let mut logs = Self::of_each_log(paths)?.into_iter();
        let first = logs.next().context("no audit log was named")?;
        let Some(other) = logs.next() else { return Ok(first) };
        bail!("these are of logs {} and {}; give one log at a time", first.log, other.log)
    }

    /// Sorts folders and exports by the log that they are of.
    pub fn of_each_log(paths: &[PathBuf]) -> Result<Vec<Self>> {
        let (folders, exports): (Vec<_>, Vec<_>) = paths.iter().partition(|path| path.is_dir());
        let mut logs = Vec::<Self>::new();
        for path in exports.into_iter().chain(folders) {
            let new = if path.is_dir() { Self::snapshot(path)?.0 } else { Self::export(path)? };
            let Some(known) = logs.iter_mut().find(|known| known.log == new.log) else {
                logs.push(new);
                continue;
            };
            for chain in Chain::ALL {
                ensure!(
                    known.parts[chain].last().is_none_or(Part::is_export),
                    "{} is a second folder of log {}; give only the later one",
                    path.display(),
                    new.log
                );
                known.parts[chain].extend_from_slice(&new.parts[chain]);
            }
            known.torn_bytes += new.torn_bytes;
        }
        Ok(logs)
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
                ensure!(first_batch > 0, "{} is no segment: they begin at 1", path.display());
                let file = (chain != Chain::Changes).then(|| open(&path)).transpose()?;
                let end = (first_batch == tail.segment).then_some(tail.end);
                parts[chain].push(Part { path, first_batch, file, end });
            }
            torn_bytes += tail.torn;
            logs.push(tail.log);
            Ok(tail.head)
        })?;
        let log = folder.one_log(logs)?;
        Ok((Self { log, parts, torn_bytes }, Position { log, heads }))
    }

    /// Some of a chain's segments, and nothing else.
    pub fn only(&self, chain: Chain, segments: impl RangeBounds<u64>) -> Self {
        let mut parts = PerChain::<Vec<Part>>::default();
        let is_wanted = |part: &&Part| segments.contains(&part.first_batch);
        parts[chain].extend(self.parts[chain].iter().filter(is_wanted).cloned());
        Self { parts, ..*self }
    }

    fn export(path: &Path) -> Result<Self> {
        let part = Part { path: path.to_owned(), first_batch: 0, file: None, end: None };
        let header = part.batches(0)?.next_header().and_then(|first| first.context("it is empty"));
        let log = header.with_context(|| format!("{} is no export", path.display()))?.log;
        let parts = PerChain::try_from_fn(|_| anyhow::Ok(vec![part.clone()]))?;
        Ok(Self { log, parts, torn_bytes: 0 })
    }
}

impl Part {
    pub fn is_export(&self) -> bool {
        self.first_batch == 0
    }

    pub fn batches(&self, offset: u64) -> Result<BatchReader> {
        let file = self.file.clone().map_or_else(|| open(&self.path), Ok)?;
        let metadata = file.metadata()?;
        ensure!(metadata.is_file(), "{} is not a regular file", self.path.display());
        Ok(BatchReader::new(file, offset, self.end.unwrap_or(metadata.len())))
    }
}

fn open(path: &Path) -> Result<Arc<File>> {
    Ok(Arc::new(File::open(path).with_context(|| format!("cannot read {}", path.display()))?))
}
