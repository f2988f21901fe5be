//! The payload of what stays of batches that are removed: a line that names them, then other lines.

use std::collections::HashMap;

use anyhow::Result;
use jiff::Timestamp;
use sha2::{Digest, Sha256};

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

/// Of each identity's carried lines. Its counts name that, and give way to no other lines.
#[derive(Default)]
pub struct Digests(HashMap<Vec<u8>, Sha256>);

impl Digests {
    pub fn add(&mut self, identity: &[u8], line: &[u8]) {
        self.0.entry(identity.to_vec()).or_default().update([line, b"\n"].concat());
    }

    pub fn of(&self, identity: &[u8]) -> Option<String> {
        self.0.get(identity).map(|lines| hex::encode(lines.clone().finalize()))
    }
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
