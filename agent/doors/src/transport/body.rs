//! Reading a request's body, which happens only after the request is authorised.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

use axum::body::HttpBody;
use bytes::{Bytes, BytesMut};
use futures_util::FutureExt;
use http::header::{CONTENT_LENGTH, EXPECT};
use http::request::Parts;
use http_body_util::BodyExt;
use hyper::body::{Frame, Incoming};
use kesbox_node::gate::aside;
use tokio::time::{Instant, timeout_at};

use super::connection::Connection;
use super::meter::Held;
use super::room::{LONG, Room};

/// How much of an unwanted body is skipped, in what time, and with what pauses.
const SKIP_BYTES: usize = 4 << 20;
const SKIP_TIME: Duration = Duration::from_secs(2);
const SKIP_PAUSE: Duration = Duration::from_millis(300);

pub(crate) struct RequestBody {
    connection: Rc<Connection>,
    source: Source,
    declared_length: Option<usize>,
    held: Held,
    /// For the body, and then for the reply.
    pub(super) room: Option<Box<Room>>,
}

pub(super) enum Source {
    Http1(Incoming),
    Http2(h2::RecvStream),
    Finished,
    /// The rest will not be read.
    Abandoned,
}

pub(crate) enum BodyError {
    TooLong,
    BrokenOff,
}

/// Adds to a count for as long as it lives.
struct Counted<'a>(&'a Cell<usize>, usize);

impl RequestBody {
    pub(super) fn new(connection: &Rc<Connection>, head: &Parts, source: Source) -> Self {
        let (declared_length, held) = (source.declared_length(head), connection.meter.hold(0));
        Self { connection: connection.clone(), source, declared_length, held, room: None }
    }

    /// Whether the client said that there is no body, as opposed to streaming an empty one.
    pub(crate) fn is_declared_empty(&self) -> bool {
        // h2 shows a stream as ended only once its last frame, even an empty one, is read.
        self.has_ended() || self.declared_length == Some(0)
    }

    pub(crate) fn has_ended(&self) -> bool {
        match &self.source {
            Source::Http1(body) => body.is_end_stream(),
            Source::Http2(body) => body.is_end_stream(),
            Source::Finished | Source::Abandoned => true,
        }
    }

    pub(super) fn is_abandoned(&self) -> bool {
        matches!(self.source, Source::Abandoned)
    }

    /// Waits until the caller may hold `bytes`. A request takes room once, or two could deadlock.
    pub(crate) async fn make_room(&mut self, bytes: usize) {
        if bytes >= LONG && self.room.is_none() {
            self.room = aside(|| self.connection.room_for(bytes)).await;
        }
    }

    pub(crate) async fn read(&mut self, limit: usize) -> Result<Bytes, BodyError> {
        let outcome = self.read_up_to(limit).await;
        self.source = if outcome.is_ok() { Source::Finished } else { Source::Abandoned };
        outcome
    }

    /// Skips what is left of the body. Clients take it badly when a reply overtakes their request:
    /// HTTP/1.1 has to close the connection, and curl loses a reply whose stream is reset.
    pub(crate) async fn skip(&mut self, head: &Parts) {
        if self.has_ended() {
            return;
        }
        // Reading would invite the body of a client that has asked whether to send it.
        let is_worth_it = !head.headers.contains_key(EXPECT)
            && self.declared_length.is_none_or(|length| length <= SKIP_BYTES);
        let is_skipped = is_worth_it && aside(|| self.source.skip()).await.is_some();
        self.source = if is_skipped { Source::Finished } else { Source::Abandoned };
    }

    async fn read_up_to(&mut self, limit: usize) -> Result<Bytes, BodyError> {
        match self.declared_length {
            Some(length) if length > limit => return Err(BodyError::TooLong),
            Some(length @ LONG..) => {
                return aside(|| self.read_long(BytesMut::new(), length)).await;
            }
            _ => {}
        }
        let Some(first) = self.source.next().await? else { return Ok(Bytes::new()) };
        self.source.release(first.len());
        // Nearly every body is one chunk, and is not copied. But a chunk keeps the library's whole
        // read buffer alive, so it is not held while the client takes its time.
        if first.len() < LONG.min(limit) && self.has_ended() {
            self.held.set(first.len());
            return Ok(first);
        }
        let mut body = BytesMut::new();
        self.append(&mut body, &{ first }, limit)?;
        while body.len() < LONG {
            let Some(chunk) = self.source.next().await? else { return Ok(body.freeze()) };
            self.source.release(chunk.len());
            self.append(&mut body, &chunk, limit)?;
        }
        aside(|| self.read_long(body, limit)).await
    }

