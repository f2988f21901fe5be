//! The unit of a chain: a header, then JSON lines in zstd frames.
//!
//! The header is a frame that zstd skips, so `zstdcat` prints the lines of any file of batches.
//! Hashes cover the compressed bytes, which are about a twentieth of the text.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use bytes::{Buf, BufMut};
use jiff::Timestamp;
use sha2::{Digest, Sha256};

use super::{Chain, Head, LogId};

pub const HEADER_SIZE: usize = 160;
/// A skippable frame's magic number and length, then our own name.
pub const MAGIC: &[u8; 12] = b"\x5b\x2a\x4d\x18\x98\0\0\0KSBA";
/// The most that a batch's payload, or one frame's text, may hold.
pub const SIZE_LIMIT: usize = 128 << 20;
const HASHED_SIZE: usize = HEADER_SIZE - 32;

/// Bytes that are not a whole, intact batch, as opposed to a failure to read them.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Broken(&'static str);

/// Marks the batches that a verifier must read, so that it need not decompress the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Records,
    /// A chain's notice that it was pruned. Among the changes, the counts of what was pruned.
    Pruned,
    /// Opens an export, and belongs to no chain.
    Export,
    /// Stands for a run of small batches, which can be had back from it byte for byte.
    Pack,
    /// Lines written again as their batches were removed: quiet identities' requests, or the
    /// changes that made the rules in force.
    Carried,
    /// Says that the earliest changes are in an archive.
    Archived,
}

impl Kind {
    /// In the order of their numbers in a header.
    const ALL: [Self; 6] =
        [Self::Records, Self::Pruned, Self::Export, Self::Pack, Self::Carried, Self::Archived];

    /// The first format that has it. Batches keep to that, so that the first release reads all it can.
    fn format(self) -> u8 {
        match self {
            Self::Records | Self::Pruned | Self::Export => 1,
            Self::Pack | Self::Carried | Self::Archived => 2,
        }
    }
}

/// Compressed lines on their way into a batch.
#[derive(Default)]
pub struct Payload {
    pub frames: Vec<u8>,
    pub span: Span,
}

impl Payload {
    pub fn append(&mut self, frames: &[u8], span: Span) {
        self.frames.extend_from_slice(frames);
        self.span.merge(span);
    }
}

/// How many records there are, and their earliest and latest time in microseconds since 1970.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub records: u64,
    pub earliest: i64,
    pub latest: i64,
}

impl Span {
    pub fn one(micros: i64) -> Self {
        Self { records: 1, earliest: micros, latest: micros }
    }

    pub fn merge(&mut self, other: Self) {
        self.records += other.records;
        self.earliest = self.earliest.min(other.earliest);
        self.latest = self.latest.max(other.latest);
    }

    /// The earliest and latest time, if there is a record.
    pub fn times(&self) -> Option<(Timestamp, Timestamp)> {
        let time = |micros| Timestamp::from_microsecond(micros).ok();
        time(self.earliest).zip(time(self.latest))
    }
}

