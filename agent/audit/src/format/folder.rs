//! The files in `STATE/audit`: for each chain, one head file and its segments.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::{Chain, LogId};
use kesbox_base::files::Access;

const SEGMENT_SUFFIX: &str = ".jsonl.zst";

#[derive(Clone)]
pub struct Folder(PathBuf);

impl Folder {
    pub fn of_state(state: &Path) -> Self {
        Self(state.join("audit"))
    }

    /// The log in a state folder, or in an audit folder that may have been moved or copied.
    pub fn find(path: &Path) -> Result<Self> {
        for folder in [Self::of_state(path), Self(path.to_owned())] {
            if folder.0.is_dir() && folder.has_trace_of_a_log()? {
                return Ok(folder);
            }
        }
        bail!("there is no audit log in {}", path.display())
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn head_path(&self, chain: Chain) -> PathBuf {
        self.0.join(format!("{chain}.head"))
    }

    /// An empty file that is there once the log may use format 2.
    pub fn upgraded_path(&self) -> PathBuf {
        self.0.join("upgraded")
    }

    /// A segment is named after its first batch.
    pub fn segment_path(&self, chain: Chain, first_batch: u64) -> PathBuf {
        self.0.join(format!("{chain}-{first_batch:016}{SEGMENT_SUFFIX}"))
    }

    /// The first batch of each of a chain's segments, in order.
    pub fn segments(&self, chain: Chain) -> Result<Vec<u64>> {
        let prefix = format!("{chain}-");
        let number_in = |name: &str| -> Option<u64> {
            name.strip_prefix(&prefix)?.strip_suffix(SEGMENT_SUFFIX)?.parse().ok()
        };
        let mut segments = Vec::new();
        for entry in self.0.read_dir().with_context(|| self.unreadable())? {
            let name = entry.with_context(|| self.unreadable())?.file_name();
            segments.extend(name.to_str().and_then(number_in));
        }
        segments.sort_unstable();
        Ok(segments)
    }

    /// A chain's bytes on disk, or as many of them as can be found.
    pub fn size(&self, chain: Chain) -> u64 {
        let segments = self.segments(chain).unwrap_or_default().into_iter();
        let files = segments.flat_map(|first| self.segment_path(chain, first).metadata());
        files.map(|file| file.len()).sum()
    }

    /// Writes a whole segment in one step. Only one process at a time may do that for a chain.
    pub fn replace_segment(
        &self,
        chain: Chain,
        first_batch: u64,
        fill: impl FnOnce(&mut BufWriter<&File>) -> Result<()>,
    ) -> Result<()> {
        // With a fixed name, what a crash leaves of one draft is gone with the next.
        let draft = self.0.join(format!("{chain}.draft"));
        let path = self.segment_path(chain, first_batch);
        let write = || -> Result<()> {
            let mut options = File::options();
            options.write(true).create(true).truncate(true).mode(Access::Owner as u32);
            let file = options.open(&draft)?;
            // A command run by root must not leave a segment that the server cannot read.
            fchown(&file, Some(self.head_path(chain).metadata()?.uid()), None)?;
            let mut out = BufWriter::new(&file);
            fill(&mut out)?;
            out.flush()?;
            file.sync_all()?;
            fs::rename(&draft, &path)?;
            Ok(File::open(&self.0)?.sync_all()?)
        };
        let written = write().inspect_err(|_| drop(fs::remove_file(&draft)));
        written.with_context(|| format!("cannot write {}", path.display()))
    }

    /// The log that all the chains' head files name.
    pub fn one_log(&self, mut logs: Vec<LogId>) -> Result<LogId> {
        logs.dedup();
        ensure!(logs.len() == 1, "{} mixes the files of different logs", self.0.display());
        Ok(logs[0])
    }

    /// The checkpoints' head is written last: without it or a segment, creation was interrupted.
    pub(super) fn has_trace_of_a_log(&self) -> Result<bool> {
        let last_head = self.head_path(Chain::Checkpoints);
        let mut found = last_head.try_exists().with_context(|| self.unreadable())?;
        for chain in Chain::ALL {
            found = found || !self.segments(chain)?.is_empty();
        }
        Ok(found)
    }

    pub(super) fn unreadable(&self) -> String {
        format!("cannot read the audit log in {}", self.0.display())
    }
}
