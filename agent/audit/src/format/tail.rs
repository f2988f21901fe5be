//! Finding where a chain ends, at a cost that does not grow with the chain.
//!
//! The head file names a batch that has reached the disk, and is updated after every append.
//! Anything wrong up to that batch is damage. A broken batch after it is a write that a crash
//! interrupted and that nobody was told had succeeded.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::batch::{BatchReader, Broken, Header};
use super::folder::Folder;
use super::{Chain, Head, LogId};
use kesbox_base::files::{self, Access};

const FORMAT: u32 = 1;
/// Within one sector and of fixed size: rewriting it is atomic and needs no free space.
const HEAD_FILE_SIZE: usize = 256;

/// The end of a chain.
#[derive(Clone, Copy)]
pub struct Tail {
    pub log: LogId,
    pub head: Head,
    /// The last segment, which does not exist yet if the chain is empty.
    pub segment: u64,
    /// Where the whole batches in that segment end.
    pub end: u64,
    /// How many bytes of an interrupted write follow them.
    pub torn: u64,
}

/// A chain's head file, locked. It orders all writers, in any process, and readers' snapshots.
pub struct HeadFile<'a> {
    pub file: File,
    folder: &'a Folder,
    chain: Chain,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    format: u32,
    log: LogId,
    #[serde(flatten)]
    head: Head,
    segment: u64,
    offset: u64,
}

/// Starts a log unless there is any trace of one. What is missing from a log is damage.
pub fn start_log_if_absent(folder: &Folder) -> Result<()> {
    files::create_private_folder(folder.path())?;
    let lock = File::open(folder.path()).with_context(|| folder.unreadable())?;
    lock.lock().with_context(|| folder.unreadable())?;
    if folder.has_trace_of_a_log()? {
        return Ok(());
    }
    let log = LogId(super::random());
    for chain in Chain::ALL {
        HeadFile::create(folder, chain, log)?;
    }
    Ok(File::open(files::folder_of(folder.path()))?.sync_all()?)
}

impl<'a> HeadFile<'a> {
    pub fn create(folder: &Folder, chain: Chain, log: LogId) -> Result<()> {
        let empty = Stored { format: FORMAT, log, head: Head::default(), segment: 1, offset: 0 };
        files::write(&folder.head_path(chain), empty.encode()?.as_bytes(), Access::Owner)
    }

    pub fn for_reading(folder: &'a Folder, chain: Chain) -> Result<Self> {
        Self::open(folder, chain, false)
    }

    pub fn for_writing(folder: &'a Folder, chain: Chain) -> Result<Self> {
        Self::open(folder, chain, true)
    }

    /// Checks the batch that the head file names, and follows the chain on from it.
    pub fn find_tail(&self) -> Result<Tail> {
        let stored = self.read().with_context(|| {
            format!("{} is damaged", self.folder.head_path(self.chain).display())
        })?;
        let Stored { log, head, segment, offset, .. } = stored;
        let mut tail = Tail { log, head, segment, end: offset, torn: 0 };
        let mut named = (head.batch > 0).then_some(head);
        loop {
            let path = self.folder.segment_path(self.chain, tail.segment);
            match File::open(&path) {
                Err(error) if error.kind() == ErrorKind::NotFound && tail.head.batch == 0 => {}
                file => file
                    .map_err(anyhow::Error::from)
                    .and_then(|file| self.follow(Arc::new(file), named.take(), &mut tail))
                    .with_context(|| format!("{} is damaged", path.display()))?,
            }
            let next = tail.head.batch + 1;
            let exists = || self.folder.segment_path(self.chain, next).try_exists();
            if tail.torn > 0 || tail.segment == next || !exists()? {
                return Ok(tail);
            }
            (tail.segment, tail.end) = (next, 0);
        }
    }

    /// The chain's segments, none of which may lie beyond its tail.
    pub fn segments(&self, tail: &Tail) -> Result<Vec<u64>> {
        let segments = self.folder.segments(self.chain)?;
        if let Some(&stray) = segments.last().filter(|last| **last > tail.segment) {
            let path = self.folder.segment_path(self.chain, stray);
            bail!("the batches between {} and {} are missing", tail.head.batch, path.display());
        }
        Ok(segments)
    }

    /// The segment that the head names, even after a power cut. Earlier ones may be changed.
    pub fn settle(&self) -> Result<u64> {
        self.file.sync_data()?;
        Ok(self.read()?.segment)
    }

    /// Notes that the batch at `offset` in `segment` has reached the disk.
    pub fn advance(&self, header: &Header, segment: u64, offset: u64) -> Result<()> {
        let stored = Stored { format: FORMAT, log: header.log, head: header.head, segment, offset };
        Ok(self.file.write_all_at(stored.encode()?.as_bytes(), 0)?)
    }

    fn open(folder: &'a Folder, chain: Chain, write: bool) -> Result<Self> {
        let path = folder.head_path(chain);
        let file = File::options()
            .read(true)
            .write(write)
            .open(&path)
            .and_then(|file| if write { file.lock() } else { file.lock_shared() }.map(|()| file))
            .with_context(|| format!("cannot open {}", path.display()))?;
        Ok(Self { file, folder, chain })
    }

    fn read(&self) -> Result<Stored> {
        let mut text = Vec::with_capacity(2 * HEAD_FILE_SIZE);
        (&self.file).take(2 * HEAD_FILE_SIZE as u64).read_to_end(&mut text)?;
        let stored: Stored = serde_json::from_slice(&text)?;
        ensure!(stored.format == FORMAT, "its format {} needs a newer kesbox", stored.format);
        Ok(stored)
    }

    /// Moves `tail` over the whole batches of one segment, the first of which must be `named`.
    fn follow(&self, file: Arc<File>, named: Option<Head>, tail: &mut Tail) -> Result<()> {
        let length = file.metadata()?.len();
        let mut batches = BatchReader::new(file.clone(), tail.end, length);
        let mut frames = Vec::new();
        let mut next_whole = || -> Result<Option<(Header, u64)>> {
            let Some(header) = batches.next_header()? else { return Ok(None) };
            batches.read_payload(&header, &mut frames)?;
            Ok(Some((header, batches.next_offset)))
        };
        let is_ours = |header: &Header| header.log == tail.log && header.chain == self.chain;

        if let Some(named) = named {
            let found = next_whole()?.filter(|(header, _)| header.head == named && is_ours(header));
            tail.end = found.with_context(|| format!("batch {} is missing", named.batch))?.1;
        }
        let known_end = tail.end;
        loop {
            match next_whole() {
                Ok(Some((header, end))) => {
                    let follows = header.previous == tail.head && is_ours(&header);
                    ensure!(follows, "the batch at byte {} is not part of the chain", tail.end);
                    (tail.head, tail.end) = (header.head, end);
                }
                Err(error) if !error.is::<Broken>() => return Err(error),
                Ok(None) | Err(_) => break,
            }
        }
        tail.torn = length - tail.end;
        // Their writer may have died before flushing them, and they are about to be relied on.
        if tail.end > known_end {
            file.sync_data()?;
        }
        Ok(())
    }
}

impl Drop for HeadFile<'_> {
    fn drop(&mut self) {
        // Closing is not enough while a child process that is just starting shares the file.
        let _ = self.file.unlock();
    }
}

impl Stored {
    fn encode(&self) -> Result<String> {
        Ok(format!("{:width$}\n", serde_json::to_string(self)?, width = HEAD_FILE_SIZE - 1))
    }
}
