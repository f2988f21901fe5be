//! Lines other than requests. Like those, each is harmless on a terminal and starts with its time.

use anyhow::{Result, ensure};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::batch::{Payload, SIZE_LIMIT, Span};
use super::{Chain, Head};
use kesbox_base::inert::inert_json;

/// Faster levels save little time on lines as alike as ours, and cost much space.
pub const COMPRESSION_LEVEL: i32 = 1;

/// Says that the budget has removed a chain's batches before `first_kept`.
#[derive(Serialize, Deserialize)]
pub struct Pruned {
    pub chain: Chain,
    pub first_kept: u64,
    pub removed_bytes: u64,
    pub budget_bytes: u64,
}

/// The first frame of counts or carried lines: the removed batches that they come from.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Folded {
    pub first_batch: u64,
    pub last_batch: u64,
}

/// Says that the changes up to `last` have been removed, since a verified export holds them.
#[derive(Serialize, Deserialize)]
pub struct Archived {
    pub last: Head,
    pub uid: u32,
}

/// Times are of one width, so that their text sorts as they do.
pub fn format_time(time: Timestamp) -> String {
    format!("{time:.6}")
}

/// Appends a line with the fields of `body`, which must serialise as an object.
pub fn write_line(out: &mut Vec<u8>, time: Timestamp, event: &str, body: &impl Serialize) {
    #[derive(Serialize)]
    struct Line<'a, T> {
        time: String,
        event: &'a str,
        #[serde(flatten)]
        body: T,
    }
    write_json(out, &Line { time: format_time(time), event, body });
    out.push(b'\n');
}

/// Events that are yet to be compressed.
#[derive(Clone, Default)]
pub struct Lines {
    pub text: Vec<u8>,
    span: Span,
}

impl Lines {
    pub fn of(time: Timestamp, event: &str, body: &impl Serialize) -> Result<Self> {
        let mut text = Vec::new();
        write_line(&mut text, time, event, body);
        ensure!(text.len() <= SIZE_LIMIT / 2, "a record of {} bytes is too large", text.len());
        Ok(Self { text, span: Span::one(time.as_microsecond()) })
    }

    pub fn append(&mut self, more: &Self) {
        self.text.extend_from_slice(&more.text);
        self.span.merge(more.span);
    }

    pub fn compress(&self) -> Result<Payload> {
        Ok(Payload {
            frames: zstd::bulk::compress(&self.text, COMPRESSION_LEVEL)?,
            span: self.span,
        })
    }
}

/// One event, compressed.
pub fn pack(time: Timestamp, event: &str, body: &impl Serialize) -> Result<Payload> {
    Lines::of(time, event, body)?.compress()
}

/// Appends JSON in which no character can steer a terminal or reorder the text around it.
pub fn write_json(out: &mut Vec<u8>, value: &(impl Serialize + ?Sized)) {
    let json = serde_json::to_string(value).expect("records are maps with string keys");
    out.extend_from_slice(inert_json(&json).as_bytes());
}
