//! The one lease on keys, rules and blocks.
//!
//! It runs from the latest moment at which the cache reflected every change in the store, and the
//! rules in force were the store's latest bundle and blocks. Past its end, nothing is allowed.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use kesbox_keystore::{Confirmation, Moment};
use tokio::sync::watch;

pub(crate) struct Lease {
    /// Derived from `state`, for requests, which take no lock.
    end: AtomicU64,
    state: watch::Sender<State>,
}

struct State {
    length: Duration,
    renewed: Confirmation,
    /// The moment of the latest confirmation that the rules were compared with, matching or not.
    compared: Option<Moment>,
}

impl Lease {
    pub(super) fn new(length: Duration) -> Self {
        let state = State { length, renewed: Confirmation::default(), compared: None };
        Self { end: 0.into(), state: watch::Sender::new(state) }
    }

    /// Read this before the rules. A renewal follows the rules that it vouches for, so in the other
    /// order old rules could be paired with a new lease.
    #[inline]
    pub(crate) fn end(&self) -> Moment {
        Moment(self.end.load(Ordering::Acquire))
    }

    /// The confirmation on which it rests.
    pub(crate) fn renewed(&self) -> Confirmation {
        self.state.borrow().renewed
    }

    pub(crate) fn set_length(&self, length: Duration) {
        self.change(|state| state.length = length);
    }

    /// `is_current` says whether the rules in force are those that the store held at `seen`.
    pub(super) fn offer(&self, seen: Confirmation, is_current: bool) {
        self.change(|state| {
            state.compared = state.compared.max(seen.as_of);
            if is_current && seen.as_of >= state.renewed.as_of {
                state.renewed = seen;
            }
        });
    }

    /// Waits for the verdict on a confirmation from after `asked`.
    pub(super) async fn is_renewed_after(&self, asked: Moment) -> bool {
        let mut states = self.state.subscribe();
        let state = states.wait_for(|state| state.compared >= Some(asked)).await;
        state.is_ok_and(|state| state.renewed.as_of >= Some(asked))
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        self.state.send_modify(|state| {
            change(state);
            let end = state.renewed.as_of.map(|start| start + state.length);
            self.end.store(end.unwrap_or_default().0, Ordering::Release);
        });
    }
}
