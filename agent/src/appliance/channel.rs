//! A conversation of JSON messages and byte streams, in which a failure can take any turn.
//!
//! A frame is a tag, a 32-bit big-endian length and that many bytes.

use std::io::{self, Read, Write};

use anyhow::{Context, Result, bail, ensure};
use kesbox_policy::{MAX_ARCHIVE_SIZE, UnverifiedBundle};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::files::MIB;
use crate::inert::Inert;

const MESSAGE: u8 = b'M';
/// Part of a stream. An empty one ends it, so a stream that was cut short is never taken as whole.
const DATA: u8 = b'D';
const FAILURE: u8 = b'F';

const FRAME_LIMIT: u64 = 4 * MIB;
const CHUNK: u64 = 256 << 10;

pub struct Channel(Box<dyn Transport>);

/// The other side's own account of why it stopped, as opposed to a broken connection.
#[derive(Debug, thiserror::Error)]
#[error("{}", .0.lines().map(|line| Inert(line).to_string()).collect::<Vec<_>>().join("\n"))]
pub struct Refusal(pub String);

trait Transport: Read + Write + Send {}

impl<T: Read + Write + Send> Transport for T {}

impl Channel {
    pub fn new(transport: impl Read + Write + Send + 'static) -> Self {
        Self(Box::new(transport))
    }

    pub fn send(&mut self, message: &impl Serialize) -> Result<()> {
        self.write_frame(MESSAGE, &serde_json::to_vec(message)?)
    }

    pub fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        serde_json::from_slice(&self.read_frame(MESSAGE)?).map_err(|error| {
            anyhow::anyhow!(
                "cannot read a message; use kesbox of the appliance's release: {}",
                Inert(error)
            )
        })
    }

    pub fn send_stream(&mut self, mut source: impl Read) -> Result<()> {
        let mut chunk = Vec::new();
        loop {
            chunk.clear();
            source.by_ref().take(CHUNK).read_to_end(&mut chunk)?;
            self.write_frame(DATA, &chunk)?;
            if chunk.is_empty() {
                return Ok(());
            }
        }
    }

    /// Refuses a stream of more than `limit` bytes.
    pub fn receive_stream(&mut self, mut sink: impl Write, limit: u64) -> Result<()> {
        let mut size = 0;
        loop {
            let chunk = self.read_frame(DATA)?;
            if chunk.is_empty() {
                return Ok(sink.flush()?);
            }
            size += chunk.len() as u64;
            ensure!(size <= limit, "the data is over the limit of {limit} bytes");
            sink.write_all(&chunk)?;
        }
    }

    pub fn receive_bundle(&mut self) -> Result<UnverifiedBundle> {
        let mut archive = Vec::new();
        self.receive_stream(&mut archive, MAX_ARCHIVE_SIZE)?;
        Ok(UnverifiedBundle::read(&archive)?)
    }

    /// Passes a stream on as it comes, with its end.
    pub fn forward_stream(&mut self, to: &mut Self) -> Result<()> {
        loop {
            let chunk = self.read_frame(DATA)?;
            to.write_frame(DATA, &chunk)?;
            if chunk.is_empty() {
                return Ok(());
            }
        }
    }

    /// Ends the conversation. Whatever the other side waits for fails with a [`Refusal`].
    pub fn fail(mut self, error: &anyhow::Error) {
        let _ = self.write_frame(FAILURE, format!("{error:#}").as_bytes());
    }

    fn write_frame(&mut self, tag: u8, body: &[u8]) -> Result<()> {
        ensure!(body.len() as u64 <= FRAME_LIMIT, "a message is over {FRAME_LIMIT} bytes");
        let frame = [&[tag], &(body.len() as u32).to_be_bytes()[..], body].concat();
        self.0.write_all(&frame).and_then(|()| self.0.flush()).context("the connection broke")
    }

    fn read_frame(&mut self, expected: u8) -> Result<Vec<u8>> {
        let mut header = [0; 5];
        self.read_exact(&mut header)?;
        let [tag, length @ ..] = header;
        let length = u32::from_be_bytes(length);
        ensure!(u64::from(length) <= FRAME_LIMIT, "a message is over {FRAME_LIMIT} bytes");
        let mut body = vec![0; length as usize];
        self.read_exact(&mut body)?;
        match tag {
            FAILURE => bail!(Refusal(String::from_utf8_lossy(&body).into_owned())),
            _ if tag == expected => Ok(body),
            _ => bail!("the other side does not speak the appliance's protocol"),
        }
    }

    fn read_exact(&mut self, buffer: &mut [u8]) -> Result<()> {
        match self.0.read_exact(buffer) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => bail!("no answer came"),
            outcome => outcome.context("the connection broke"),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;

    use super::*;

    fn after(speak: impl FnOnce(Channel) + Send + 'static) -> Channel {
        let (near, far) = UnixStream::pair().unwrap();
        std::thread::spawn(|| speak(Channel::new(far)));
        Channel::new(near)
    }

    #[test]
    fn a_stream_arrives_whole_up_to_its_limit() {
        let size = 2 * CHUNK + 1;
        let sender = || after(move |mut far| drop(far.send_stream(io::repeat(7).take(size))));
        let mut received = Vec::new();
        sender().receive_stream(&mut received, size).unwrap();
        assert_eq!(received, vec![7; size as usize]);
        let error = sender().receive_stream(io::sink(), size - 1).unwrap_err();
        assert!(error.to_string().contains("over the limit"));
    }

    #[test]
    fn a_stream_that_stops_early_is_an_error() {
        let mut cut = after(|mut far| far.write_frame(DATA, b"half").unwrap());
        assert!(!cut.receive_stream(io::sink(), MIB).unwrap_err().is::<Refusal>());

        let mut failed = after(|mut far| {
            far.write_frame(DATA, b"half").unwrap();
            far.fail(&anyhow::anyhow!("disk\x1b[2J\nfull"));
        });
        let error = failed.receive_stream(io::sink(), MIB).unwrap_err();
        assert_eq!(error.downcast::<Refusal>().unwrap().to_string(), "disk\\u{1b}[2J\nfull");
    }

    #[test]
    fn an_oversized_frame_is_refused_unread() {
        let mut near = after(|mut far| far.0.write_all(b"M\xff\xff\xff\xff").unwrap());
        assert!(near.receive::<()>().unwrap_err().to_string().contains("is over"));
    }
}
