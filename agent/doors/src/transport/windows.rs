//! HTTP/2's receive windows, which let bodies that have room pass those that wait for it.
//!
//! h2 cannot widen the window of one stream, only that of all of a connection's streams.

use super::batched::Batched;
use super::connection::LongBodies;
use super::meter::Unsent;
use super::room::LONG;

/// The protocol's default.
const USUAL: u32 = 65_535;
const WIDE: u32 = 1 << 20;

pub(super) struct Windows {
    /// The connection's window, apart from what waiting bodies have taken of it.
    free: u32,
    withheld: u32,
    of_stream: u32,
}

impl Windows {
    pub(super) fn new(is_known: bool) -> Self {
        Self { free: if is_known { WIDE } else { USUAL }, withheld: 0, of_stream: USUAL }
    }

    pub(super) fn of_connection(&self) -> u32 {
        self.free + self.withheld
    }

    /// Returns whether there is something to tell the client.
    pub(super) fn adjust(
        &mut self,
        http: &mut h2::server::Connection<&Batched, Unsent>,
        bodies: &LongBodies,
    ) -> bool {
        let before = (self.of_stream, self.withheld);
        let wanted = match (bodies.waiting.get(), bodies.being_read.get()) {
            (0, 0) => USUAL,
            (0, _) => self.free,
            _ => LONG as u32,
        };
        // h2 refuses until the client has confirmed the last change, which wakes us again.
        if wanted != self.of_stream && http.set_initial_window_size(wanted).is_ok() {
            self.of_stream = wanted;
        }
        // Until the streams' windows are narrow, more room would only go to the waiting bodies.
        let withheld = bodies.withheld.get() as u32;
        if withheld < self.withheld || (withheld > self.withheld && wanted == self.of_stream) {
            self.withheld = withheld;
            http.set_target_window_size(self.of_connection());
        }
        before != (self.of_stream, self.withheld)
    }
}
