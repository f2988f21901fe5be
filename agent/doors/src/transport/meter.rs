//! What one connection holds for its requests and replies. Counting takes no lock or atomic.

use std::cell::Cell;
use std::rc::Rc;

use bytes::{Buf, Bytes};

use super::room::Room;

#[derive(Default)]
pub(super) struct Meter {
    bytes: Cell<usize>,
    /// How many things wait to be sent: those from even ticks, and those from odd ones.
    unsent: [Cell<usize>; 2],
    is_odd_tick: Cell<bool>,
}

/// Counts some bytes for as long as it lives.
pub(super) struct Held {
    meter: Rc<Meter>,
    bytes: usize,
}

/// Bytes that the client has yet to take.
pub(super) struct Waiting {
    held: Held,
    is_odd_tick: bool,
}

/// A reply's body, which keeps its room until the HTTP library has written its last byte.
pub(super) struct Unsent {
    bytes: Bytes,
    _waiting: Waiting,
    _room: Option<Box<Room>>,
}

impl Meter {
    pub(super) fn bytes(&self) -> usize {
        self.bytes.get()
    }

    pub(super) fn hold(self: &Rc<Self>, bytes: usize) -> Held {
        self.bytes.update(|total| total + bytes);
        Held { meter: self.clone(), bytes }
    }

    pub(super) fn wait_to_send(self: &Rc<Self>, bytes: usize) -> Waiting {
        let is_odd_tick = self.is_odd_tick.get();
        self.unsent[usize::from(is_odd_tick)].update(|count| count + 1);
        Waiting { held: self.hold(bytes), is_odd_tick }
    }

    pub(super) fn unsent(self: &Rc<Self>, bytes: Bytes, mut room: Option<Box<Room>>) -> Unsent {
        room.iter_mut().for_each(|room| room.shrink_to(bytes.len()));
        Unsent { _waiting: self.wait_to_send(bytes.len()), bytes, _room: room }
    }

    /// Whether something has waited to be sent since before the previous tick.
    pub(super) fn tick_finds_overdue(&self) -> bool {
        self.is_odd_tick.update(|is_odd| !is_odd);
        self.unsent[usize::from(self.is_odd_tick.get())].get() > 0
    }
}

impl Held {
    pub(super) fn set(&mut self, bytes: usize) {
        self.meter.bytes.update(|total| total - self.bytes + bytes);
        self.bytes = bytes;
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.set(0);
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        self.held.meter.unsent[usize::from(self.is_odd_tick)].update(|count| count - 1);
    }
}

impl Buf for Unsent {
    fn remaining(&self) -> usize {
        self.bytes.len()
    }

    fn chunk(&self) -> &[u8] {
        &self.bytes
    }

    fn advance(&mut self, count: usize) {
        self.bytes.advance(count);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_waits_for_a_whole_tick_is_overdue() {
        let meter = Rc::new(Meter::default());
        let mut latest = meter.wait_to_send(1);
        for _ in 0..3 {
            assert!(!meter.tick_finds_overdue());
            latest = meter.wait_to_send(2);
        }
        assert_eq!(meter.bytes(), 2);
        assert!(!meter.tick_finds_overdue() && meter.tick_finds_overdue());
        drop(latest);
        assert_eq!(meter.bytes(), 0);
    }
}
