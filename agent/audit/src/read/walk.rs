//! Following one chain through its files, checking that each batch follows the one before.

use std::collections::VecDeque;

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::source::{Part, Source};
use crate::format::batch::{BatchReader, Header, Kind};
use crate::format::{Chain, Head, LogId, PerChain};

/// The most text that a checkpoint, a pruning or an export's opening may be.
const NOTICE_LIMIT: usize = 64 << 10;

/// The first record of an export. It lets a reader tell a whole export from a cut one.
#[derive(Serialize, Deserialize)]
pub(super) struct Extent {
    pub after: PerChain<Head>,
    pub until: PerChain<Head>,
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
    log: LogId,
    is_export: bool,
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
            is_export: source.is_export,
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

    pub fn next_batch(&mut self) -> Result<Option<Header>> {
        loop {
            let batches = match (&mut self.batches, self.parts.front()) {
                (Some(batches), _) => batches,
                (None, Some(part)) => self.batches.insert(part.batches()?),
                (None, None) => return Ok(None),
            };
            let Some(header) = batches.next_header().with_context(|| self.place())? else {
                if self.parts.len() == 1 {
                    self.check_export_is_whole().with_context(|| self.place())?;
                }
                self.parts.pop_front();
                self.batches = None;
                continue;
            };
            if self.admit(&header).with_context(|| self.place())? {
                return Ok(Some(header));
            }
        }
    }

    /// Reads the payload of the batch last returned into `frames`, and checks it.
    pub fn load(&mut self, header: &Header) -> Result<()> {
        self.read_payload(header).with_context(|| self.place())
    }

    /// Parses the loaded payload, which is a single line.
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        let parse = || -> Result<T> {
            Ok(serde_json::from_slice(&zstd::bulk::decompress(&self.frames, NOTICE_LIMIT)?)?)
        };
        parse().with_context(|| format!("{}: a record cannot be read", self.place()))
    }

    /// The file and offset of the current batch, for messages.
    pub fn place(&self) -> String {
        match (self.parts.front(), &self.batches) {
            (Some(part), Some(batches)) => {
                format!("{}, byte {}", part.path.display(), batches.offset)
            }
            _ => format!("the end of the {}", self.chain),
        }
    }

    fn read_payload(&mut self, header: &Header) -> Result<()> {
        self.batches.as_mut().expect("a header was read").read_payload(header, &mut self.frames)
    }

    /// Whether `header` is this chain's next batch, as opposed to one to pass over.
    fn admit(&mut self, header: &Header) -> Result<bool> {
        let chain = self.chain;
        ensure!(header.log == self.log, "this is from log {}, not {}", header.log, self.log);
        if self.is_export && header.kind == Kind::Export {
            return self.begin_export(header).map(|()| false);
        }
        if header.chain != chain || header.kind == Kind::Export {
            ensure!(self.is_export, "this batch does not belong among the {chain}");
            return Ok(false);
        }

        let (batch, last) = (header.head.batch, self.head.batch);
        let opens_export = std::mem::take(&mut self.export_has_begun);
        let overlaps =
            opens_export && self.first.is_some_and(|first| (first..=last).contains(&batch));
        if overlaps || self.repeated.is_some() {
            return self.pass_repeat(header).map(|()| false);
        }
        ensure!(batch > last, "{chain} batch {batch} is out of order: it comes after {last}");
        if batch == last + 1 {
            ensure!(
                header.previous == self.head,
                "{chain} batch {batch} does not follow from batch {last}: one has been rewritten"
            );
        } else if self.first.is_some() && !(opens_export && chain == Chain::Checkpoints) {
            // Checkpoints pruned between two exports are no loss: later ones cover all they did.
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
