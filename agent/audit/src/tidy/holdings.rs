//! Estimating how much of the requests' chain each identity holds, from a sample of its frames.

use std::collections::{BTreeMap, HashMap, HashSet};

use anyhow::Result;
use zstd::bulk::Decompressor;

use crate::format::{Chain, frames};
use crate::read::entry::identity_in;
use crate::read::source::Source;
use crate::read::walk::Walk;

/// From each segment, at even steps through its bytes.
const SAMPLES: u64 = 32;

/// Bytes on disk by identity.
type Shares = HashMap<Vec<u8>, u64>;

/// The shares in each segment, by its first batch and size.
#[derive(Default)]
pub struct Holdings(BTreeMap<(u64, u64), Shares>);

impl Holdings {
    /// The largest holders: as many as must go for all others to fit into `room`.
    pub fn noisy(
        &mut self,
        source: &Source,
        segments: &[(u64, u64)],
        room: u64,
    ) -> HashSet<Vec<u8>> {
        self.0.retain(|segment, _| segments.contains(segment));
        let mut totals = HashMap::<&[u8], u64>::new();
        for &(first, size) in segments {
            self.0.entry((first, size)).or_insert_with(|| {
                let mut shares = Shares::new();
                // Folding meets the same damage, and reports it.
                let _ = sample(&source.only(Chain::Requests, first..=first), size, &mut shares);
                shares
            });
        }
        for (identity, bytes) in self.0.values().flatten() {
            *totals.entry(identity).or_default() += bytes;
        }
        let mut holders = Vec::from_iter(totals.into_iter().map(|(who, bytes)| (bytes, who)));
        holders.sort_unstable();
        let mut held = 0;
        holders.retain(|(bytes, _)| {
            held += bytes;
            held > room
        });
        holders.into_iter().map(|(_, identity)| identity.to_vec()).collect()
    }
}

fn sample(segment: &Source, size: u64, shares: &mut Shares) -> Result<()> {
    let (mut walk, mut zstd) = (Walk::new(segment, Chain::Requests), Decompressor::new()?);
    let step = size.div_ceil(SAMPLES).max(1);
    let marks_before = |offset: u64| (offset + step / 2) / step;
    let mut marks = 0;
    while let Some(header) = walk.next_batch()? {
        let end = walk.offsets().unwrap_or_default().end;
        if marks_before(end) == marks {
            continue;
        }
        walk.load(&header)?;
        let mut rest = &walk.frames[..];
        while !rest.is_empty() {
            let frame = frames::take(&mut rest)?;
            let passed = marks_before(end - rest.len() as u64) - marks;
            let mut lengths = Shares::new();
            if passed > 0 {
                frames::for_each_line(&mut zstd, frame, |line| {
                    let identity = identity_in(line).map(<[u8]>::to_vec);
                    identity
                        .into_iter()
                        .for_each(|it| *lengths.entry(it).or_default() += line.len() as u64);
                    Ok(())
                })?;
            }
            // The marks in a header, an index or a notice go to the lines that follow it.
            let all: u64 = lengths.values().sum();
            marks += if all > 0 { passed } else { 0 };
            for (identity, length) in lengths {
                *shares.entry(identity).or_default() += passed * step * length / all;
            }
        }
        marks = marks_before(end);
    }
    Ok(())
}
