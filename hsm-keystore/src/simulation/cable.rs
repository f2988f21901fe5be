//! The way from a machine to a fake part, and how it fails.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::sleep;

/// How long a hung part keeps a call before it fails, as if a deadline had passed.
const HANG: Duration = Duration::from_secs(9);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Condition {
    #[default]
    Sound,
    Down,
    Hung,
    Full,
    ReadOnly,
}

/// The way from one machine to a part: its condition, and its delay in each direction.
#[derive(Clone, Default)]
pub struct Cable(Arc<Mutex<(Condition, Duration)>>);

impl Cable {
    pub fn condition(&self) -> Condition {
        self.0.lock().0
    }

    pub fn set(&self, condition: Condition) {
        self.0.lock().0 = condition;
    }

    pub fn set_delay(&self, delay: Duration) {
        self.0.lock().1 = delay;
    }

    /// Whether a message gets through.
    pub(crate) async fn carries(&self) -> bool {
        let (began, delay) = (tokio::time::Instant::now(), self.0.lock().1);
        if !delay.is_zero() {
            sleep(delay).await;
        }
        while self.condition() == Condition::Hung && began.elapsed() < HANG {
            sleep(Duration::from_millis(100)).await;
        }
        !matches!(self.condition(), Condition::Down | Condition::Hung)
    }
}
