//! What the requests of one connection share.

use std::cell::{Cell, OnceCell};
use std::net::IpAddr;
use std::rc::Rc;
use std::sync::Arc;

use kesbox_node::gate::{Caller, Gate};
use tokio::task::AbortHandle;

use super::admission::Admission;
use super::ledger::Holder;
use super::meter::Meter;
use super::room::Room;

pub(crate) struct Connection {
    pub(crate) core: Rc<Core>,
    pub(crate) caller: Caller,
    /// Set by each request, cleared by the idle check.
    pub(crate) was_used: Cell<bool>,
    /// A log stream holds a clone, and so keeps a quiet connection open.
    pub(crate) streams: Arc<()>,
    /// Whether the rules named this identity when it connected.
    pub(super) is_known: bool,
    /// Its certificate is no longer trusted, so it may start no request.
    pub(super) is_distrusted: Cell<bool>,
    pub(super) address: IpAddr,
    pub(super) meter: Rc<Meter>,
    pub(super) long_bodies: LongBodies,
    /// The task that speaks the protocol.
    pub(super) task: OnceCell<AbortHandle>,
}

/// What the connections of one core share.
pub(crate) struct Core {
    pub(crate) gate: Gate,
    pub(crate) admission: Arc<Admission>,
}

/// A connection's long bodies, from which HTTP/2's windows are set.
#[derive(Default)]
pub(super) struct LongBodies {
    pub(super) being_read: Cell<usize>,
    pub(super) waiting: Cell<usize>,
    /// What the waiting ones have taken of the connection's window.
    pub(super) withheld: Cell<usize>,
}

impl Connection {
    /// Who the rules take the caller for now. They may have changed since it connected.
    pub(super) fn holder(&self) -> Holder {
        let known = self.core.gate.node().known_as(&self.caller);
        known.map_or(Holder::Stranger(self.address), Holder::Client)
    }

    /// Strangers do not queue, or one could hold up another's probe. Only the ledger bounds them.
    pub(super) async fn room_for(&self, bytes: usize) -> Option<Box<Room>> {
        let Holder::Client(identity) = self.holder() else { return None };
        Some(self.core.admission.rooms.take(identity, bytes).await.into())
    }
}
