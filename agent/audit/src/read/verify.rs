//! Proving that a log is what its node wrote.
//!
//! The checkpoints are read in order, and each moves every chain on to the batch that it names.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use zstd::bulk::Decompressor;

use super::lines::TIME;
use super::source::Source;
use super::walk::{Unpack, Walk};
use crate::format::batch::{Kind, Span};
use crate::format::checkpoint::Checkpoint;
use crate::format::event::{Archived, Pruned};
use crate::format::{Chain, Head, PerChain, frames};

/// A longer stretch of unsigned records fails, or dropping the checkpoints would hide a rewrite.
const UNSIGNED_MINUTES: i64 = 10;
const MICROS_A_MINUTE: i64 = 60_000_000;

/// What a successful verification has shown.
#[derive(Debug, Serialize)]
pub struct Verified {
    pub log: String,
    /// The changes, the requests and the strangers.
    pub chains: Vec<ChainReport>,
    /// Checkpoints by the given keys, and by others, which a later one by a given key covers.
    pub checkpoints: u64,
    pub foreign_checkpoints: u64,
    pub last_checkpoint: Timestamp,
    /// The size of writes that a crash interrupted. They were never part of the log.
    pub torn_bytes: u64,
}

#[derive(Debug, Serialize)]
pub struct ChainReport {
    pub chain: Chain,
    pub records: u64,
    /// Records after the last checkpoint: their hashes hold, but anyone could have made those.
    pub unsigned: u64,
    pub earliest: Option<Timestamp>,
    pub latest: Option<Timestamp>,
    pub start: Start,
    /// The last batch that a checkpoint by a given key covers.
    #[serde(skip)]
    pub(crate) signed: Head,
    /// The first batch that was read.
    #[serde(skip)]
    pub(crate) first: Option<u64>,
    /// Whether the log could be compared with a copy, which takes a batch that both have.
    pub matches_copy: bool,
}

/// Why nothing comes before a chain's first record.
#[derive(Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Start {
    Beginning,
    Pruned,
    /// The changes before it are in exports, which were verified before they were removed.
    Archived,
    /// Only an unsigned record says that it was pruned, and anyone could have added that.
    Unproved,
    /// The first export was made with a cursor.
    Cursor,
}

/// Verifies a folder or exports under `public_keys` (SubjectPublicKeyInfo in DER). If `copy`
/// names an earlier copy of the log, the log must also reach as far, and agree with it.
pub fn verify(paths: &[PathBuf], public_keys: &[Vec<u8>], copy: &[PathBuf]) -> Result<Verified> {
    // Before the log, which is then the later of the two even if both are live.
    let copy = (!copy.is_empty()).then(|| Source::open(copy)).transpose()?;
    let source = Source::open(paths)?;
    let mut followers =
        PerChain::try_from_fn(|chain| Follower::new(&source, chain, copy.as_ref()))?;
    let trusted: Vec<String> = public_keys.iter().map(|key| BASE64_STANDARD.encode(key)).collect();

    // 1. Every checkpoint is a good signature over batches that the chains really hold.
    let (mut checkpoints, mut foreign_checkpoints, mut last) = (0, 0, None);
    let mut walk = Walk::new(&source, Chain::Checkpoints);
    while let Some((time, checkpoint)) = next_checkpoint(&mut walk)? {
        ensure!(
            checkpoint.position.log == source.log && checkpoint.is_consistent(time),
            "{}: the checkpoint of {time} has a bad signature",
            walk.place()
        );
        let is_trusted = trusted.contains(&checkpoint.public_key);
        for chain in Chain::ALL {
            followers[chain].confirm(checkpoint.position.heads[chain], time, is_trusted)?;
        }
        *(if is_trusted { &mut checkpoints } else { &mut foreign_checkpoints }) += 1;
        last = Some((time, checkpoint.public_key));
    }

    // 2. The rest of each chain holds together, and nothing is missing at either end.
    let (mut chains, mut unsigned, mut minutes) = (Vec::new(), Span::default(), BTreeSet::new());
    for chain in Chain::ALL {
        let follower = &mut followers[chain];
        let report = follower.finish()?;
        if chain != Chain::Checkpoints {
            unsigned.merge(follower.unsigned);
            minutes.append(&mut follower.unsigned_minutes);
            chains.push(report);
        }
    }

    // 3. The last word is a trusted key's, and it is not long ago. It covers all before it.
    let (last_checkpoint, public_key) = last.context(
        "there is no checkpoint, so nothing can be proved; a running server writes one within \
         seconds, and an export made after that carries it",
    )?;
    ensure!(
        trusted.contains(&public_key),
        "the last checkpoint is signed by another key, with SHA-256 {}; if the node has moved to \
         another HSM, give that HSM's public key",
        hex::encode(Sha256::digest(BASE64_STANDARD.decode(public_key)?))
    );
    if let Some((since, latest)) = unsigned.times() {
        ensure!(
            minutes_passed(&minutes) <= UNSIGNED_MINUTES,
            "no checkpoint covers the {} records from {since} to {latest}: either checkpoints \
             have been removed, or the server has not had its HSM since",
            unsigned.records
        );
    }
    let (log, torn_bytes) = (source.log.to_string(), source.torn_bytes);
    Ok(Verified { log, chains, checkpoints, foreign_checkpoints, last_checkpoint, torn_bytes })
}