    async fn read_long(&mut self, mut body: BytesMut, most: usize) -> Result<Bytes, BodyError> {
        self.wait_for_room(&mut body, most).await?;
        let connection = self.connection.clone();
        let _counted = Counted::new(&connection.long_bodies.being_read, 1);
        // It gets all its memory at once. What it leaves unused is never touched.
        body.reserve(most.saturating_sub(body.len()));
        self.append(&mut body, &[], most)?;
        while let Some(chunk) = self.source.next().await? {
            self.source.release(chunk.len());
            self.append(&mut body, &chunk, most)?;
        }
        self.held.set(body.len());
        Ok(body.freeze())
    }

    /// On HTTP/2 the client may still fill the stream's window. That is taken, so that it is
    /// counted, but the window is not opened again.
    async fn wait_for_room(&mut self, body: &mut BytesMut, most: usize) -> Result<(), BodyError> {
        let connection = self.connection.clone();
        let mut room = pin!(connection.room_for(most));
        let _counted = Counted::new(&connection.long_bodies.waiting, 1);
        let mut withheld = Counted::new(&connection.long_bodies.withheld, 0);
        self.room = loop {
            let is_arriving = matches!(self.source, Source::Http2(_)) && !self.has_ended();
            tokio::select! {
                biased;
                room = &mut room => break room,
                chunk = self.source.next(), if is_arriving => match chunk? {
                    Some(chunk) => {
                        withheld.add(chunk.len());
                        self.append(body, &chunk, most)?;
                    }
                    None => break room.await,
                },
            }
        };
        self.source.release(withheld.1);
        Ok(())
    }

    fn append(&mut self, body: &mut BytesMut, chunk: &[u8], most: usize) -> Result<(), BodyError> {
        if body.len() + chunk.len() > most {
            return Err(BodyError::TooLong);
        }
        body.extend_from_slice(chunk);
        self.held.set(body.capacity());
        Ok(())
    }
}

impl Source {
    fn declared_length(&self, head: &Parts) -> Option<usize> {
        let length = match self {
            Self::Http1(body) => body.size_hint().exact()?,
            _ => head.headers.get(CONTENT_LENGTH)?.to_str().ok()?.parse().ok()?,
        };
        Some(usize::try_from(length).unwrap_or(usize::MAX))
    }

    async fn next(&mut self) -> Result<Option<Bytes>, BodyError> {
        match self {
            Self::Http1(body) => {
                let frame = next_frame(body).await.transpose().map_err(|_| BodyError::BrokenOff)?;
                Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
            }
            Self::Http2(body) => body.data().await.transpose().map_err(|_| BodyError::BrokenOff),
            Self::Finished => Ok(None),
            Self::Abandoned => Err(BodyError::BrokenOff),
        }
    }

    /// Lets the client send that much more.
    fn release(&mut self, bytes: usize) {
        if let Self::Http2(body) = self {
            let _ = body.flow_control().release_capacity(bytes);
        }
    }

    async fn skip(&mut self) -> Option<()> {
        let (end, mut left) = (Instant::now() + SKIP_TIME, SKIP_BYTES);
        loop {
            let next = timeout_at(end.min(Instant::now() + SKIP_PAUSE), self.next());
            let Some(chunk) = next.await.ok()?.ok()? else { return Some(()) };
            left = left.checked_sub(chunk.len())?;
            self.release(chunk.len());
        }
    }
}

/// hyper fills the body from this very task, one chunk a turn. Had it our waker by the turn that ends
/// the body, it would wake us for another, so it gets that only once the client is slow.
fn next_frame(body: &mut Incoming) -> impl Future<Output = Option<hyper::Result<Frame<Bytes>>>> {
    let mut has_waited = false;
    poll_fn(move |context| {
        if std::mem::replace(&mut has_waited, true) {
            return body.frame().poll_unpin(context);
        }
        body.frame().now_or_never().map(Poll::Ready).unwrap_or_else(|| {
            context.waker().wake_by_ref();
            Poll::Pending
        })
    })
}

impl<'a> Counted<'a> {
    fn new(count: &'a Cell<usize>, amount: usize) -> Self {
        count.update(|count| count + amount);
        Self(count, amount)
    }

    fn add(&mut self, amount: usize) {
        self.0.update(|count| count + amount);
        self.1 += amount;
    }
}

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.0.update(|count| count - self.1);
    }
}
