//! HTTP/2 frame by frame, for what no well-behaved client library would send.

use std::io::{Read, Result, Write};

use kesbox_harness::{Credentials, Node, PATIENCE, Protocol};

use crate::limits::{Stream, connect_for};

pub const DATA: u8 = 0;
pub const HEADERS: u8 = 1;
pub const RESET: u8 = 3;
pub const GO_AWAY: u8 = 7;
pub const SETTINGS: u8 = 4;
const END_STREAM: u8 = 1;
const END_HEADERS: u8 = 4;
const CANCEL: u32 = 8;

/// A connection that never widens a flow-control window.
pub struct Frames {
    pub stream: Stream,
    queued: Vec<u8>,
    next_id: u32,
}

pub struct Frame {
    pub kind: u8,
    pub ends_stream: bool,
    pub payload: Vec<u8>,
}

impl Frames {
    pub fn connect(node: &Node, caller: &Credentials) -> Self {
        let stream = connect_for(node, caller, Protocol::Http2);
        stream.sock.set_write_timeout(Some(PATIENCE)).unwrap();
        stream.sock.set_nodelay(true).unwrap();
        let queued = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".to_vec();
        let mut frames = Self { stream, queued, next_id: 1 };
        frames.queue(SETTINGS, 0, 0, &[]);
        frames.send().unwrap();
        frames
    }

    /// Queues a request with no body, and returns its stream's number.
    pub fn request(&mut self, method: &str, path: &str) -> u32 {
        self.headers(END_STREAM, method, path, 0)
    }

    /// Queues a request with many small headers, whose body never comes.
    pub fn unfinished_request(&mut self, method: &str, path: &str, headers: usize) -> u32 {
        self.headers(0, method, path, headers)
    }

    pub fn reset(&mut self, id: u32) {
        self.queue(RESET, 0, id, &CANCEL.to_be_bytes());
    }

    pub fn send(&mut self) -> Result<()> {
        self.stream.write_all(&std::mem::take(&mut self.queued))?;
        self.stream.flush()
    }

    pub fn receive(&mut self) -> Result<Frame> {
        let mut head = [0; 9];
        self.stream.read_exact(&mut head)?;
        let mut payload = vec![0; u32::from_be_bytes([0, head[0], head[1], head[2]]) as usize];
        self.stream.read_exact(&mut payload)?;
        let kind = head[3];
        Ok(Frame { kind, ends_stream: kind <= HEADERS && head[4] & END_STREAM != 0, payload })
    }

    fn headers(&mut self, flags: u8, method: &str, path: &str, extra: usize) -> u32 {
        let mut block = Vec::new();
        for (name, value) in [(":method", method), (":scheme", "https"), (":path", path)] {
            push_field(&mut block, name, value);
        }
        (0..extra).for_each(|number| push_field(&mut block, &format!("x{number}"), ""));
        let id = self.next_id;
        self.next_id += 2;
        self.queue(HEADERS, flags | END_HEADERS, id, &block);
        id
    }

    fn queue(&mut self, kind: u8, flags: u8, id: u32, payload: &[u8]) {
        self.queued.extend(&(payload.len() as u32).to_be_bytes()[1..]);
        self.queued.extend([kind, flags].iter().chain(&id.to_be_bytes()).chain(payload));
    }
}

/// HPACK's literal field without indexing (RFC 7541, 6.2.2).
fn push_field(block: &mut Vec<u8>, name: &str, value: &str) {
    block.push(0);
    for text in [name, value] {
        block.push(text.len().min(127) as u8);
        if let Some(mut rest) = text.len().checked_sub(127) {
            while rest >= 128 {
                block.push(rest as u8 | 128);
                rest >>= 7;
            }
            block.push(rest as u8);
        }
        block.extend(text.as_bytes());
    }
}
