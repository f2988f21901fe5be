//! Following one chain through its files, checking that each batch follows the one before.

use std::collections::VecDeque;
use std::fmt;
use std::io::Write;
use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::source::{Part, Source};
use crate::format::batch::{BatchReader, Header, Kind};
use crate::format::pack::Pack;
use crate::format::{Chain, Head, LogId, PerChain, frames};

/// The first record of an export. It lets a reader tell a whole export from a cut one.
#[derive(Serialize, Deserialize)]
pub(super) struct Extent {
    pub after: PerChain<Head>,
    pub until: PerChain<Head>,
}

/// Which packs a walk takes apart. Any other is returned as one batch, which reaches from its
/// first to its last, and whose hashes are taken on trust.
#[derive(Clone, Copy)]
pub enum Unpack {
    All,
    /// The one that holds both this batch and the next.
    Across(u64),
}

/// Where a batch is, so that it can be read out of turn.
#[derive(Clone)]
pub struct Place {
    part: Part,
    offset: u64,
}

impl Place {
    pub fn load(&self, frames: &mut Vec<u8>) -> Result<()> {
        let mut batches = self.part.batches(self.offset)?;
        let header = batches.next_header().and_then(|header| header.context("it is gone"));
        let loaded = header.and_then(|header| batches.read_payload(&header, frames));
        loaded.with_context(|| self.to_string())
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}, byte {}", self.part.path.display(), self.offset)
    }
}

pub struct Walk {
    pub chain: Chain,
    /// The last batch returned, or at first the one that the source says it starts after.
    pub head: Head,
    /// The batch that the source says it starts after: none, unless an export used a cursor.
    pub origin: Head,
    /// The first batch returned. Whether one may be missing before it is for the caller to judge.
    pub first: Option<u64>,
    /// The payload last loaded.
    pub frames: Vec<u8>,
    pub unpack: Unpack,
    /// Whether batches may be missing between exports. The caller must then tell of the gap.
    pub allows_gaps: bool,
    is_loaded: bool,
    /// The header of the pack last returned whole, as it is stored.
    pack: Option<Header>,
    unpacked: std::vec::IntoIter<(Header, Vec<u8>)>,
    /// The chain's last batch so far in the current file.
    last_in_part: Option<u64>,
    log: LogId,
    parts: VecDeque<Part>,
    batches: Option<BatchReader>,
    /// How far the current export says it goes.
    promised: Option<Head>,
    export_has_begun: bool,
    /// How far an export has come in repeating what an earlier one held.
    repeated: Option<Head>,
}

impl Walk {
    pub fn new(source: &Source, chain: Chain) -> Self {
        Self {
            chain,
            head: Head::default(),
            origin: Head::default(),
            first: None,
            frames: Vec::new(),
            log: source.log,
            unpack: Unpack::Across(0),
            allows_gaps: false,
            is_loaded: false,
            pack: None,
            unpacked: Default::default(),
            last_in_part: None,
            parts: source.parts[chain].iter().cloned().collect(),
            batches: None,
            promised: None,
            export_has_begun: false,
            repeated: None,
        }
    }

    /// Drops the segments that end before `batch`.
    pub fn skip_segments_before(&mut self, batch: u64) {
        while self.parts.get(1).is_some_and(|next| (1..=batch).contains(&next.first_batch)) {
            self.parts.pop_front();
        }
    }

    /// Saves reading the first segment up to `offset`, if the batch `known` is still there.
    pub fn resume_at(&mut self, known: Head, offset: u64) {
        let batches = || self.parts.front()?.batches(offset).ok();
        let header = batches().and_then(|mut batches| batches.next_header().ok()?);
        if header.is_some_and(|header| header.head == known) {
            self.batches = batches();
        }
    }

    pub fn next_batch(&mut self) -> Result<Option<Header>> {
        while let Some(header) = self.next_in_files()? {
            if let Some(header) = self.consider(header).with_context(|| self.place())? {
                return Ok(Some(header));
            }
        }
        Ok(None)
    }

    /// Reads the payload of the batch last returned into `frames`, and checks it.
    pub fn load(&mut self, header: &Header) -> Result<()> {
        self.read_payload(header).with_context(|| self.place())
    }

    /// Writes the batch last returned as it is stored.
    pub fn copy(&mut self, header: &Header, out: &mut impl Write) -> Result<()> {
        self.load(header)?;
        out.write_all(&self.pack.unwrap_or(*header).encode())?;
        Ok(out.write_all(&self.frames)?)
    }

