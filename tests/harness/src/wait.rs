//! Waiting for a condition on a machine that may be very busy.

use std::thread::sleep;
use std::time::{Duration, Instant};

/// How long anything may take before the test fails.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// Polls until `holds` is true. `what` completes the sentence "gave up waiting until …".
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    eventually_some(what, || holds().then_some(()));
}

/// Polls until `probe` finds a value, and returns it.
#[track_caller]
pub fn eventually_some<T>(what: &str, probe: impl FnMut() -> Option<T>) -> T {
    let Some(value) = poll(probe) else { panic!("gave up waiting until {what}") };
    value
}

pub(crate) fn poll<T>(mut probe: impl FnMut() -> Option<T>) -> Option<T> {
    let started = Instant::now();
    while started.elapsed() < PATIENCE {
        if let Some(value) = probe() {
            return Some(value);
        }
        // Short waits stay precise, and long ones leave the CPU to what is being waited for.
        sleep((started.elapsed() / 20).clamp(Duration::from_millis(1), Duration::from_millis(200)));
    }
    None
}
