//! What stays of requests when their batches are pruned: counts of them all, among the changes, and
//! the quiet identities' lines, which go to the end of the requests.

use std::collections::HashSet;
use std::ops::Range;
use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use zstd::bulk::Decompressor;

use super::tally::Tally;
use crate::format::batch::{Header, Kind, Span};
use crate::format::event::Folded;
use crate::format::remnant::{Digests, Text};
use crate::format::{Chain, frames};
use crate::read::entry::{Entry, identity_in};
use crate::read::source::Source;
use crate::read::walk::Walk;
use crate::write::chains::Chains;

/// Older lines are not carried, so that those of quiet identities do not crowd out the present.
const LONGEST_CARRIED: Duration = Duration::from_hours(60 * 24);
/// A fold ends with the batch that brings it to this many rows, or carried bytes.
const ROWS: usize = 20_000;
const CARRIED_BYTES: usize = 256 << 10;

/// What lasts from one pruning to the next.
#[derive(Default)]
pub struct Folding {
    tally: Tally,
    /// The last batch that has been counted. A pruning that was interrupted counts none twice.
    counted: Option<u64>,
}

impl Folding {
    /// Folds the segments that begin before `first_kept`. Without `noisy`, nothing is carried.
    pub fn fold(
        &mut self,
        chains: &Chains,
        source: &Source,
        first_kept: u64,
        noisy: Option<&HashSet<Vec<u8>>>,
    ) -> Result<()> {
        // After an error both start afresh, since they may tell of counts that were not written.
        let Self { tally, counted } = std::mem::take(self);
        let mut fold = Fold {
            chains,
            noisy,
            tally,
            counted: counted.unwrap_or_else(|| last_counted(source)),
            batches: 0..0,
            span: Span::default(),
            carried: Text::default(),
            digests: Digests::default(),
            is_recent: true,
            zstd: Decompressor::new()?,
        };
        let starts = source.parts[Chain::Requests].iter().map(|part| part.first_batch);
        let starts = Vec::from_iter(starts.filter(|first| *first <= first_kept));
        for pair in starts.windows(2) {
            let mut walk =
                Walk::new(&source.only(Chain::Requests, pair[0]..pair[1]), Chain::Requests);
            while walk.head.batch + 1 < pair[1] {
                // Waiting would not mend damage, and would fill the disk. Queries show the gap.
                let report =
                    |error| tracing::error!("pruning requests that cannot be counted: {error:#}");
                let Ok(Some(header)) = walk.next_batch().map_err(report) else { break };
                if walk.load(&header).map_err(report).is_ok() {
                    fold.take_in(&header, &walk)?;
                }
            }
        }
        fold.finish()?;
        *self = Self { tally: fold.tally, counted: Some(fold.counted) };
        Ok(())
    }
}

fn load_next(walk: &mut Walk) -> Result<Option<Header>> {
    walk.next_batch()?.map(|header| walk.load(&header).map(|()| header)).transpose()
}

/// Counts whose batches are still there were written just before the server stopped.
fn last_counted(source: &Source) -> u64 {
    let open = source.parts[Chain::Requests].last().map_or(0, |part| part.first_batch);
    let mut walk = Walk::new(source, Chain::Changes);
    let recent = source.parts[Chain::Changes].iter().rev().take(2).next_back();
    walk.skip_segments_before(recent.map_or(0, |part| part.first_batch));
    let mut last = 0;
    // Damage among the changes must not stop the pruning either.
    while let Ok(Some(header)) = load_next(&mut walk) {
        if header.holds_counts() {
            let claimed = walk.parse_opening().map(|folded: Folded| folded.last_batch);
            // No pruning has reached the last segment, whatever a forged record says.
            last = claimed.ok().filter(|claimed| *claimed < open).unwrap_or(last);
        }
    }
    last
}

struct Fold<'a> {
    chains: &'a Chains,
    noisy: Option<&'a HashSet<Vec<u8>>>,
    tally: Tally,
    counted: u64,
    /// The batches that `tally` and `carried` stand for, and their times.
    batches: Range<u64>,
    span: Span,
    carried: Text,
    digests: Digests,
    is_recent: bool,
    zstd: Decompressor<'static>,
}

impl Fold<'_> {
    fn take_in(&mut self, header: &Header, walk: &Walk) -> Result<()> {
        let first = header.first_batch();
        if first != self.batches.end || first == self.counted + 1 {
            self.finish()?;
            self.batches = first..first;
        }
        self.batches.end = header.head.batch + 1;
        let is_recent = header.span.latest >= (Timestamp::now() - LONGEST_CARRIED).as_microsecond();
        // Readers take an identity's carried lines to be all that it has in the fold.
        if self.span.records == 0 {
            self.is_recent = is_recent;
        }
        let is_recent = if header.kind == Kind::Carried { is_recent } else { self.is_recent };
        let noisy = self.noisy.filter(|_| is_recent);
        let is_quiet =
            |line: &[u8]| noisy.zip(identity_in(line)).is_some_and(|(all, it)| !all.contains(it));

        if header.kind == Kind::Carried {
            // They were counted when they were first carried, and keep their own batch.
            let mut again = Text::default();
            frames::for_each_line(&mut self.zstd, &walk.frames, |line| {
                if is_quiet(line) { again.push(line) } else { Ok(()) }
            })?;
            return self.carry(again, walk.parse_opening()?, header.span);
        }
        // An interrupted pruning has dealt with these.
        if first <= self.counted {
            return Ok(());
        }
        self.span.merge(header.span);
        frames::for_each_line(&mut self.zstd, &walk.frames, |line| {
            if let Some(entry) = Entry::parse(line).ok().filter(|entry| entry.requests() > 0) {
                self.tally.add(&entry);
            }
            let Some(identity) = identity_in(line).filter(|_| is_quiet(line)) else {
                return Ok(());
            };
            self.digests.add(identity, line);
            self.carried.push(line)
        })?;
        if self.tally.rows() >= ROWS || self.carried.frames.len() >= CARRIED_BYTES {
            self.finish()?;
        }
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        let Range { start, end } = self.batches;
        if start == end {
            return Ok(());
        }
        let folded = Folded { first_batch: start, last_batch: end - 1 };
        let span = std::mem::take(&mut self.span);
        if start > self.counted {
            let mut counts = Text::default();
            self.tally.drain(&std::mem::take(&mut self.digests), |line| counts.push(line))?;
            self.chains.append_counts(&counts.into_payload(folded, span)?)?;
            self.counted = folded.last_batch;
        }
        self.batches = end..end;
        let carried = std::mem::take(&mut self.carried);
        self.carry(carried, folded, span)
    }

    fn carry(&self, lines: Text, folded: Folded, span: Span) -> Result<()> {
        if lines.count == 0 {
            return Ok(());
        }
        let payload = lines.into_payload(folded, span)?;
        self.chains.bounded(Chain::Requests).append_as(Kind::Carried, &payload)
    }
}
