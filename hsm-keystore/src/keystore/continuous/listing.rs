//! The names of a copy's files, and what follows from the names alone.

use std::collections::{BTreeMap, HashSet};
use std::fmt;

use super::{Destination, Stamp};
use crate::keystore::error::{KeyError, Result};
use crate::keystore::format::Digest;

pub const FAMILY: &str = "kesbox-copy-";
const PREFIX: &str = "kesbox-copy-1.";

/// Names a segment's last file, which is written after its parts. The order is that of history.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Segment {
    /// Of the header, which stays the same while a segment is written.
    pub revision: u64,
    /// It has every write up to this one, and [`short`] of that write's journal entry.
    pub to: u64,
    pub digest: String,
    /// The last write that it takes for granted. `None` for a full segment.
    pub from: Option<u64>,
    pub epoch: u32,
    pub copy: String,
    /// Random.
    pub tag: String,
    pub parts: usize,
}

pub struct Listing {
    pub files: BTreeMap<String, Stamp>,
    /// Oldest first.
    pub segments: Vec<Segment>,
}

/// Of an empty file, which shows that a copy was begun in this place.
pub fn mark_name(copy: impl fmt::Display) -> String {
    format!("{PREFIX}begun.{copy}")
}

pub fn part_name(revision: u64, tag: &str, index: usize) -> String {
    format!("{PREFIX}part.{revision}.{tag}.{index}")
}

pub fn short(digest: Digest) -> String {
    hex::encode(&digest.0[..12])
}

impl Segment {
    /// Its parts, and then its own name.
    pub fn files(&self) -> impl Iterator<Item = String> {
        let parts = (0..self.parts).map(|index| part_name(self.revision, &self.tag, index));
        parts.chain([self.to_string()])
    }

    fn parse(name: &str) -> Option<Self> {
        let fields = Vec::from_iter(name.strip_prefix(PREFIX)?.split('.'));
        let [revision, from, to, digest, epoch, copy, tag, parts] = fields[..] else { return None };
        let segment = Self {
            revision: revision.parse().ok()?,
            to: to.parse().ok()?,
            digest: digest.into(),
            from: from.parse().ok(),
            epoch: epoch.parse().ok()?,
            copy: copy.into(),
            tag: tag.into(),
            parts: parts.parse::<u16>().ok()?.into(),
        };
        let is_hex = |text: &&str| text.bytes().all(|digit| digit.is_ascii_hexdigit());
        ([digest, copy, tag].iter().all(is_hex) && segment.to_string() == name).then_some(segment)
    }
}

impl fmt::Display for Segment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { revision, to, digest, from, epoch, copy, tag, parts } = self;
        let from = from.map_or("full".into(), |from| from.to_string());
        write!(f, "{PREFIX}{revision}.{from}.{to}.{digest}.{epoch}.{copy}.{tag}.{parts}")
    }
}

impl Listing {
    /// Files with other names are not ours, and are left alone.
    pub async fn of(destination: &dyn Destination) -> Result<Self> {
        let files = destination.list().await?;
        if files.keys().any(|name| name.starts_with(FAMILY) && !name.starts_with(PREFIX)) {
            let place = destination.place();
            return Err(KeyError::Copy(format!("the copy in {place} needs a later release")));
        }
        let mut segments = Vec::from_iter(files.keys().filter_map(|name| Segment::parse(name)));
        segments.sort();
        Ok(Self { files, segments })
    }

    /// Leaves out, and names, each segment that claims to be as late as one under a later store key.
    /// Those who were removed can make such a one. `epoch` is the latest that the reader knows.
    pub fn without_forgeries(&self, epoch: u32) -> (Self, Vec<String>) {
        let mut first_revisions = BTreeMap::new();
        for segment in self.segments.iter().filter(|it| it.epoch <= epoch) {
            first_revisions.entry(segment.epoch).or_insert(segment.revision);
        }
        let (forged, segments): (Vec<_>, _) = self.segments.iter().cloned().partition(|it| {
            first_revisions.iter().any(|(epoch, first)| *epoch > it.epoch && *first <= it.revision)
        });
        let name = |it| format!("the copy's file {it} is under a store key that has been replaced");
        (Self { files: self.files.clone(), segments }, forged.iter().map(name).collect())
    }

    /// A step alone proves nothing: it may have been written to a mount point with no mount.
    pub fn is_place_of(&self, copy: &str) -> bool {
        self.files.contains_key(&mark_name(copy)) || self.fulls().any(|full| full.copy == copy)
    }

    /// The newest full segment that has all its files.
    pub fn base(&self) -> Option<&Segment> {
        self.fulls().rfind(|full| self.is_whole(full))
    }

    pub fn fulls(&self) -> impl DoubleEndedIterator<Item = &Segment> {
        self.segments.iter().filter(|segment| segment.from.is_none())
    }

    /// The steps that may hold something which `base` does not.
    pub fn steps_on<'a>(&'a self, base: &'a Segment) -> impl Iterator<Item = &'a Segment> {
        self.segments.iter().filter(|it| it.from.is_some() && it.revision >= base.revision)
    }

    /// The last write up to which nothing is missing.
    pub fn reach(&self, base: &Segment) -> u64 {
        let steps = self.steps_on(base).filter(|step| self.is_whole(step));
        let mut spans = Vec::from_iter(steps.map(|step| (step.from, step.to)));
        spans.sort();
        let extend =
            |reach: u64, (from, to)| if from <= Some(reach) { reach.max(to) } else { reach };
        spans.into_iter().fold(base.to, extend)
    }

    pub fn stamps(&self, segment: &Segment) -> Vec<Stamp> {
        segment.files().filter_map(|name| self.files.get(&name).copied()).collect()
    }

    /// The files that `base` replaces. Segments go before their parts, so none looks damaged.
    pub fn replaced_by(&self, base: &Segment) -> Vec<String> {
        let is_replaced =
            |it: &&Segment| it.revision < base.revision || (it.from.is_none() && *it < base);
        let replaced = Vec::from_iter(self.segments.iter().filter(is_replaced));
        let tags: HashSet<_> = replaced.iter().map(|segment| &*segment.tag).collect();
        // A part under a later header may belong to a segment that is still being written.
        let is_spent = |name: &str| {
            let mut fields = name.strip_prefix(PREFIX)?.strip_prefix("part.")?.split('.');
            let (revision, tag): (u64, _) = (fields.next()?.parse().ok()?, fields.next()?);
            Some(revision < base.revision || tags.contains(tag))
        };
        let parts = self.files.keys().filter(|name| is_spent(name) == Some(true)).cloned();
        replaced.iter().map(ToString::to_string).chain(parts).collect()
    }

    fn is_whole(&self, segment: &Segment) -> bool {
        segment.files().all(|name| self.files.contains_key(&name))
    }
}
