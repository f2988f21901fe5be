//! The payload of what stays of batches that are removed: a line that names them, then other lines.

use anyhow::Result;
use jiff::Timestamp;

use super::batch::{Payload, Span};
use super::event::{self, Folded};

const FRAME_SIZE: usize = 512 << 10;
const LEVEL: i32 = 6;

/// Lines, compressed as they come.
#[derive(Default)]
pub struct Text {
    pub frames: Vec<u8>,
    rest: Vec<u8>,
    pub count: u64,
}

impl Text {
    pub fn push(&mut self, line: &[u8]) -> Result<()> {
        self.rest.extend_from_slice(line);
        self.rest.push(b'\n');
        self.count += 1;
        if self.rest.len() >= FRAME_SIZE { self.compress() } else { Ok(()) }
    }

    fn compress(&mut self) -> Result<()> {
        if !self.rest.is_empty() {
            self.frames.extend(zstd::bulk::compress(&self.rest, LEVEL)?);
            self.rest.clear();
        }
        Ok(())
    }

    /// The times are those of all the batches that were folded.
    pub fn into_payload(mut self, folded: Folded, span: Span) -> Result<Payload> {
        self.compress()?;
        let mut frames = event::pack(Timestamp::now(), "folded", &folded)?.frames;
        frames.append(&mut self.frames);
        Ok(Payload { frames, span: Span { records: self.count, ..span } })
    }
}
