//! Keeping a chain within its share of the disk budget.

use std::fs::{self, File};
use std::sync::Arc;

use anyhow::{Context, Result};
use jiff::Timestamp;
use nix::sys::statvfs::statvfs;
use parking_lot::Mutex;

use super::appender::Appender;
use crate::format::Chain;
use crate::format::batch::{BatchReader, HEADER_SIZE, Kind, Payload};
use crate::format::event::{self, Pruned};
use crate::format::folder::Folder;
use crate::format::tail::HeadFile;
use kesbox_base::files::MIB;

pub const SMALLEST_BUDGET: u64 = MIB;
/// Pruning removes whole segments, so about this fraction of a chain at a time.
const SEGMENTS: u64 = 32;
/// Room for the batch that records a pruning.
const NOTICE_SIZE: u64 = 512;

/// A chain that is pruned. Only the server writes it.
pub struct BoundedChain {
    pub appender: Appender,
    percent: u64,
    budget: u64,
    usage: Mutex<Usage>,
}

#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub bytes: u64,
    pub limit: u64,
    pub oldest: Option<Timestamp>,
    pub pruned_bytes: u64,
}

impl BoundedChain {
    /// Opens a chain that may use `percent` of `budget`.
    pub fn open(folder: &Folder, chain: Chain, budget: u64, percent: u64) -> Result<Self> {
        let appender = Appender::open(folder, chain)?;
        let chain = Self { appender, percent, budget, usage: Mutex::default() };
        chain.measure()?;
        Ok(chain)
    }

    pub fn usage(&self) -> Usage {
        *self.usage.lock()
    }

    pub fn append(&self, payload: &Payload) -> Result<()> {
        self.appender.append(Kind::Records, payload, self.segment_size())?;
        let mut usage = self.usage.lock();
        usage.bytes += (HEADER_SIZE + payload.frames.len()) as u64;
        usage.oldest = usage.oldest.or(payload.span.times().map(|(earliest, _)| earliest));
        Ok(())
    }

    /// Removes the oldest segments if the chain is over its limit, after saying so in the chain.
    pub fn prune(&self) -> Result<()> {
        let Usage { bytes, limit, .. } = self.usage();
        if bytes <= limit {
            return Ok(());
        }
        let segments = self.measure()?;
        let Usage { bytes, limit, .. } = self.usage();
        let (mut doomed, mut removed_bytes) = (0, 0);
        while doomed + 1 < segments.len() && bytes - removed_bytes + NOTICE_SIZE > limit {
            removed_bytes += segments[doomed].1;
            doomed += 1;
        }
        if doomed == 0 {
            return Ok(());
        }

        let Appender { folder, chain, .. } = &self.appender;
        let first_kept = segments[doomed].0;
        let pruned = Pruned { chain: *chain, first_kept, removed_bytes, budget_bytes: limit };
        let notice = event::pack(Timestamp::now(), "pruned", &pruned)?;
        self.appender.append(Kind::Pruned, &notice, self.segment_size())?;
        // Readers open their segments under this lock.
        let head_file = HeadFile::for_writing(folder, *chain)?;
        // The head must not name a removed segment after a power cut.
        head_file.file.sync_data()?;
        for (first_batch, _) in &segments[..doomed] {
            let path = folder.segment_path(*chain, *first_batch);
            fs::remove_file(&path).with_context(|| format!("cannot prune {}", path.display()))?;
        }
        {
            // Together, so that no status counts these bytes as both used and pruned.
            let mut usage = self.usage.lock();
            usage.bytes -= removed_bytes;
            usage.pruned_bytes += removed_bytes;
        }
        self.measure().map(drop)
    }

    fn segment_size(&self) -> u64 {
        self.usage().limit / SEGMENTS
    }

    /// Brings the usage up to date, and returns each segment's first batch and size.
    fn measure(&self) -> Result<Vec<(u64, u64)>> {
        let Appender { folder, chain, .. } = &self.appender;
        let mut segments = Vec::new();
        let mut oldest = None;
        for first_batch in folder.segments(*chain)? {
            let path = folder.segment_path(*chain, first_batch);
            let file =
                File::open(&path).with_context(|| format!("cannot open {}", path.display()))?;
            let size = file.metadata()?.len();
            segments.push((first_batch, size));
            // Only a figure for the status: finding damage in old segments is `verify`'s job.
            oldest = oldest.or_else(|| {
                let header = BatchReader::new(Arc::new(file), 0, size).next_header().ok()??;
                Some(header.span.times()?.0)
            });
        }
        let disk = statvfs(folder.path())?;
        let free = disk.blocks_available().saturating_mul(disk.fragment_size());
        let bytes = segments.iter().map(|(_, size)| size).sum();

        let mut usage = self.usage.lock();
        let limit = self.limit(usage.limit, bytes, free);
        *usage = Usage { bytes, limit, oldest, ..*usage };
        Ok(segments)
    }

    /// The chain's share of the budget, or of half the room on the disk if that is less, which
    /// leaves the other half to the key store. The limit never falls while the server runs, nor
    /// starts below what is in use: filling the disk must not be a way to erase the log.
    fn limit(&self, previous: u64, used: u64, free: u64) -> u64 {
        let share = |bytes: u64| bytes / 100 * self.percent;
        let floor = if previous == 0 { used } else { previous };
        let room = (free.saturating_add(used) / 2).max(SMALLEST_BUDGET);
        share(room).max(floor).min(share(self.budget))
    }
}
