//! Unwrapped keys, the loads in flight, and the lease on all of them.
//!
//! A hit takes no lock, reads no clock and writes nothing that another core reads. So a server
//! must itself refuse hits when its latest [`Confirmation`](super::Confirmation) is past the lease.

use std::collections::{BTreeSet, HashMap};
use std::hash::BuildHasher;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use arc_swap::ArcSwap;
use foldhash::fast::RandomState;
use futures_util::future::{BoxFuture, FutureExt, Shared};
use parking_lot::Mutex;

use super::error::{KeyError, Result};
use super::format::{Action, Change, Id, Subject};
use super::key::{Key, Need};
use crate::Moment;
use crate::store::StoreError;

/// A change copies one shard. That stays cheap at 100,000 hot keys, and unlike deferred
/// reclamation it wipes a key the moment that its last reader is done.
const SHARDS: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CacheSettings {
    /// The lease is the longer of `any` and `offline`.
    pub any: Duration,
    /// How long an idle key stays, outside outages.
    pub unused: Duration,
    pub offline: Duration,
}

pub struct Cache {
    shards: Box<[ArcSwap<Shard>]>,
    hasher: RandomState,
    /// Held by whoever changes a shard, so that a load and a change to its key have an order.
    flights: Mutex<HashMap<String, (Id, Flight)>>,
    unfinished: Mutex<BTreeSet<String>>,
    loads: AtomicU64,
    evictions: AtomicU64,
}

type Shard = HashMap<Arc<str>, Slot, RandomState>;

/// A load of one key, which any number of requests may await.
pub type Flight = Shared<BoxFuture<'static, Result<Arc<Key>>>>;

/// It is copied with its shard, so all but `is_used` change only under `flights`. A use that is
/// noted during the copy may be lost, and then counts from the key's next one.
struct Slot {
    key: Arc<Key>,
    /// When the store and the HSM both last vouched for this key in particular.
    loaded: Moment,
    /// Its record has changed. It serves no request, but spares the next load its unwraps.
    is_outdated: AtomicBool,
    is_used: AtomicBool,
    idle_since: Mutex<Moment>,
}

impl Slot {
    #[inline]
    fn serves(&self, need: Need) -> bool {
        !self.is_outdated.load(Ordering::Acquire) && self.key.meets(need)
    }
}

impl Clone for Slot {
    fn clone(&self) -> Self {
        Self {
            key: self.key.clone(),
            loaded: self.loaded,
            is_outdated: self.is_outdated.load(Ordering::Acquire).into(),
            is_used: self.is_used.load(Ordering::Relaxed).into(),
            idle_since: (*self.idle_since.lock()).into(),
        }
    }
}

impl Default for CacheSettings {
    fn default() -> Self {
        let minutes = |count: u64| Duration::from_secs(count * 60);
        Self { any: minutes(5), unused: minutes(60), offline: Duration::ZERO }
    }
}

impl CacheSettings {
    /// How long warm keys are served when the store or the HSM does not answer.
    pub fn lease(&self) -> Duration {
        self.any.max(self.offline)
    }
}

impl Cache {
    pub fn new() -> Self {
        Self {
            shards: (0..SHARDS).map(|_| ArcSwap::default()).collect(),
            hasher: RandomState::default(),
            flights: Mutex::default(),
            unfinished: Mutex::default(),
            loads: 0.into(),
            evictions: 0.into(),
        }
    }

    /// Calls `work` if the key is warm, and otherwise hands it back.
    #[inline]
    pub fn with<T, F: FnOnce(&Arc<Key>) -> T>(
        &self,
        name: &str,
        need: Need,
        work: F,
    ) -> std::result::Result<T, F> {
        let shard = self.shard(name).load();
        match shard.get(name).filter(|slot| slot.serves(need)) {
            Some(slot) => {
                if !slot.is_used.load(Ordering::Relaxed) {
                    slot.is_used.store(true, Ordering::Relaxed);
                }
                Ok(work(&slot.key))
            }
            None => Err(work),
        }
    }

