//! Keeping small batches at a small cost.
//!
//! A lone record must reach the disk at once, in a batch that is twenty times its share of a larger
//! one. Such a *loose* batch holds its text uncompressed, so its text and times decide all its
//! bytes. A pack keeps only those, for many batches, and unpacking gives back the same hashes.
//! Checkpoints, cursors and copies that name those batches therefore stay good.

use anyhow::{Context, Result, ensure};
use bytes::{Buf, BufMut};

use super::Head;
use super::batch::{Header, Kind, Payload, Span};

/// A batch with more text than this is cheap enough as it is.
const LOOSE_LIMIT: usize = 16 << 10;
const TEXT_LIMIT: usize = 1 << 20;
const LEVEL: i32 = 9;
/// A zstd frame's magic number, and the flags for one segment with its size in four bytes.
const PLAIN_FRAME: &[u8; 5] = b"\x28\xb5\x2f\xfd\xa0";
const PLAIN_OVERHEAD: usize = PLAIN_FRAME.len() + 4 + 3;
const SKIPPED_FRAME: u32 = 0x184d_2a5a;

/// A batch's length of text, its records, and its earliest and latest time, each as a step from
/// the time before.
type Row = (usize, u64, i64, i64);

/// The same records for a loose batch, if they are few enough.
pub fn loosen(payload: &Payload) -> Option<Payload> {
    let text = zstd::bulk::decompress(&payload.frames, LOOSE_LIMIT).ok()?;
    (text.len() <= LOOSE_LIMIT).then(|| Payload { frames: plain_frame(&text), span: payload.span })
}

/// The text of a batch, if it is a loose one.
pub fn loose_text<'a>(header: &Header, frames: &'a [u8]) -> Option<&'a [u8]> {
    let text = frames.get(PLAIN_OVERHEAD..).filter(|text| text.len() <= LOOSE_LIMIT)?;
    (header.kind == Kind::Records && plain_frame(text) == frames).then_some(text)
}

fn plain_frame(text: &[u8]) -> Vec<u8> {
    let mut frame = PLAIN_FRAME.to_vec();
    frame.put_u32_le(text.len() as u32);
    // The last block, and a raw one.
    frame.put_uint_le((text.len() as u64) << 3 | 1, 3);
    frame.put_slice(text);
    frame
}

/// Gathers consecutive loose batches.
#[derive(Default)]
pub struct Packer {
    /// The first batch and the last.
    ends: Option<(Header, Header)>,
    rows: Vec<Row>,
    text: Vec<u8>,
    span: Span,
}

impl Packer {
    pub fn is_full(&self) -> bool {
        self.text.len() + LOOSE_LIMIT > TEXT_LIMIT
    }

    pub fn add(&mut self, header: &Header, text: &[u8]) {
        let Span { records, earliest, latest } = header.span;
        let before = self.ends.map_or(0, |(_, last)| last.span.latest);
        let steps = (earliest.wrapping_sub(before), latest.wrapping_sub(earliest));
        self.rows.push((text.len(), records, steps.0, steps.1));
        self.text.extend_from_slice(text);
        self.span.merge(header.span);
        self.ends = Some((self.ends.map_or(*header, |(first, _)| first), *header));
    }

    /// The bytes of the pack, which are none without a batch. The next pack starts empty.
    pub fn finish(&mut self) -> Result<Vec<u8>> {
        let Self { ends, rows, text, span } = std::mem::take(self);
        let Some((first, last)) = ends else { return Ok(Vec::new()) };
        let index = zstd::bulk::compress(&serde_json::to_vec(&rows)?, LEVEL)?;
        let mut frames = Vec::new();
        frames.put_u32_le(SKIPPED_FRAME);
        frames.put_u32_le((size_of::<Head>() + index.len()) as u32);
        frames.put_u64_le(last.head.batch);
        frames.put_slice(&last.head.hash);
        frames.put_slice(&index);
        frames.put_slice(&zstd::bulk::compress(&text, LEVEL)?);

        let payload = Payload { frames, span };
        let header = Header::new(first.log, first.chain, Kind::Pack, first.previous, &payload);
        // The batches are about to be deleted.
        Pack::read(&header, &payload.frames)?.unpack()?;
        Ok([&header.encode()[..], &payload.frames].concat())
    }
}

pub struct Pack<'a> {
    header: &'a Header,
    /// The last batch that it says it holds.
    pub last: Head,
    index: &'a [u8],
    text: &'a [u8],
}

impl<'a> Pack<'a> {
    pub fn read(header: &'a Header, mut frames: &'a [u8]) -> Result<Self> {
        let mut parse = || {
            frames.try_get_u32_le().ok().filter(|magic| *magic == SKIPPED_FRAME)?;
            let length = frames.try_get_u32_le().ok()? as usize;
            let (mut skipped, text) = frames.split_at_checked(length)?;
            let batch = skipped.try_get_u64_le().ok()?;
            let (&hash, index) = skipped.split_first_chunk()?;
            let is_in_range = (header.first_batch()..u64::MAX - 1).contains(&batch);
            is_in_range.then_some(Self { header, last: Head { batch, hash }, index, text })
        };
        parse().context("a pack has no index")
    }

    /// The batches as they were written. All that the pack says of itself is checked against them.
    pub fn unpack(&self) -> Result<Vec<(Header, Vec<u8>)>> {
        const CHANGED: &str = "a pack does not hold the batches that it names";
        let rows: Vec<Row> =
            serde_json::from_slice(&zstd::bulk::decompress(self.index, TEXT_LIMIT)?)?;
        let text = zstd::bulk::decompress(self.text, TEXT_LIMIT)?;
        let Header { log, chain, mut previous, .. } = *self.header;
        ensure!(rows.len() as u64 == self.last.batch - previous.batch, CHANGED);

        let (mut rest, mut all, mut time) = (&text[..], Span::default(), 0_i64);
        let mut batches = Vec::with_capacity(rows.len());
        for (length, records, to_earliest, to_latest) in rows {
            let earliest = time.wrapping_add(to_earliest);
            time = earliest.wrapping_add(to_latest);
            let span = Span { records: u32::try_from(records)?.into(), earliest, latest: time };
            let frames = plain_frame(rest.split_off(..length).context(CHANGED)?);
            let payload = Payload { frames, span };
            let header = Header::new(log, chain, Kind::Records, previous, &payload);
            previous = header.head;
            all.merge(span);
            batches.push((header, payload.frames));
        }
        ensure!(rest.is_empty() && previous == self.last && all == self.header.span, CHANGED);
        Ok(batches)
    }
}
