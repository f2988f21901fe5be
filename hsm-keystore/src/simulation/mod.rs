//! A fake clock, store and HSM, for tests that run whole nodes on one thread with paused time.
//!
//! Only tests turn on the feature that compiles this. Even then, nothing is faked on a thread that
//! has not asked for it. The fake HSM keeps no secret.

pub(crate) mod cable;

pub use self::cable::{Cable, Condition};
pub use crate::clock::simulated::advance;
pub use crate::store::simulated::FakeStore;
use crate::{hsm, store};

/// What one machine is connected to.
#[derive(Clone, Default)]
pub struct Hardware {
    /// Stands for etcd.
    pub store: FakeStore,
    /// Stands for SQLite, and so holds what the node has seen.
    pub disk: FakeStore,
    pub hsm: Cable,
    /// To the HSM whose key is labelled `standby`.
    pub standby: Cable,
}

impl Hardware {
    /// Stores and HSMs that this thread opens from now on are these.
    pub fn plug_in(&self) {
        store::simulated::PLUGGED_IN.set(Some([self.store.clone(), self.disk.clone()]));
        hsm::simulated::PLUGGED_IN.set(Some([self.hsm.clone(), self.standby.clone()]));
    }
}