/// How long it took to write records in these minutes. One step that is over the limit by itself
/// is not counted: a clock that jumps, forth and back, leaves exactly one.
fn minutes_passed(minutes: &BTreeSet<i64>) -> i64 {
    let steps = minutes.iter().zip(minutes.iter().skip(1)).map(|(from, to)| to - from);
    let jump = steps.clone().max().filter(|step| *step > UNSIGNED_MINUTES);
    steps.sum::<i64>() - jump.unwrap_or(0)
}

fn next_checkpoint(walk: &mut Walk) -> Result<Option<(Timestamp, Checkpoint)>> {
    #[derive(Deserialize)]
    #[serde(tag = "event", rename_all = "lowercase")]
    enum Line {
        Checkpoint {
            time: Timestamp,
            #[serde(flatten)]
            checkpoint: Box<Checkpoint>,
        },
        #[serde(other)]
        Other,
    }
    while let Some(header) = walk.next_batch()? {
        walk.load(&header)?;
        if let Line::Checkpoint { time, checkpoint } = walk.parse()? {
            return Ok(Some((time, *checkpoint)));
        }
    }
    Ok(None)
}

fn span_of_lines(frames: &[u8]) -> Result<Span> {
    let mut span = Span::default();
    frames::for_each_line(&mut Decompressor::new()?, frames, |line| {
        let time = str::from_utf8(line.get(TIME).context("a record has no time")?)?;
        span.merge(Span::one(time.parse::<Timestamp>()?.as_microsecond()));
        Ok(())
    })?;
    ensure!(span.records > 0, "a batch holds no record");
    Ok(span)
}

/// Checks one chain's batches and keeps its tally.
struct Follower {
    walk: Walk,
    /// The last batch of the copy.
    copied: Option<Head>,
    matches_copy: bool,
    /// The latest that the chain itself says its batches start.
    first_kept: u64,
    /// The same, counting only what a trusted checkpoint covers.
    first_kept_signed: u64,
    all: Span,
    unsigned: Span,
    /// The minutes in which unsigned batches begin or end.
    unsigned_minutes: BTreeSet<i64>,
    signed: Head,
}

