//! The lines of one chain, or of what is left of its pruned batches.

use std::collections::VecDeque;
use std::ops::{Range, RangeInclusive};

use anyhow::{Context, Result, ensure};
use zstd::bulk::Decompressor;

use super::entry::identity_in;
use super::export::next_after;
use super::survey::Remnant;
use super::walk::{Place, Walk};
use crate::format::batch::HEADER_SIZE;
use crate::format::remnant::Digests;
use crate::format::{Head, frames};

/// A batch holds each core's lines in a run. They are put in order of time this much at once.
const WINDOW: usize = 1 << 20;
/// Every line starts with its time: `{"time":"2027-01-02T03:04:05.678901Z`.
pub(super) const TIME: Range<usize> = 9..36;

pub struct Lines {
    pub supply: Supply,
    frames: Vec<u8>,
    /// Where the frames that have not been decompressed start.
    next_frame: usize,
    decompressor: Decompressor<'static>,
    text: Vec<u8>,
    /// The lines left in `text`, last first.
    lines: Vec<Range<usize>>,
}

pub enum Supply {
    Batches(Box<Batches>),
    Remnants { rest: VecDeque<Remnant>, current: Option<Repeats> },
}

/// A stretch of a chain.
pub struct Batches {
    pub walk: Walk,
    /// The last batch that has been read, or passed over.
    pub after: Head,
    /// Where that batch is in its file.
    pub offset: u64,
    /// Batches wholly outside these times, in microseconds, are passed over.
    pub period: RangeInclusive<i64>,
    /// No batch is begun once this many bytes have been read.
    pub allowance: usize,
}

/// What of a remnant other lines tell already.
pub struct Repeats {
    place: Place,
    carried: Digests,
}

impl Batches {
    pub fn all(walk: Walk) -> Self {
        let (after, period) = (Head::default(), i64::MIN..=i64::MAX);
        Self { walk, after, offset: 0, period, allowance: usize::MAX }
    }

    fn load_next(&mut self, frames: &mut Vec<u8>) -> Result<bool> {
        while self.allowance > 0
            && let Some(header) = next_after(self.after, &mut self.walk)?
        {
            (self.after, self.offset) =
                (header.head, self.walk.offsets().unwrap_or_default().start);
            let (since, until) = (*self.period.start(), *self.period.end());
            if !header.is_remnant() && header.span.latest >= since && header.span.earliest <= until
            {
                self.walk.load(&header)?;
                std::mem::swap(frames, &mut self.walk.frames);
                self.allowance = self.allowance.saturating_sub(HEADER_SIZE + frames.len());
                return Ok(true);
            }
        }
        Ok(false)
    }
}

impl Lines {
    pub fn of_batches(batches: Batches) -> Result<Self> {
        Self::new(Supply::Batches(batches.into()))
    }

    pub fn of_remnants(remnants: impl IntoIterator<Item = Remnant>) -> Result<Self> {
        Self::new(Supply::Remnants { rest: remnants.into_iter().collect(), current: None })
    }

    /// Reads on until there is a line to take, or none is left.
    pub fn fill(&mut self) -> Result<()> {
        while self.lines.is_empty() {
            if self.next_frame < self.frames.len() {
                self.decompress().with_context(|| self.supply.place())?;
            } else if !self.load_next()? {
                break;
            }
        }
        Ok(())
    }

    /// Text that sorts as the next line's time does.
    pub fn next_time(&self) -> Option<&[u8]> {
        self.lines.last().map(|line| &self.text[line.clone()][TIME])
    }

    /// The next line, and the supply that can say where it is from.
    pub fn take(&mut self) -> Option<(&[u8], &Supply)> {
        self.lines.pop().map(|line| (&self.text[line], &self.supply))
    }

    fn new(supply: Supply) -> Result<Self> {
        let (frames, text, lines) = Default::default();
        Ok(Self { supply, frames, next_frame: 0, decompressor: Decompressor::new()?, text, lines })
    }

    fn load_next(&mut self) -> Result<bool> {
        self.frames.clear();
        self.next_frame = 0;
        let (rest, current) = match &mut self.supply {
            Supply::Batches(batches) => return batches.load_next(&mut self.frames),
            Supply::Remnants { rest, current } => (rest, current),
        };
        let Some(Remnant { place, carried, .. }) = rest.pop_front() else {
            return Ok(false);
        };
        let mut digests = Digests::default();
        if let Some(carried) = carried {
            carried.load(&mut self.frames)?;
            frames::for_each_line(&mut self.decompressor, &self.frames, |line| {
                identity_in(line).into_iter().for_each(|identity| digests.add(identity, line));
                Ok(())
            })?;
        }
        place.load(&mut self.frames)?;
        // The first frame only says which batches these were.
        self.next_frame = frames::take(&mut &self.frames[..])?.len();
        *current = Some(Repeats { place, carried: digests });
        Ok(true)
    }

    fn decompress(&mut self) -> Result<()> {
        self.text.clear();
        while self.text.len() < WINDOW && self.next_frame < self.frames.len() {
            let frame = frames::take(&mut &self.frames[self.next_frame..])?;
            frames::decompress(&mut self.decompressor, frame, &mut self.text)?;
            self.next_frame += frame.len();
        }
        ensure!(self.text.ends_with(b"\n"), "a batch's last record is not whole");

        let mut start = 0;
        for end in memchr::memchr_iter(b'\n', &self.text) {
            ensure!(end - start >= TIME.end, "a record has no time");
            self.lines.push(start..end);
            start = end + 1;
        }
        if let Supply::Remnants { current: Some(repeats), .. } = &self.supply {
            self.lines.retain(|line| !repeats.include(&self.text[line.clone()]));
        }
        self.lines.sort_by_key(|line| &self.text[line.clone()][TIME]);
        self.lines.reverse();
        Ok(())
    }
}

impl Supply {
    pub fn place(&self) -> String {
        match self {
            Self::Batches(batches) => batches.walk.place(),
            Self::Remnants { current, .. } => {
                current.iter().map(|it| it.place.to_string()).collect()
            }
        }
    }
}

impl Repeats {
    fn include(&self, line: &[u8]) -> bool {
        let digest = identity_in(line).and_then(|identity| self.carried.of(identity));
        digest.is_some_and(|digest| line.ends_with(format!(r#""{digest}"}}"#).as_bytes()))
    }
}
