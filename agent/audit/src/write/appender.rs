//! Durable appends to one chain.
//!
//! Every append locks the head file and finds the tail afresh. So several processes can share a
//! chain, a failed write leaves nothing to repair, and a log that is deleted or cut back under a
//! running server is an error instead of a write into the void.

use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, fchown};

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::json;

use crate::format::batch::{HEADER_SIZE, Header, Kind, Payload};
use crate::format::folder::Folder;
use crate::format::tail::{HeadFile, Tail};
use crate::format::{Chain, Head, LogId, event};
use kesbox_base::files::Access;

/// Where a batch went.
#[derive(PartialEq, Eq)]
pub enum Segment {
    Open,
    New,
}

pub struct Appender {
    pub folder: Folder,
    pub chain: Chain,
    pub log: LogId,
    /// The furthest that this process has seen the chain.
    seen: Mutex<Head>,
}

impl Appender {
    pub fn open(folder: &Folder, chain: Chain) -> Result<Self> {
        let open = || -> Result<Tail> {
            let head_file = HeadFile::for_writing(folder, chain)?;
            let tail = head_file.find_tail()?;
            head_file.segments(&tail)?;
            Ok(tail)
        };
        let tail = open().with_context(|| {
            format!(
                "cannot continue the audit log (if it is damaged, move {} aside as evidence, \
                 and a new log begins)",
                folder.path().display()
            )
        })?;
        Ok(Self { folder: folder.clone(), chain, log: tail.log, seen: Mutex::new(tail.head) })
    }

    pub fn head(&self) -> Result<Head> {
        Ok(self.tail(&HeadFile::for_reading(&self.folder, self.chain)?)?.head)
    }

    /// Appends a batch, in a new segment if the last has reached `segment_size`. On success the
    /// batch is on the disk.
    pub fn append(&self, kind: Kind, payload: &Payload, segment_size: u64) -> Result<Segment> {
        let head_file = HeadFile::for_writing(&self.folder, self.chain)?;
        let mut tail = self.tail(&head_file)?;
        if tail.torn > 0 {
            let torn = json!({ "chain": self.chain, "discarded_bytes": tail.torn });
            let notice = event::pack(Timestamp::now(), "torn", &torn)?;
            self.write(&head_file, &mut tail, Kind::Records, &notice)?;
        }
        if tail.end >= segment_size {
            (tail.segment, tail.end) = (tail.head.batch + 1, 0);
        }
        let segment = if tail.end == 0 { Segment::New } else { Segment::Open };
        self.write(&head_file, &mut tail, kind, payload).map(|()| segment)
    }

    fn tail(&self, head_file: &HeadFile) -> Result<Tail> {
        let tail = head_file.find_tail()?;
        let mut seen = self.seen.lock();
        ensure!(
            tail.log == self.log && (tail.head == *seen || tail.head.batch > seen.batch),
            "the {} in {} have been replaced or cut back; put them back, or restart kesbox",
            self.chain,
            self.folder.path().display()
        );
        *seen = tail.head;
        Ok(tail)
    }

    fn write(&self, head: &HeadFile, tail: &mut Tail, kind: Kind, payload: &Payload) -> Result<()> {
        let header = Header::new(self.log, self.chain, kind, tail.head, payload);
        let path = self.folder.segment_path(self.chain, tail.segment);
        let failure = || format!("cannot write {}", path.display());
        let mut options = File::options();
        options.write(true).create(true).truncate(false).mode(Access::Owner as u32);
        let segment = options.open(&path).with_context(failure)?;

        let commit = || -> Result<()> {
            if tail.torn > 0 {
                segment.set_len(tail.end)?;
            }
            if tail.end == 0 {
                // A command run by root must not leave a segment that the server cannot write.
                fchown(&segment, Some(head.file.metadata()?.uid()), None)?;
                File::open(self.folder.path())?.sync_all()?;
            }
            segment.write_all_at(&header.encode(), tail.end)?;
            segment.write_all_at(&payload.frames, tail.end + HEADER_SIZE as u64)?;
            segment.sync_data()?;
            head.advance(&header, tail.segment, tail.end)
        };
        if let Err(error) = commit() {
            // If this fails too, the next append finds the remains as it would after a crash.
            let _ = segment.set_len(tail.end);
            return Err(error.context(failure()));
        }
        tail.end += (HEADER_SIZE + payload.frames.len()) as u64;
        (tail.head, tail.torn) = (header.head, 0);
        *self.seen.lock() = header.head;
        Ok(())
    }
}