impl Default for Span {
    fn default() -> Self {
        Self { records: 0, earliest: i64::MAX, latest: i64::MIN }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Header {
    pub chain: Chain,
    pub kind: Kind,
    pub log: LogId,
    pub span: Span,
    pub length: u32,
    pub previous: Head,
    content: [u8; 32],
    pub head: Head,
}

impl Header {
    /// The header of the batch that holds `payload` and follows `previous`.
    pub fn new(log: LogId, chain: Chain, kind: Kind, previous: Head, payload: &Payload) -> Self {
        let mut header = Self {
            chain,
            kind,
            log,
            span: payload.span,
            length: payload.frames.len() as u32,
            previous,
            content: Sha256::digest(&payload.frames).into(),
            head: Head { batch: previous.batch + 1, hash: [0; 32] },
        };
        header.head.hash = Sha256::digest(&header.encode()[..HASHED_SIZE]).into();
        header
    }

    pub fn first_batch(&self) -> u64 {
        self.previous.batch + 1
    }

    pub fn holds_counts(&self) -> bool {
        (self.chain, self.kind) == (Chain::Changes, Kind::Pruned)
    }

    /// Whether it tells of removed batches, and so of another time than the batches around it.
    pub fn is_remnant(&self) -> bool {
        self.holds_counts() || self.kind == Kind::Carried
    }

    /// False if this batch, or the one it follows, has the number of `known` but another hash.
    pub fn agrees_with(&self, known: Head) -> bool {
        [self.previous, self.head].iter().all(|head| head.batch != known.batch || *head == known)
    }

    pub fn encode(&self) -> [u8; HEADER_SIZE] {
        let mut bytes = [0; HEADER_SIZE];
        let mut out = &mut bytes[..];
        out.put_slice(MAGIC);
        out.put_slice(&[self.kind.format(), self.chain as u8, self.kind as u8, 0]);
        out.put_slice(&self.log.0);
        out.put_u64_le(self.head.batch);
        out.put_u32_le(self.span.records as u32);
        out.put_u32_le(self.length);
        out.put_i64_le(self.span.earliest);
        out.put_i64_le(self.span.latest);
        out.put_slice(&self.previous.hash);
        out.put_slice(&self.content);
        out.put_slice(&self.head.hash);
        bytes
    }

    fn decode(bytes: &[u8; HEADER_SIZE]) -> Result<Self> {
        ensure!(bytes.starts_with(MAGIC), Broken("no batch of an audit log starts here"));
        let (hashed, hash) = bytes.split_at(HASHED_SIZE);
        ensure!(Sha256::digest(hashed)[..] == *hash, Broken("a batch's header has been changed"));

        let mut rest = &bytes[MAGIC.len()..];
        let [version, chain, kind, spare] = take(&mut rest);
        let chain = Chain::ALL.get(usize::from(chain));
        let kind = Kind::ALL.get(usize::from(kind)).filter(|kind| kind.format() == version);
        let (Some(&chain), Some(&kind), 0) = (chain, kind, spare) else {
            bail!("a batch is in a format that only a newer kesbox reads");
        };
        let log = LogId(take(&mut rest));
        let (batch, records, length) = (rest.get_u64_le(), rest.get_u32_le(), rest.get_u32_le());
        ensure!(
            (1..u64::MAX).contains(&batch) && length as usize <= SIZE_LIMIT,
            Broken("a batch's number or size is out of range")
        );
        let (earliest, latest) = (rest.get_i64_le(), rest.get_i64_le());
        Ok(Self {
            chain,
            kind,
            log,
            span: Span { records: records.into(), earliest, latest },
            length,
            previous: Head { batch: batch - 1, hash: take(&mut rest) },
            content: take(&mut rest),
            head: Head { batch, hash: take(&mut rest) },
        })
    }
}

fn take<const N: usize>(bytes: &mut &[u8]) -> [u8; N] {
    let mut array = [0; N];
    bytes.copy_to_slice(&mut array);
    array
}

/// Reads the batches in a range of a file. Payloads that are not asked for are skipped.
pub struct BatchReader {
    input: BufReader<FileAt>,
    /// Where the batch last returned, or refused, starts.
    pub offset: u64,
    /// Where the batch last returned ends.
    pub next_offset: u64,
    unread: u32,
    end: u64,
}

impl BatchReader {
    pub fn new(file: Arc<File>, offset: u64, end: u64) -> Self {
        let input = BufReader::new(FileAt { file, offset });
        Self { input, offset, next_offset: offset, unread: 0, end }
    }

    pub fn next_header(&mut self) -> Result<Option<Header>> {
        const CUT_SHORT: Broken = Broken("the file ends in the middle of a batch");
        self.offset = self.next_offset;
        if self.offset == self.end {
            return Ok(None);
        }
        let payload_offset = self.offset.saturating_add(HEADER_SIZE as u64);
        ensure!(payload_offset <= self.end, CUT_SHORT);
        let mut bytes = [0; HEADER_SIZE];
        self.input.seek_relative(self.unread.into())?;
        self.input.read_exact(&mut bytes)?;
        let header = Header::decode(&bytes)?;
        ensure!(u64::from(header.length) <= self.end - payload_offset, CUT_SHORT);
        self.unread = header.length;
        self.next_offset = payload_offset + u64::from(header.length);
        Ok(Some(header))
    }

    /// Reads and checks the payload of the header last returned.
    pub fn read_payload(&mut self, header: &Header, frames: &mut Vec<u8>) -> Result<()> {
        frames.resize(std::mem::take(&mut self.unread) as usize, 0);
        self.input.read_exact(frames)?;
        let intact = Sha256::digest(frames)[..] == header.content;
        ensure!(intact, Broken("a batch's records have been changed"));
        Ok(())
    }
}

/// A position of our own in a file that several readers share.
struct FileAt {
    file: Arc<File>,
    offset: u64,
}

impl Read for FileAt {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.file.read_at(buffer, self.offset)?;
        self.offset += count as u64;
        Ok(count)
    }
}

impl Seek for FileAt {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let SeekFrom::Current(step) = to else { return Err(io::ErrorKind::Unsupported.into()) };
        self.offset = self.offset.saturating_add_signed(step);
        Ok(self.offset)
    }
}