    /// Parses the loaded payload, which is a single line.
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        self.parse_frames(&self.frames)
    }

    /// Parses the line that counts and carried lines begin with.
    pub fn parse_opening<T: DeserializeOwned>(&self) -> Result<T> {
        self.parse_frames(frames::take(&mut &self.frames[..]).unwrap_or_default())
    }

    /// Where the batch last returned is.
    pub fn here(&self) -> Option<Place> {
        Some(Place { part: self.parts.front()?.clone(), offset: self.offsets()?.start })
    }

    /// The bytes of its file that the batch last returned, or its pack, takes.
    pub fn offsets(&self) -> Option<Range<u64>> {
        self.batches.as_ref().map(|batches| batches.offset..batches.next_offset)
    }

    /// The file and offset of the current batch, for messages.
    pub fn place(&self) -> String {
        self.here().map_or_else(|| format!("the end of the {}", self.chain), |at| at.to_string())
    }

    fn parse_frames<T: DeserializeOwned>(&self, frames: &[u8]) -> Result<T> {
        frames::parse(frames).with_context(|| format!("{}: a record cannot be read", self.place()))
    }

    fn next_in_files(&mut self) -> Result<Option<Header>> {
        self.pack = None;
        if let Some((header, frames)) = self.unpacked.next() {
            (self.frames, self.is_loaded) = (frames, true);
            return Ok(Some(header));
        }
        self.is_loaded = false;
        loop {
            let Some(part) = self.parts.front() else {
                let chain = self.chain;
                ensure!(
                    self.repeated.is_none(),
                    "the folder's {chain} end before the exports' do: it has been cut back or rewritten"
                );
                return Ok(None);
            };
            let is_export = part.is_export();
            // A segment ends where the next begins. What lies beyond is a copy of that one's start,
            // which merging or archiving had made when it was interrupted.
            let next = self.parts.get(1).filter(|_| !is_export).map(|next| next.first_batch);
            if next.zip(self.last_in_part).is_none_or(|(next, last)| next != last + 1) {
                let batches = match &mut self.batches {
                    Some(batches) => batches,
                    None => self.batches.insert(part.batches(0)?),
                };
                if let Some(header) = batches.next_header().with_context(|| self.place())? {
                    return Ok(Some(header));
                }
            }
            if is_export && self.parts.get(1).is_none_or(|next| !next.is_export()) {
                self.check_export_is_whole().with_context(|| self.place())?;
                // The node's own folder may follow, and repeat them as a later export would.
                self.export_has_begun = true;
            }
            self.parts.pop_front();
            (self.batches, self.last_in_part) = (None, None);
        }
    }

    fn read_payload(&mut self, header: &Header) -> Result<()> {
        if std::mem::replace(&mut self.is_loaded, true) {
            return Ok(());
        }
        self.batches.as_mut().expect("a header was read").read_payload(header, &mut self.frames)
    }

    /// Gives the header back if it is this chain's next batch, as opposed to one to pass over.
    fn consider(&mut self, mut header: Header) -> Result<Option<Header>> {
        let (chain, is_export) = (self.chain, self.parts[0].is_export());
        ensure!(header.log == self.log, "this is from log {}, not {}", header.log, self.log);
        if is_export && header.kind == Kind::Export {
            return self.begin_export(&header).map(|()| None);
        }
        if header.chain != chain || header.kind == Kind::Export {
            ensure!(is_export, "this batch does not belong among the {chain}");
            return Ok(None);
        }
        if header.kind == Kind::Pack {
            self.read_payload(&header)?;
            let pack = Pack::read(&header, &self.frames)?;
            let (first, last) = (header.first_batch(), pack.last);
            let is_wanted = match self.unpack {
                Unpack::All => true,
                Unpack::Across(batch) => (first..last.batch).contains(&batch),
            };
            if is_wanted || first <= self.head.batch {
                self.unpacked = pack.unpack()?.into_iter();
                return Ok(None);
            }
            self.pack = Some(header);
            header.head = last;
        }
        self.last_in_part = Some(header.head.batch);
        Ok(self.admit(&header)?.then_some(header))
    }

    fn admit(&mut self, header: &Header) -> Result<bool> {
        let (chain, batch, last) = (self.chain, header.first_batch(), self.head.batch);
        let opens_export = std::mem::take(&mut self.export_has_begun);
        let overlaps =
            opens_export && self.first.is_some_and(|first| (first..=last).contains(&batch));
        if overlaps || self.repeated.is_some() {
            return self.pass_repeat(header).map(|()| false);
        }
        ensure!(batch > last, "{chain} batch {batch} is out of order: it comes after {last}");
        // Checkpoints pruned between two exports are no loss: later ones cover all they did.
        let may_skip = opens_export && (self.allows_gaps || chain == Chain::Checkpoints);
        if batch == last + 1 {
            ensure!(
                header.previous == self.head,
                "{chain} batch {batch} does not follow from batch {last}: one has been rewritten"
            );
        } else if self.first.is_some() && !may_skip {
            let cause = if opens_export { "pruned before this export" } else { "removed or moved" };
            bail!("{chain} batches {} to {} are missing: {cause}", last + 1, batch - 1);
        }
        self.first.get_or_insert(batch);
        self.head = header.head;
        Ok(true)
    }

    fn begin_export(&mut self, header: &Header) -> Result<()> {
        self.check_export_is_whole()?;
        self.read_payload(header)?;
        let extent: Extent = self.parse()?;
        let after = extent.after[self.chain];
        if self.promised.is_none() && self.first.is_none() {
            (self.origin, self.head) = (after, after);
        }
        if self.allows_gaps && after.batch > self.head.batch {
            self.head = after;
        }
        ensure!(after.batch <= self.head.batch, "an export is missing before this one");
        self.promised = Some(extent.until[self.chain]);
        self.export_has_begun = true;
        Ok(())
    }

    /// A repeat that is a chain itself and arrives at our head must equal what we have read.
    fn pass_repeat(&mut self, header: &Header) -> Result<()> {
        self.read_payload(header)?;
        let has_arrived = header.head.batch >= self.head.batch;
        ensure!(
            self.repeated.is_none_or(|repeated| header.previous == repeated)
                && (!has_arrived || header.head == self.head),
            "two exports disagree about the {}",
            self.chain
        );
        self.repeated = (!has_arrived).then_some(header.head);
        Ok(())
    }

    fn check_export_is_whole(&self) -> Result<()> {
        let Some(promised) = self.promised else { return Ok(()) };
        ensure!(
            self.repeated.is_none() && promised == self.head,
            "the export before this point should end with {} batch {}: it has been cut or \
             changed, or the exports are not in the order they were made",
            self.chain,
            promised.batch
        );
        Ok(())
    }
}
