//! What the agent and the worker say to each other: numbered messages in length-prefixed frames.
//!
//! Frames carry secrets, so each lives in one buffer that never grows and is wiped when dropped.

use std::io;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc::UnboundedReceiver;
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

pub async fn read<T: DeserializeOwned>(
    socket: &mut (impl AsyncRead + Unpin),
) -> io::Result<(u64, T)> {
    let len = socket.read_u32().await? as usize;
    if len > MAX_FRAME_LEN {
        return Err(io::Error::other("an oversized message arrived"));
    }
    let mut frame = Zeroizing::new(vec![0; len]);
    socket.read_exact(&mut frame).await?;
    postcard::from_bytes(&frame).map_err(|_| io::Error::other("a malformed message arrived"))
}

/// Writes frames until the queue or the socket closes.
pub async fn write_all(
    socket: &mut (impl AsyncWrite + Unpin),
    mut frames: UnboundedReceiver<Bytes>,
) -> io::Result<()> {
    while let Some(frame) = frames.recv().await {
        socket.write_all(&frame).await?;
    }
    Ok(())
}
