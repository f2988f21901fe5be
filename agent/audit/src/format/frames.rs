//! The zstd frames of a batch, each of which holds whole lines.

use std::io::Cursor;

use anyhow::{Result, anyhow, bail, ensure};
use serde::de::DeserializeOwned;
use zstd::bulk::Decompressor;
use zstd::zstd_safe::{find_frame_compressed_size, get_frame_content_size};

use super::batch::SIZE_LIMIT;

/// The most text that a checkpoint, a notice or an export's opening may be.
const NOTICE_LIMIT: usize = 64 << 10;

/// Takes the first frame off `frames`.
pub fn take<'a>(frames: &mut &'a [u8]) -> Result<&'a [u8]> {
    let size = find_frame_compressed_size(frames).ok();
    size.and_then(|size| frames.split_off(..size))
        .ok_or_else(|| anyhow!("a batch's records are not in zstd frames"))
}

/// Parses a frame that is a single line.
pub fn parse<T: DeserializeOwned>(frame: &[u8]) -> Result<T> {
    Ok(serde_json::from_slice(&zstd::bulk::decompress(frame, NOTICE_LIMIT)?)?)
}

/// Appends a frame's text. A frame that zstd skips has none.
pub fn decompress(with: &mut Decompressor, frame: &[u8], text: &mut Vec<u8>) -> Result<()> {
    let Ok(Some(size)) = get_frame_content_size(frame) else {
        bail!("a batch's records are not in zstd frames of known size");
    };
    ensure!(size <= SIZE_LIMIT as u64, "a frame is over the limit of {SIZE_LIMIT} bytes");
    text.reserve(size as usize);
    let end = text.len() as u64;
    let mut out = Cursor::new(text);
    out.set_position(end);
    with.decompress_to_buffer(frame, &mut out)?;
    Ok(())
}

/// Visits each line, without its newline.
pub fn for_each_line(
    with: &mut Decompressor,
    mut frames: &[u8],
    mut visit: impl FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    let mut text = Vec::new();
    while !frames.is_empty() {
        text.clear();
        decompress(with, take(&mut frames)?, &mut text)?;
        let mut start = 0;
        for end in memchr::memchr_iter(b'\n', &text) {
            visit(&text[start..end])?;
            start = end + 1;
        }
    }
    Ok(())
}