    /// Joins the key's load, or starts `load` with whatever is cached. Says which it did: a load
    /// that was already in flight may have read the store before the caller's request began.
    pub fn flight<Load: Future<Output = Result<Arc<Key>>> + Send + 'static>(
        self: &Arc<Self>,
        runtime: &tokio::runtime::Handle,
        name: &str,
        load: impl FnOnce(Option<Arc<Key>>) -> Load,
    ) -> (Flight, bool) {
        let mut flights = self.flights.lock();
        if let Some((_, flight)) = flights.get(name) {
            return (flight.clone(), false);
        }
        self.loads.fetch_add(1, Ordering::Relaxed);
        let cached = self.shard(name).load().get(name).cloned();
        // Versions that are carried over have not been to the HSM again.
        let loaded = cached.as_ref().map_or_else(Moment::now, |slot| slot.loaded);
        let loading = load(cached.map(|slot| slot.key.clone()));

        let (id, cache, own_name) = (Id::random(), self.clone(), name.to_owned());
        let task = runtime.spawn(async move {
            let result = loading.await;
            cache.land(&own_name, id, &result, loaded);
            result
        });
        let stopped = |_| Err(StoreError::Unreachable("this node is stopping".into()).into());
        let flight = task.map(move |ended| ended.unwrap_or_else(stopped)).boxed().shared();
        flights.insert(name.to_owned(), (id, flight.clone()));
        (flight, true)
    }

    /// Makes sure that no later request sees these keys as they were.
    pub fn apply(&self, changes: &[Change]) {
        let mut flights = self.flights.lock();
        for Change { subject, edit } in changes {
            let Subject::Key(name) = subject else { continue };
            flights.remove(name);
            match self.shard(name).load_full().get(name.as_str()) {
                Some(slot) if slot.key.edit == edit.id => {}
                Some(_) if edit.action == Action::Deleted => self.put(name, None),
                Some(slot) if !slot.is_outdated.swap(true, Ordering::Release) => {
                    self.finish_later(name.clone());
                }
                _ => {}
            }
        }
    }

    pub fn finish_later(&self, name: String) {
        self.unfinished.lock().insert(name);
    }

    /// The keys that were warm until a change, or lack older versions, and are still so.
    pub fn take_unfinished(&self) -> BTreeSet<String> {
        let mut names = std::mem::take(&mut *self.unfinished.lock());
        let is_unfinished = |slot: &Slot| !slot.serves(Need::AllVersions);
        names.retain(|name| self.shard(name).load().get(name.as_str()).is_some_and(is_unfinished));
        names
    }

    /// Each key's name, and the edit that it was made from.
    pub fn warm(&self) -> Vec<(Arc<str>, Id)> {
        let mut warm = Vec::new();
        for shard in &self.shards {
            warm.extend(shard.load().iter().map(|(name, slot)| (name.clone(), slot.key.edit)));
        }
        warm
    }

    /// Drops a key if it is still served as of `edit`, and says whether it was.
    pub fn forget(&self, name: &str, edit: Id) -> bool {
        let mut flights = self.flights.lock();
        let is_served = (self.shard(name).load().get(name))
            .is_some_and(|slot| slot.key.edit == edit && !slot.is_outdated.load(Ordering::Acquire));
        if is_served {
            flights.remove(name);
            self.put(name, None);
        }
        is_served
    }

    pub fn clear(&self) {
        self.flights.lock().clear();
        self.evict(|_| true);
    }

    /// For when the common lease has ended. A key loaded since then has a lease of its own.
    pub fn evict_older_than(&self, lease: Duration) -> u64 {
        let now = Moment::now();
        self.evict(|slot| now.since(slot.loaded) >= lease)
    }

    pub fn evict_idle(&self, unused: Duration) {
        let now = Moment::now();
        self.evict(|slot| {
            let mut idle_since = slot.idle_since.lock();
            let was_used = slot.is_used.swap(false, Ordering::Relaxed);
            if was_used {
                *idle_since = now;
            }
            !was_used && now.since(*idle_since) >= unused
        });
    }

    pub fn len(&self) -> usize {
        self.shards.iter().map(|shard| shard.load().len()).sum()
    }

    /// How many loads have been started, and how many keys evicted.
    pub fn counts(&self) -> (u64, u64) {
        (self.loads.load(Ordering::Relaxed), self.evictions.load(Ordering::Relaxed))
    }

    fn land(&self, name: &str, id: Id, result: &Result<Arc<Key>>, loaded: Moment) {
        let mut flights = self.flights.lock();
        if flights.get(name).is_none_or(|(registered, _)| *registered != id) {
            // A change overtook this load, so what it read may be out of date.
            return;
        }
        flights.remove(name);
        if result.as_ref().is_ok_and(|key| !key.meets(Need::AllVersions) && key.fault.is_none()) {
            self.finish_later(name.to_owned());
        }
        match result {
            Ok(key) => self.put(
                name,
                Some(Slot {
                    key: key.clone(),
                    loaded,
                    is_outdated: false.into(),
                    is_used: true.into(),
                    idle_since: loaded.into(),
                }),
            ),
            Err(KeyError::NotFound) => self.put(name, None),
            Err(_) => {}
        }
    }

    /// The caller holds `flights`.
    fn put(&self, name: &str, slot: Option<Slot>) {
        let shard = self.shard(name);
        let old = shard.load_full();
        if slot.is_some() || old.contains_key(name) {
            let mut new = Shard::clone(&old);
            match slot {
                Some(slot) => new.insert(name.into(), slot),
                None => new.remove(name),
            };
            shard.store(new.into());
        }
    }

    fn evict(&self, is_due: impl Fn(&Slot) -> bool) -> u64 {
        let mut evicted = 0;
        for shard in &self.shards {
            let _flights = self.flights.lock();
            let old = shard.load_full();
            let due: Vec<_> = old.iter().filter(|(_, slot)| is_due(slot)).collect();
            if !due.is_empty() {
                let mut new = Shard::clone(&old);
                due.iter().for_each(|(name, _)| drop(new.remove(*name)));
                shard.store(new.into());
                evicted += due.len() as u64;
            }
        }
        self.evictions.fetch_add(evicted, Ordering::Relaxed);
        evicted
    }

    #[inline]
    fn shard(&self, name: &str) -> &ArcSwap<Shard> {
        &self.shards[self.hasher.hash_one(name) as usize % SHARDS]
    }
}
