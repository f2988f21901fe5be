//! The live stream behind `/v1/log/audit`.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use bytes::Bytes;
use futures_util::Stream;
use tokio::sync::broadcast;
use tokio_util::sync::CancellationToken;

const SUBSCRIBER_LIMIT: usize = 32;
/// Lines are sent once this many bytes wait, and otherwise at the next tick.
pub const CHUNK_SIZE: usize = 16 << 10;
/// How many chunks a subscriber may fall behind. All share them, so they hold 4 MiB at most.
const CHUNKS_KEPT: usize = 256;

pub struct Subscribers {
    chunks: broadcast::Sender<Bytes>,
    count: Arc<AtomicUsize>,
    closed: CancellationToken,
    pub lines_sent: AtomicU64,
}

impl Subscribers {
    /// The stream ends when its reader has fallen too far behind, so it never has a gap.
    pub fn subscribe(&self) -> Option<impl Stream<Item = Bytes> + Send + use<>> {
        let one_more = |count| (count < SUBSCRIBER_LIMIT).then_some(count + 1);
        self.count.fetch_update(Relaxed, Relaxed, one_more).ok()?;
        let state = (self.chunks.subscribe(), self.closed.clone(), Seat(self.count.clone()));
        Some(futures_util::stream::unfold(state, |(mut chunks, closed, seat)| async {
            let chunk = closed.run_until_cancelled(chunks.recv()).await?.ok()?;
            Some((chunk, (chunks, closed, seat)))
        }))
    }

    pub fn count(&self) -> usize {
        self.count.load(Relaxed)
    }

    /// Sends and clears `lines`. It never waits.
    pub fn send(&self, lines: &mut Vec<u8>) {
        if !lines.is_empty() && self.chunks.send(Bytes::copy_from_slice(lines)).is_ok() {
            self.lines_sent.fetch_add(memchr::memchr_iter(b'\n', lines).count() as u64, Relaxed);
        }
        lines.clear();
    }

    pub fn close(&self) {
        self.closed.cancel();
    }
}

impl Default for Subscribers {
    fn default() -> Self {
        Self {
            chunks: broadcast::Sender::new(CHUNKS_KEPT),
            count: Arc::default(),
            closed: CancellationToken::new(),
            lines_sent: AtomicU64::new(0),
        }
    }
}

struct Seat(Arc<AtomicUsize>);

impl Drop for Seat {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}
