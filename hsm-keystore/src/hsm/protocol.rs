//! What the agent and the worker say to each other: numbered messages in length-prefixed frames.
//!
//! Frames carry secrets, so each lives in one buffer that never grows and is wiped when dropped.

use std::io;
use std::ops::Range;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use super::error::Fault;
use super::record::Binding;
use super::{Mechanism, Wrapped};

/// Raise this with any change to the messages. systemd may pair an old agent with a new worker.
pub const VERSION: u32 = 4;
const MAX_FRAME_LEN: usize = 64 << 10;

pub type Bytes = Zeroizing<Vec<u8>>;
pub type Reply = Result<Bytes, Fault>;

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Stays first and unchanged in every version.
    Hello {
        version: u32,
    },
    /// Loads the module and finds the token, which costs no PIN attempt.
    FindToken {
        key: String,
        mechanism: Mechanism,
        is_exportable: bool,
    },
    /// Once in a worker's life. Replies with a ticket for the next worker.
    LogIn {
        ticket: Bytes,
    },
    /// Replies with one byte: whether the wrapping key is new.
    CreateKeys,
    /// Replies with a record that the token has opened again.
    Wrap {
        secret: Bytes,
        binding: Binding,
    },
    Unwrap {
        wrapped: Wrapped,
        binding: Binding,
    },
    SignCheckpoint {
        digest: [u8; 32],
    },
    CheckpointPublicKey,
    /// Replies with a `Capabilities` in postcard.
    Capabilities,
}

pub fn frame(id: u64, message: &impl Serialize) -> Bytes {
    let message = (id, message);
    let size = postcard::ser_flavors::Size::default();
    let len = postcard::serialize_with_flavor(&message, size).expect("messages always encode");
    let mut frame = Zeroizing::new(vec![0; 4 + len]);
    frame[..4].copy_from_slice(&(len as u32).to_be_bytes());
    postcard::to_slice(&message, &mut frame[4..]).expect("the buffer was measured for it");
    frame
}

/// What has arrived on a socket. One read takes all the frames that are waiting there.
pub struct Inbox {
    buffer: Bytes,
    unread: Range<usize>,
}

impl Inbox {
    pub fn new() -> Self {
        Self { buffer: vec![0; 4 + MAX_FRAME_LEN].into(), unread: 0..0 }
    }

    /// Where the next read goes. Call it when [`Inbox::take`] has no more.
    pub fn room(&mut self) -> &mut [u8] {
        if let Range { start: start @ 1.., end } = self.unread {
            self.buffer.copy_within(start..end, 0);
            self.buffer[end - start..end].fill(0);
            self.unread = 0..end - start;
        }
        &mut self.buffer[self.unread.end..]
    }

    /// Takes the outcome of that read.
    pub fn filled(&mut self, count: usize) -> io::Result<()> {
        self.unread.end += count;
        if count == 0 { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(()) }
    }

    /// `None` until a whole frame is there.
    pub fn take<T: DeserializeOwned>(&mut self) -> io::Result<Option<(u64, T)>> {
        let Some((len, rest)) = self.buffer[self.unread.clone()].split_first_chunk() else {
            return Ok(None);
        };
        let len = u32::from_be_bytes(*len) as usize;
        if len > MAX_FRAME_LEN {
            return Err(io::Error::other("an oversized message arrived"));
        }
        let Some(frame) = rest.get(..len) else { return Ok(None) };
        self.unread.start += 4 + len;
        postcard::from_bytes(frame)
            .map(Some)
            .map_err(|_| io::Error::other("a malformed message arrived"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_arrive_whole_however_they_are_cut_and_leave_no_trace() {
        let messages = [1, 0, 300, MAX_FRAME_LEN - 8, 2].map(|len| vec![7_u8; len]);
        let sent = Vec::from_iter(messages.iter().flat_map(|it| frame(1, it).to_vec()));
        for step in [1, 3, 1000, usize::MAX] {
            let (mut inbox, mut rest, mut got) = (Inbox::new(), &sent[..], Vec::<Vec<u8>>::new());
            while !rest.is_empty() {
                let count =
                    io::Read::read(&mut &rest[..step.min(rest.len())], inbox.room()).unwrap();
                inbox.filled(count).unwrap();
                rest = &rest[count..];
                got.extend(std::iter::from_fn(|| inbox.take().unwrap()).map(|(_, it)| it));
            }
            assert!(got == messages && inbox.room().iter().all(|byte| *byte == 0), "{step}");
        }
    }
}
