//! The lines of one chain.

use std::io::Cursor;
use std::ops::{Range, RangeInclusive};

use anyhow::{Context, Result, bail, ensure};
use zstd::bulk::Decompressor;
use zstd::zstd_safe::{find_frame_compressed_size, get_frame_content_size};

use super::walk::Walk;
use crate::format::batch::SIZE_LIMIT;

/// A batch holds each core's lines in a run. They are put in order of time this much at once.
const WINDOW: usize = 1 << 20;
/// Every line starts with this much: `{"time":"2027-01-02T03:04:05.678901Z`.
const TIME_PREFIX: usize = 36;

pub struct Lines {
    pub walk: Walk,
    /// Batches wholly outside these times, in microseconds, are passed over.
    pub period: RangeInclusive<i64>,
    frames: Vec<u8>,
    /// Where the frames that have not been decompressed start.
    next_frame: usize,
    decompressor: Decompressor<'static>,
    text: Vec<u8>,
    /// The lines left in `text`, last first.
    lines: Vec<Range<usize>>,
}

impl Lines {
    pub fn new(walk: Walk) -> Result<Self> {
        Ok(Self {
            walk,
            period: i64::MIN..=i64::MAX,
            frames: Vec::new(),
            next_frame: 0,
            decompressor: Decompressor::new()?,
            text: Vec::new(),
            lines: Vec::new(),
        })
    }

    /// Reads on until there is a line to take, or none is left.
    pub fn fill(&mut self) -> Result<()> {
        while self.lines.is_empty() {
            if self.next_frame < self.frames.len() {
                self.decompress().with_context(|| self.walk.place())?;
                continue;
            }
            let Some(header) = self.walk.next_batch()? else { break };
            let (since, until) = (*self.period.start(), *self.period.end());
            if header.span.latest >= since && header.span.earliest <= until {
                self.walk.load(&header)?;
                std::mem::swap(&mut self.frames, &mut self.walk.frames);
                self.next_frame = 0;
            }
        }
        Ok(())
    }

    /// Text that sorts as the next line's time does.
    pub fn next_time(&self) -> Option<&[u8]> {
        self.lines.last().map(|line| time_of(&self.text, line))
    }

    /// The next line, and the walk that can say where it is from.
    pub fn take(&mut self) -> Option<(&[u8], &Walk)> {
        self.lines.pop().map(|line| (&self.text[line], &self.walk))
    }

    fn decompress(&mut self) -> Result<()> {
        self.text.clear();
        while self.text.len() < WINDOW && self.next_frame < self.frames.len() {
            let rest = &self.frames[self.next_frame..];
            let sizes = (find_frame_compressed_size(rest), get_frame_content_size(rest));
            let (Ok(packed), Ok(Some(size))) = sizes else {
                bail!("a batch's records are not in zstd frames of known size");
            };
            ensure!(size <= SIZE_LIMIT as u64, "a frame is over the limit of {SIZE_LIMIT} bytes");
            self.text.reserve(size as usize);
            let end = self.text.len() as u64;
            let mut out = Cursor::new(&mut self.text);
            out.set_position(end);
            self.decompressor.decompress_to_buffer(&rest[..packed], &mut out)?;
            self.next_frame += packed;
        }
        ensure!(self.text.ends_with(b"\n"), "a batch's last record is not whole");

        let mut start = 0;
        for end in memchr::memchr_iter(b'\n', &self.text) {
            ensure!(end - start >= TIME_PREFIX, "a record has no time");
            self.lines.push(start..end);
            start = end + 1;
        }
        self.lines.sort_by_key(|line| time_of(&self.text, line));
        self.lines.reverse();
        Ok(())
    }
}

fn time_of<'a>(text: &'a [u8], line: &Range<usize>) -> &'a [u8] {
    &text[line.start..line.start + TIME_PREFIX]
}
