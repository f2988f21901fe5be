//! Each identity's share of the node: how often it may call, and how many changes it has under way.
//!
//! Only identities that the rules have allowed something get an entry.

use std::collections::HashMap;
use std::sync::Arc;

use kesbox_keystore::Moment;
use kesbox_policy::{Identity, Rate};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::failure::{Failure, Result};

/// An identity's changes to keys that run at once. Others' changes wait for no more than these.
pub(crate) const RUNNING: usize = 64;
/// Those that run or wait for their turn.
const IN_FLIGHT: usize = 1024;

/// Kept apart, so that an identity which has used up its changes to keys can still block.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Lane {
    Requests,
    Keys,
    Rules,
}

#[derive(Default)]
pub(crate) struct Shares {
    /// When each allowance will be whole again, and at which rate.
    whole_at: Mutex<PerLane<(Moment, Rate)>>,
    queues: Mutex<PerLane<[Arc<Semaphore>; 2]>>,
}

type PerLane<T> = HashMap<(Identity, Lane), T>;

/// The right to make one change now.
pub(crate) struct Turn {
    _held: [OwnedSemaphorePermit; 2],
}

impl Shares {
    pub fn spend(&self, identity: Identity, lane: Lane, rate: Rate) -> Result<()> {
        let (now, mut all) = (Moment::now(), self.whole_at.lock());
        // A debt under another rate does not count, or raising a rate would take a period to work.
        let owed = all.get(&(identity, lane)).filter(|(_, earlier)| *earlier == rate);
        let whole_at = owed.map_or(now, |(at, _)| now.max(*at)) + rate.interval();
        if whole_at.since(now) > rate.period() {
            let what = if lane == Lane::Requests { "requests" } else { "changes" };
            return Err(Failure::TooOften(what, rate));
        }
        all.insert((identity, lane), (whole_at, rate));
        Ok(())
    }

    /// A request that is dropped while it waits here has done nothing.
    pub async fn turn(&self, identity: Identity, lane: Lane) -> Result<Turn> {
        let running = if lane == Lane::Keys { RUNNING } else { 1 };
        let new = || [IN_FLIGHT, running].map(|count| Arc::new(Semaphore::new(count)));
        let [places, turns] =
            self.queues.lock().entry((identity, lane)).or_insert_with(new).clone();
        let busy = || Failure::Busy("this identity has too many changes in flight");
        let place = places.try_acquire_owned().map_err(|_| busy())?;
        Ok(Turn { _held: [place, turns.acquire_owned().await.map_err(|_| busy())?] })
    }
}

impl Turn {
    pub async fn during<T>(self, change: impl Future<Output = T>) -> T {
        change.await
    }
}
