//! Keeping a chain within its share of the disk budget.

use std::fs::{self, File};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result};
use jiff::Timestamp;
use nix::sys::statvfs::statvfs;
use parking_lot::Mutex;

use super::appender::{Appender, Segment};
use crate::format::Chain;
use crate::format::batch::{BatchReader, HEADER_SIZE, Kind, Payload};
use crate::format::event::{self, Pruned};
use crate::format::folder::Folder;
use crate::format::pack;
use crate::format::tail::HeadFile;
use kesbox_base::files::MIB;

pub const SMALLEST_BUDGET: u64 = MIB;
/// Pruning removes whole segments, so about this fraction of a chain at a time.
const SEGMENTS: u64 = 32;
/// Room for the batch that records a pruning.
const NOTICE_SIZE: u64 = 512;
/// A segment is closed, and so can be packed, once it has this many bytes of loose batches.
const LOOSE_BYTES: u64 = 64 << 10;
/// The same when the server stops.
const LAST_LOOSE_BYTES: u64 = 4 << 10;

/// A chain that is pruned. Only the server writes it.
pub struct BoundedChain {
    pub appender: Appender,
    percent: u64,
    budget: u64,
    usage: Mutex<Usage>,
    /// The loose bytes in the open segment. Held while the chain is appended to or measured.
    loose: Mutex<u64>,
    has_rolled: AtomicBool,
    is_upgraded: AtomicBool,
}

/// The oldest segments, which must go for a chain to be within its limit.
pub struct Excess {
    /// The first batch and the size of every segment.
    pub segments: Vec<(u64, u64)>,
    doomed: usize,
}

impl Excess {
    pub fn first_kept(&self) -> u64 {
        self.segments[self.doomed].0
    }
}

#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub bytes: u64,
    pub limit: u64,
    /// From when on the chain has every record.
    pub oldest: Option<Timestamp>,
    pub pruned_bytes: u64,
}

impl BoundedChain {
    /// Opens a chain that may use `percent` of `budget`.
    pub fn open(folder: &Folder, chain: Chain, budget: u64, percent: u64) -> Result<Self> {
        let appender = Appender::open(folder, chain)?;
        let chain = Self {
            appender,
            percent,
            budget,
            usage: Mutex::default(),
            loose: Mutex::default(),
            has_rolled: true.into(),
            is_upgraded: folder.upgraded_path().try_exists()?.into(),
        };
        chain.measure()?;
        Ok(chain)
    }

    pub fn usage(&self) -> Usage {
        *self.usage.lock()
    }

    /// Lets the chain hold what only format 2 has, which the first release cannot read.
    pub fn upgrade(&self) {
        self.is_upgraded.store(true, Relaxed);
    }

    pub fn is_upgraded(&self) -> bool {
        self.is_upgraded.load(Relaxed)
    }

    /// Whether a segment may have been closed since the last call.
    pub fn take_has_rolled(&self) -> bool {
        self.has_rolled.swap(false, Relaxed)
    }

    /// Has the next batch begin a segment, if that leaves enough to pack.
    pub fn close_segment(&self) {
        let mut loose = self.loose.lock();
        *loose = if *loose >= LAST_LOOSE_BYTES { LOOSE_BYTES } else { *loose };
    }

    pub fn append(&self, payload: &Payload) -> Result<()> {
        match self.is_upgraded().then(|| pack::loosen(payload)).flatten() {
            Some(loose) => self.write(Kind::Records, &loose, true),
            None => self.append_as(Kind::Records, payload),
        }
    }

    pub fn append_as(&self, kind: Kind, payload: &Payload) -> Result<()> {
        self.write(kind, payload, false)
    }

    /// Removes the oldest segments if the chain is over its limit.
    pub fn prune(&self) -> Result<()> {
        while let Some(excess) = self.excess()? {
            self.remove(&excess)?;
        }
        Ok(())
    }

    pub fn excess(&self) -> Result<Option<Excess>> {
        let Usage { bytes, limit, .. } = self.usage();
        if bytes <= limit {
            return Ok(None);
        }
        let segments = self.measure()?;
        let Usage { bytes, limit, .. } = self.usage();
        // A turn is kept short, since lines that are carried take their room twice until it ends.
        let wanted = (bytes + NOTICE_SIZE).saturating_sub(limit).min(limit / 16);
        let (mut doomed, mut removed_bytes) = (0, 0);
        while doomed + 1 < segments.len() && removed_bytes < wanted {
            removed_bytes += segments[doomed].1;
            doomed += 1;
        }
        Ok((doomed > 0).then_some(Excess { segments, doomed }))
    }

    /// Removes segments, after saying so in the chain.
    pub fn remove(&self, excess: &Excess) -> Result<()> {
        let Appender { folder, chain, .. } = &self.appender;
        let doomed = &excess.segments[..excess.doomed];
        let removed_bytes = doomed.iter().map(|(_, size)| size).sum();
        let (first_kept, budget_bytes) = (excess.first_kept(), self.usage().limit);
        let pruned = Pruned { chain: *chain, first_kept, removed_bytes, budget_bytes };
        self.append_as(Kind::Pruned, &event::pack(Timestamp::now(), "pruned", &pruned)?)?;
        {
            // Readers open their segments under this lock.
            let head_file = HeadFile::for_writing(folder, *chain)?;
            head_file.settle()?;
            for (first_batch, _) in doomed {
                let path = folder.segment_path(*chain, *first_batch);
                fs::remove_file(&path)
                    .with_context(|| format!("cannot prune {}", path.display()))?;
            }
            // Together, so that no status counts these bytes as both used and pruned.
            let mut usage = self.usage.lock();
            usage.bytes = usage.bytes.saturating_sub(removed_bytes);
            usage.pruned_bytes += removed_bytes;
        }
        self.measure().map(drop)
    }

    pub fn segment_size(&self) -> u64 {
        self.usage().limit / SEGMENTS
    }

    fn write(&self, kind: Kind, payload: &Payload, is_loose: bool) -> Result<()> {
        let mut loose = self.loose.lock();
        let segment_size = if *loose >= LOOSE_BYTES { 1 } else { self.segment_size() };
        if self.appender.append(kind, payload, segment_size)? == Segment::New {
            *loose = 0;
            self.has_rolled.store(true, Relaxed);
        }
        let size = (HEADER_SIZE + payload.frames.len()) as u64;
        *loose += if is_loose { size } else { 0 };
        let mut usage = self.usage.lock();
        usage.bytes += size;
        usage.oldest = usage.oldest.or(payload.span.times().map(|(earliest, _)| earliest));
        Ok(())
    }

    /// Brings the usage up to date, and returns each segment's first batch and size.
    pub fn measure(&self) -> Result<Vec<(u64, u64)>> {
        let _no_append = self.loose.lock();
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
                let mut batches = BatchReader::new(Arc::new(file), 0, size);
                let mut headers = std::iter::from_fn(|| batches.next_header().ok()?);
                Some(headers.find(|header| !header.is_remnant())?.span.times()?.0)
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
