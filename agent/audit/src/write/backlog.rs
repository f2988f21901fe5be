//! Compressed records that have not reached the disk, and whether the node may go on serving.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use crate::format::batch::{Payload, Span};
use crate::format::{Chain, PerChain};

/// The flusher does not wait for its tick once this many bytes are queued.
const FLUSH_AT: usize = 512 << 10;
/// From here on the node refuses requests.
const REFUSE_AT: usize = 4 << 20;
/// From here on every request becomes a count. The room between is for requests in flight.
const COUNT_AT: usize = 6 << 20;
/// A flush that takes this long is treated as failed until it returns.
const STALL: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Backlog {
    state: Mutex<State>,
    wake: Condvar,
    // Every request reads these two, so they are kept outside the lock.
    refusing: AtomicBool,
    full: AtomicBool,
}

#[derive(Default)]
struct State {
    queued: PerChain<Payload>,
    /// The size of what is queued or with the flusher.
    bytes: usize,
    flushing_since: Option<Instant>,
    error: Option<String>,
    stopping: bool,
}

impl Backlog {
    pub fn is_writable(&self) -> bool {
        !self.refusing.load(Relaxed)
    }

    pub fn is_full(&self) -> bool {
        self.full.load(Relaxed)
    }

    /// Why the node refuses requests, if it does.
    pub fn fault(&self) -> Option<String> {
        self.update(|state| state.fault().map(str::to_owned))
    }

    pub fn push(&self, chain: Chain, frames: &[u8], span: Span) {
        self.update(|state| {
            state.queued[chain].append(frames, span);
            state.bytes += frames.len();
            if state.bytes >= FLUSH_AT && state.error.is_none() {
                self.wake.notify_one();
            }
        });
    }

    /// Takes what is queued. It still counts until it is reported as `written`.
    pub fn take(&self, chain: Chain) -> Payload {
        std::mem::take(&mut self.state.lock().queued[chain])
    }

    pub fn written(&self, payload: Payload) {
        self.update(|state| state.bytes -= payload.frames.len());
    }

    /// Runs one flush, whose failure or delay makes the node refuse requests.
    pub fn supervise(&self, flush: impl FnOnce() -> anyhow::Result<()>) {
        self.state.lock().flushing_since = Some(Instant::now());
        let error = flush().err().map(|error| format!("{error:#}"));
        self.update(|state| (state.flushing_since, state.error) = (None, error));
    }

    /// Waits until a flush is due. Returns false once the log is stopping.
    pub fn wait(&self, tick: Duration) -> bool {
        let mut state = self.state.lock();
        if !state.stopping && (state.bytes < FLUSH_AT || state.error.is_some()) {
            self.wake.wait_for(&mut state, tick);
        }
        !state.stopping
    }

    pub fn stop(&self) {
        self.update(|state| state.stopping = true);
        self.wake.notify_one();
    }

    fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let result = change(&mut state);
        self.refusing.store(state.stopping || state.fault().is_some(), Relaxed);
        self.full.store(state.bytes >= COUNT_AT, Relaxed);
        result
    }
}

impl State {
    fn fault(&self) -> Option<&str> {
        if self.flushing_since.is_some_and(|since| since.elapsed() >= STALL) {
            Some("the disk has stalled")
        } else {
            self.error.as_deref().or((self.bytes >= REFUSE_AT).then_some("the disk is too slow"))
        }
    }
}