impl Follower {
    fn new(source: &Source, chain: Chain, copy: Option<&Source>) -> Result<Self> {
        let end_of = |copy: &Source| -> Result<Head> {
            ensure!(copy.log == source.log, "it is of log {}, not {}", copy.log, source.log);
            let mut walk = Walk::new(copy, chain);
            while let Some(header) = walk.next_batch()? {
                walk.load(&header)?;
            }
            Ok(walk.head)
        };
        let mut walk = Walk::new(source, chain);
        walk.unpack = Unpack::All;
        Ok(Self {
            walk,
            unsigned_minutes: BTreeSet::new(),
            signed: Head::default(),
            copied: copy.map(end_of).transpose().context("the copy cannot be used")?,
            matches_copy: false,
            first_kept: 1,
            first_kept_signed: 1,
            all: Span::default(),
            unsigned: Span::default(),
        })
    }

    /// Moves on to the batch that a checkpoint names. One before the chain's start is passed over.
    fn confirm(&mut self, signed: Head, time: Timestamp, is_trusted: bool) -> Result<()> {
        while self.walk.head.batch < signed.batch && self.step(true)? {}
        let Walk { chain, head, .. } = self.walk;
        ensure!(
            head.batch >= signed.batch,
            "the {chain} end at batch {}, but the checkpoint of {time} covers {}: \
             the rest has been removed",
            head.batch,
            signed.batch
        );
        if head.batch == signed.batch {
            ensure!(
                head == signed,
                "{chain} up to batch {} differ from what the checkpoint of {time} signed: \
                 they have been rewritten",
                head.batch
            );
            if is_trusted {
                (self.signed, self.unsigned) = (head, Span::default());
                self.unsigned_minutes.clear();
                self.first_kept_signed = self.first_kept;
            }
        }
        Ok(())
    }

    /// No signature vouches for a header that is not `is_signed`, so its lines speak for it.
    fn step(&mut self, is_signed: bool) -> Result<bool> {
        let Some(header) = self.walk.next_batch()? else { return Ok(false) };
        self.walk.load(&header)?;
        match (header.kind, header.chain == Chain::Changes) {
            (Kind::Pruned, false) => self.first_kept = self.walk.parse::<Pruned>()?.first_kept,
            (Kind::Archived, true) => {
                self.first_kept = self.walk.parse::<Archived>()?.last.batch.saturating_add(1);
            }
            _ => {}
        }
        if let Some(copied) = self.copied {
            ensure!(
                header.agrees_with(copied),
                "{} up to batch {} differ from the copy: one of the two has been rewritten",
                header.chain,
                copied.batch
            );
            self.matches_copy |= header.head == copied || header.previous == copied;
        }
        let mut span = header.span;
        if header.is_remnant() {
            span = Span { records: span.records, ..Span::default() };
        } else {
            if !is_signed {
                span = span_of_lines(&self.walk.frames).with_context(|| self.walk.place())?;
            }
            self.unsigned_minutes.extend([span.earliest, span.latest].map(|t| t / MICROS_A_MINUTE));
        }
        self.all.merge(span);
        self.unsigned.merge(span);
        Ok(true)
    }

    fn finish(&mut self) -> Result<ChainReport> {
        while self.step(false)? {}
        let Walk { chain, head, origin, first, .. } = self.walk;
        if let Some(copied) = self.copied.filter(|copied| copied.batch > head.batch) {
            bail!(
                "the {chain} end at batch {}, but the copy has {}: the log has been cut back",
                head.batch,
                copied.batch
            );
        }
        let start = match first.filter(|first| *first > origin.batch + 1) {
            Some(first) if first <= self.first_kept_signed => match chain {
                Chain::Changes => Start::Archived,
                _ => Start::Pruned,
            },
            Some(first) if first <= self.first_kept => Start::Unproved,
            Some(first) => bail!(
                "{chain} batches {} to {} are missing, and the log does not say it pruned them",
                self.first_kept.max(origin.batch + 1),
                first - 1
            ),
            None if origin.batch > 0 => Start::Cursor,
            None => Start::Beginning,
        };
        let (earliest, latest) = self.all.times().unzip();
        Ok(ChainReport {
            chain,
            records: self.all.records,
            unsigned: self.unsigned.records,
            earliest,
            latest,
            start,
            signed: self.signed,
            first,
            matches_copy: self.matches_copy || self.copied == Some(head),
        })
    }
}
