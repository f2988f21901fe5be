//! Makes long bodies and long replies wait their turn, so that a heavy client is only slowed.

use std::collections::HashMap;
use std::sync::Arc;

use kesbox_policy::Identity;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// A body or a reply that is shorter than this needs no room, and so takes no lock.
pub(crate) const LONG: usize = 16 << 10;
const FOR_EACH: usize = 32 << 20;
const FOR_ALL: usize = 96 << 20;

pub(super) struct Rooms {
    all: Arc<Semaphore>,
    /// Only identities that the rules have named get an entry.
    shares: Mutex<HashMap<Identity, Share>>,
}

#[derive(Clone)]
struct Share {
    bytes: Arc<Semaphore>,
    /// Lets one request go ahead when others have taken all the room, so they cannot stop it.
    spare: Arc<Semaphore>,
}

/// The right to hold so many bytes.
pub(super) struct Room([OwnedSemaphorePermit; 2]);

impl Rooms {
    pub(super) fn new() -> Self {
        Self { all: Semaphore::new(FOR_ALL).into(), shares: Mutex::default() }
    }

    pub(super) async fn take(&self, identity: Identity, bytes: usize) -> Room {
        const OPEN: &str = "nothing closes these semaphores";
        let new =
            || Share { bytes: Semaphore::new(FOR_EACH).into(), spare: Semaphore::new(1).into() };
        let share = self.shares.lock().entry(identity).or_insert_with(new).clone();
        let bytes = bytes.min(FOR_EACH) as u32;
        let own = share.bytes.acquire_many_owned(bytes).await.expect(OPEN);
        let common = tokio::select! {
            biased;
            common = self.all.clone().acquire_many_owned(bytes) => common,
            spare = share.spare.acquire_owned() => spare,
        };
        Room([own, common.expect(OPEN)])
    }
}

impl Room {
    pub(super) fn shrink_to(&mut self, bytes: usize) {
        for permits in &mut self.0 {
            permits.split(permits.num_permits().saturating_sub(bytes));
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn an_identity_waits_for_its_own_requests_and_never_only_for_others() {
        let rooms = Rooms::new();
        let take =
            |who: u8, bytes| rooms.take(Identity::of_public_key(&[who]), bytes).now_or_never();
        let mut hogs = [1, 2, 3].map(|who| take(who, FOR_EACH).unwrap());
        assert!(take(1, LONG).is_none());
        let first = take(4, LONG);
        assert!(first.is_some() && take(4, LONG).is_none());
        hogs[0].shrink_to(LONG);
        assert!(take(1, LONG).is_some() && take(4, LONG).is_some());
    }
}
