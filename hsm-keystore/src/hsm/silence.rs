//! How long an HSM has kept its callers waiting without answering any of them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// The number of calls in flight, and since when none has ended.
#[derive(Clone, Default)]
pub struct Silence(Arc<Mutex<Option<(usize, Instant)>>>);

/// A call is in flight until this is dropped.
pub struct InFlight(Silence);

impl Silence {
    pub fn begin_call(&self) -> InFlight {
        self.0.lock().get_or_insert_with(|| (0, Instant::now())).0 += 1;
        InFlight(self.clone())
    }

    pub fn length(&self) -> Duration {
        self.0.lock().map_or(Duration::ZERO, |(_, since)| since.elapsed())
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        let mut state = self.0.0.lock();
        *state =
            state.filter(|(calls, _)| *calls > 1).map(|(calls, _)| (calls - 1, Instant::now()));
    }
}
