//! The clock of leases. Unlike `Instant`, it counts the time for which the machine was suspended.

use std::cell::Cell;
use std::ops::Add;
use std::time::{Duration, SystemTime};

use nix::time::{ClockId, clock_gettime};

/// Nanoseconds since the machine booted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Moment(pub u64);

impl Moment {
    #[inline]
    pub fn now() -> Self {
        #[cfg(feature = "simulation")]
        if let Some(now) = simulated::now() {
            return now;
        }
        let now = clock_gettime(ClockId::CLOCK_BOOTTIME).expect("Linux has this clock");
        Self(now.tv_sec() as u64 * 1_000_000_000 + now.tv_nsec() as u64)
    }

    /// Zero if `earlier` is not earlier.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }

    pub fn elapsed(self) -> Duration {
        Self::now().since(self)
    }
}

impl Add<Duration> for Moment {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(duration.as_nanos().try_into().unwrap_or(u64::MAX)))
    }
}

/// Dates moments without reading a second clock for each. Both run at one pace, unless the date is set.
#[derive(Default)]
pub struct Calendar(Cell<Option<(Moment, SystemTime)>>);

impl Calendar {
    /// How long it can miss that the date was set.
    const LAG: Duration = Duration::from_millis(1);

    #[inline]
    pub fn date_of(&self, now: Moment) -> SystemTime {
        let recent = self.0.get().filter(|(then, _)| now.since(*then) < Self::LAG);
        let (then, date) = recent.unwrap_or_else(|| (now, SystemTime::now()));
        self.0.set(Some((then, date)));
        date + now.since(then)
    }
}

#[cfg(feature = "simulation")]
pub(crate) mod simulated {
    use std::cell::Cell;

    use super::{Duration, Moment};

    thread_local!(static NOW: Cell<Option<Moment>> = const { Cell::new(None) });

    /// Stops this thread's clock, if it still runs, and moves it on.
    pub fn advance(by: Duration) {
        NOW.set(Some(NOW.get().unwrap_or_default() + by));
    }

    /// No two readings are the same, so they order events as a real clock's do.
    pub(super) fn now() -> Option<Moment> {
        NOW.set(NOW.get().map(|now| now + Duration::from_nanos(1)));
        NOW.get()
    }
}
