//! Callers who wait to share a trip. One task serves them, so a caller who gives up strands nobody.

use std::collections::VecDeque;

use parking_lot::Mutex;

/// Holds `None` while no task serves it.
pub struct Queue<T>(Mutex<Option<VecDeque<T>>>);

impl<T> Default for Queue<T> {
    fn default() -> Self {
        Self(None.into())
    }
}

impl<T> Queue<T> {
    /// Returns true if the caller must start the task.
    #[must_use]
    pub fn join(&self, caller: T) -> bool {
        let mut waiting = self.0.lock();
        let is_idle = waiting.is_none();
        waiting.get_or_insert_default().push_back(caller);
        is_idle
    }

    /// The task's next group, until `None` tells it to end. `take` gives that only if none is left.
    pub async fn next<G>(&self, take: impl FnOnce(&mut VecDeque<T>) -> Option<G>) -> Option<G> {
        // Those who are about to join get in first.
        tokio::task::yield_now().await;
        let mut waiting = self.0.lock();
        let group = take(waiting.as_mut()?);
        if group.is_none() {
            *waiting = None;
        }
        group
    }

    pub fn remove_all(&self, is_due: impl Fn(&T) -> bool) -> VecDeque<T> {
        let mut removed = VecDeque::new();
        if let Some(waiting) = &mut *self.0.lock() {
            (removed, *waiting) = std::mem::take(waiting).into_iter().partition(is_due);
        }
        removed
    }
}

/// For [`Queue::next`].
pub fn up_to<T>(most: usize) -> impl FnOnce(&mut VecDeque<T>) -> Option<Vec<T>> {
    move |waiting| (!waiting.is_empty()).then(|| waiting.drain(..waiting.len().min(most)).collect())
}
