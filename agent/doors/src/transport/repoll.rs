//! Spares a future that wakes itself the trip through the scheduler.
//!
//! hyper hands a body to its handler through a channel within the one task, so each chunked
//! request wakes that task twice. Polling again at once finishes it while its data is in cache.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::AcqRel};
use std::task::{Context, Poll, Wake, Waker};

/// Enough for one request. Past it, the core's other connections get their turn.
const POLLS_A_TURN: usize = 3;

const POLLING: u8 = 1;
const WOKEN: u8 = 2;

struct Relay {
    state: AtomicU8,
    task: Waker,
}

/// Must be awaited by one task from start to end.
pub(super) async fn eagerly<F: Future>(mut future: Pin<&mut F>) -> F::Output {
    let task = poll_fn(|context| Poll::Ready(context.waker().clone())).await;
    let relay = Arc::new(Relay { state: AtomicU8::new(0), task });
    let waker = Waker::from(relay.clone());
    poll_fn(|_| {
        for _ in 0..POLLS_A_TURN {
            relay.state.swap(POLLING, AcqRel);
            let outcome = future.as_mut().poll(&mut Context::from_waker(&waker));
            if relay.state.swap(0, AcqRel) & WOKEN == 0 || outcome.is_ready() {
                return outcome;
            }
        }
        relay.task.wake_by_ref();
        Poll::Pending
    })
    .await
}

impl Wake for Relay {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if self.state.fetch_or(WOKEN, AcqRel) & POLLING == 0 {
            self.task.wake_by_ref();
        }
    }
}
