//! The background work: checking the store and the HSM, and ending the lease when they fail.
//!
//! Each has a task of its own, so a hung HSM delays no delete, and nothing delays the lease's end.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::{FutureExt, StreamExt};
use jiff::Timestamp;
use tokio::time::{sleep, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::cache::CacheSettings;
use super::error::{KeyError, Result};
use super::format::{Id, path};
use super::hsm_checks::HsmReport;
use super::view::View;
use super::{Inner, Keystore};
use crate::hsm::HsmError;
use crate::recovery::RecoveryInfo;
use crate::{Moment, StoreError};

/// A store that takes longer than this over a check counts as hung until it answers. An etcd that
/// refuses connections is given up on a little sooner, and so keeps its own reason.
const PATIENCE: Duration = Duration::from_secs(5);
const CHECK_INTERVAL: Duration = Duration::from_secs(2);
const LONGEST_HSM_INTERVAL: Duration = Duration::from_mins(5);
/// How often the lease is looked at, and the shortest time between checks.
const TICK: Duration = Duration::from_millis(250);

/// What the latest checks found.
#[derive(Clone, Debug)]
pub struct Status {
    /// Known once the HSM has answered.
    pub store_id: Option<String>,
    /// How long the store took to answer.
    pub store: Result<Duration>,
    /// Whether the store would take a write.
    pub writes: Result<()>,
    /// Whether the node can write down what it has seen of the store.
    pub seen: Result<()>,
    /// Whether any HSM works that holds a wrapping key in force.
    pub hsm: Result<()>,
    /// For each HSM, in the order in which they were given.
    pub hsms: Vec<HsmReport>,
    /// The wrapping keys that every version is to be under.
    pub wrapping_keys: Vec<Id>,
    /// Versions that are not under all of them, as far as [`Keystore::keep_copies`] has counted.
    pub missing_copies: u64,
    pub went_back: bool,
    /// The first few that were asked for, or were warm, and of which some version does not load.
    pub unreadable_keys: Vec<String>,
    /// How long warm keys would still be served if no check passed from now on.
    pub lease_left: Duration,
    pub cached_keys: usize,
    /// Versions made since the latest backup began, even if purged since. None while the
    /// continuous copy is sound.
    pub versions_in_no_backup: u64,
    pub last_backup: Option<Timestamp>,
    pub rewrapping: bool,
    /// Known once the HSM has answered.
    pub format: Option<u8>,
    /// Whether a replacement of the store key has begun and not finished.
    pub accepts_earlier_key: bool,
    pub recovery: Option<RecoveryInfo>,
}

/// Totals since the start.
#[derive(Clone, Copy, Debug)]
pub struct Counters {
    /// Reads of a key for the cache.
    pub loads: u64,
    /// Of key versions only. The HSM's own counter includes its checks and the store's secrets.
    pub unwraps: u64,
    pub evictions: u64,
    pub store_reads: u64,
    pub store_writes: u64,
}

pub struct Health {
    pub cache: CacheSettings,
    store: Check<Duration>,
    hsm: Check<()>,
    writes: Check<()>,
    seen: Check<()>,
    seen_tried: Option<Moment>,
}

struct Check<T> {
    result: Result<T>,
    /// When the latest check that passed began.
    passed: Option<Moment>,
}

impl Keystore {
    pub fn status(&self) -> Status {
        let view = self.inner.view.load();
        let view = view.as_deref();
        let backup = view.and_then(|view| view.backup);
        let tip = view.and_then(|view| view.tip.as_ref().ok());
        let made = tip.map_or(0, |tip| tip.entry.versions_made);
        let health = self.inner.health.lock();
        Status {
            store_id: view.map(|view| view.header.store.to_string()),
            store: health.store.result.clone(),
            writes: health.writes.result.clone(),
            seen: health.seen.result.clone(),
            hsm: health.hsm.result.clone(),
            hsms: view.map(|view| self.inner.hsm_reports(view).0).unwrap_or_default(),
            wrapping_keys: view.map(|view| view.header.ids_in_force()).unwrap_or_default(),
            missing_copies: self.inner.missing_copies.load(Relaxed),
            went_back: view.is_some_and(|view| view.tip.is_err()),
            unreadable_keys: self.inner.unreadable.names(),
            lease_left: health.lease_left(),
            cached_keys: self.inner.cache.len(),
            versions_in_no_backup: match self.inner.copier.is_sound() {
                true => 0,
                false => made.saturating_sub(backup.map_or(0, |b| b.versions_made)),
            },
            last_backup: backup.map(|backup| backup.at),
            rewrapping: view.is_some_and(|view| view.header.previous.is_some()),
            format: view.map(|view| view.auth.format()),
            accepts_earlier_key: view.is_some_and(|view| view.header.accepts_earlier_key()),
            recovery: view.and_then(|view| Some(view.header.recovery.as_ref()?.info.clone())),
        }
    }

    /// Asks the store now, and returns how long it took. For the HSM it goes by the latest check.
    pub async fn ready(&self) -> Result<Duration> {
        let latency = impatiently(self.inner.check_store()).await?;
        self.inner.health.lock().hsm.result.clone().map(|()| latency)
    }

    /// Catches up with the store for a caller who is waiting, and so gives up at once on a store
    /// that is known not to answer.
    pub async fn confirm(&self) -> Result<()> {
        self.inner.wipe_lapsed_keys();
        let latest = self.inner.health.lock().store.result.clone();
        match latest {
            Err(error) if error.is_outage() => Err(error),
            _ => match impatiently(self.inner.check_store()).await {
                // Such a store still serves the records and documents that are as last seen.
                Ok(_) | Err(KeyError::WentBack(_)) => Ok(()),
                Err(error) => Err(error),
            },
        }
    }

    /// Brings [`Status::writes`] and [`Status::seen`] up to date now.
    pub async fn check_writes(&self) {
        self.inner.health.lock().seen_tried = None;
        let checks = async { tokio::join!(self.inner.check_writes(), self.inner.check_seen()) };
        // By then a check that hangs has recorded that.
        timeout(PATIENCE + TICK, checks).await.ok();
    }

    pub fn counters(&self) -> Counters {
        let (loads, evictions) = self.inner.cache.counts();
        let (store_reads, store_writes) = self.inner.store.calls();
        let unwraps = self.inner.keyring.unwraps();
        Counters { loads, unwraps, evictions, store_reads, store_writes }
    }

    /// Takes up a reloaded configuration's cache settings.
    pub fn set_cache(&self, cache: CacheSettings) {
        self.inner.health.lock().cache = cache;
    }
}

/// Runs the first checks, and refuses a fault that no waiting will mend.
pub(super) async fn start(inner: &Arc<Inner>) -> Result<DropGuard> {
    let began = Moment::now();
    let first = inner.sync().await;
    match &first {
        Ok(_) => {
            inner.check_store().await.ok();
            inner.first_hsm_check().await;
        }
        Err(error) if error.is_outage() => {
            inner.record_store_check(began, &first).ok();
        }
        Err(error) => return Err(error.clone()),
    }
    let stop = CancellationToken::new();
    for task in [
        inner.clone().follow_store().boxed(),
        inner.clone().watch_writes().boxed(),
        inner.clone().keep_seen_log().boxed(),
        inner.clone().watch_hsm().boxed(),
        inner.clone().keep_time().boxed(),
        inner.clone().reread_warm_keys().boxed(),
        inner.clone().finish_keys().boxed(),
        inner.clone().retry_unreadable_keys().boxed(),
    ] {
        inner.runtime.spawn(stop.clone().run_until_cancelled_owned(task));
    }
    Ok(stop.drop_guard())
}

impl Inner {
    async fn follow_store(self: Arc<Self>) {
        let mut changes = self.store.changes(path::JOURNAL);
        loop {
            self.check_store().await.ok();
            let pause = self.health.lock().pause();
            timeout(pause, changes.next()).await.ok();
        }
    }

    async fn watch_writes(self: Arc<Self>) {
        loop {
            sleep(CHECK_INTERVAL).await;
            self.check_writes().await;
        }
    }

    async fn keep_seen_log(self: Arc<Self>) {
        let mut confirmations = self.confirmations.subscribe();
        loop {
            self.check_seen().await;
            confirmations.changed().await.ok();
        }
    }

    async fn watch_hsm(self: Arc<Self>) {
        loop {
            let pause = self.health.lock().pause();
            sleep(pause).await;
            self.start_due_hsm_checks();
        }
    }

    async fn keep_time(self: Arc<Self>) {
        let mut swept = Moment::now();
        loop {
            sleep(TICK).await;
            self.wipe_lapsed_keys();
            let (cache, renewed) = {
                let health = self.health.lock();
                (health.cache, health.store.passed.filter(|_| health.hsm.result.is_ok()))
            };
            // Only a check that passes lets idle keys go, so none goes during an outage.
            let sweep_interval = (cache.unused / 4).min(Duration::from_secs(60));
            if renewed.is_some_and(|renewed| renewed > swept + sweep_interval) {
                swept = Moment::now();
                self.cache.evict_idle(cache.unused);
            }
        }
    }

    pub(super) fn wipe_lapsed_keys(&self) {
        let (lease, left) = {
            let health = self.health.lock();
            (health.cache.lease(), health.lease_left())
        };
        if left.is_zero() {
            let wiped = self.cache.evict_older_than(lease);
            if wiped > 0 && lease > TICK {
                tracing::error!("the lease on cached keys has ended; {wiped} wiped");
            }
        }
    }

    async fn check_store(&self) -> Result<Duration> {
        let began = Moment::now();
        let view = reporting_a_hang(self.sync(), || {
            // Until there is a view, the wait may be for the HSM, which has its own deadline.
            if self.view.load().is_some() {
                self.record_store_check(began, &Err(hung())).ok();
            }
        });
        let view = view.await.map_err(|error| match error {
            KeyError::Store(StoreError::Unreachable(_)) if began.elapsed() >= PATIENCE => hung(),
            other => other,
        });
        self.record_store_check(began, &view)
    }

    async fn check_writes(&self) {
        let Some(view) = self.view.load_full() else { return };
        let record = |result| self.health.lock().writes.record("writing", Moment::now(), result);
        let trial = self.store.try_writing(path::HEADER, &view.stored_header);
        record(match reporting_a_hang(trial, || record(Err(hung()))).await {
            // Reading fails too, and its check names the cause.
            Err(StoreError::Unreachable(_) | StoreError::Missing(_)) => Ok(()),
            other => other.map_err(Into::into),
        });
    }

    /// Fails if the latest trial of a write did, and a new one does too.
    pub(super) async fn require_writable(&self, view: &View) -> Result<()> {
        let latest = self.health.lock().writes.result.clone();
        if latest.is_err_and(|fault| !fault.is_outage()) {
            self.store.try_writing(path::HEADER, &view.stored_header).await?;
        }
        Ok(())
    }

    async fn check_seen(&self) {
        if self.view.load().is_none() {
            return;
        }
        let what = "the node's memory of the store";
        let record = |result| self.health.lock().seen.record(what, Moment::now(), result);
        let last_trial = self.health.lock().seen_tried;
        let (now, is_failing) = (Moment::now(), self.health.lock().seen.result.is_err());
        let mut result = Ok(());
        if is_failing || last_trial.is_none_or(|last| now.since(last) >= CHECK_INTERVAL) {
            self.health.lock().seen_tried = Some(now);
            let stuck = || record(Err(self.seen.unusable(StoreError::Hung(PATIENCE))));
            result = reporting_a_hang(self.seen.try_writing(), stuck).await;
        }
        match self.remember().await {
            Err(error @ KeyError::Setup(_)) => record(Err(error)),
            // Any other fault is the store's, and has its own check.
            _ => record(result),
        }
    }

    fn record_store_check(&self, began: Moment, view: &Result<Arc<View>>) -> Result<Duration> {
        let result = view.clone().and_then(|view| view.tip().map(|_| began.elapsed()));
        let mut health = self.health.lock();
        if let Err(error @ KeyError::Hsm(_)) = &result {
            // The store has answered, but nothing in it can be believed without the store key.
            health.store.result = Ok(began.elapsed());
            health.hsm.record("the HSM", began, Err(error.clone()));
        } else {
            health.store.record("the key store", began, result.clone());
        }
        result
    }
}

impl Health {
    pub fn new(cache: CacheSettings) -> Self {
        Self {
            cache,
            store: Check { result: Ok(Duration::ZERO), passed: None },
            hsm: Check { result: Err(unchecked()), passed: None },
            writes: Check { result: Ok(()), passed: None },
            seen: Check { result: Ok(()), passed: None },
            seen_tried: None,
        }
    }

    /// Why the latest checks failed.
    pub fn fault(&self) -> KeyError {
        self.store.result.clone().and(self.hsm.result.clone()).err().unwrap_or_else(unchecked)
    }

    /// The latest moment up to which every change was applied and the HSM is known to have worked.
    fn renewed(&self) -> Option<Moment> {
        Some(self.store.passed?.min(self.hsm.passed?))
    }

    fn lease_left(&self) -> Duration {
        self.renewed().map_or(Duration::ZERO, |at| self.cache.lease().saturating_sub(at.elapsed()))
    }

    /// Each check is an entry in some HSMs' short logs, and an item on others' bills.
    pub fn hsm_interval(&self) -> Duration {
        (self.cache.lease() / 10).min(LONGEST_HSM_INTERVAL)
    }

    /// Whether no HSM is known to work.
    pub fn is_hsm_failing(&self) -> bool {
        self.hsm.result.is_err()
    }

    pub fn record_hsm_check(&mut self, began: Moment, result: Result<()>) {
        self.hsm.record("the HSM", began, result);
    }

    fn pause(&self) -> Duration {
        let is_well = self.store.result.is_ok() && self.hsm.result.is_ok();
        let longest = if is_well { CHECK_INTERVAL } else { TICK * 2 };
        (self.cache.lease() / 4).clamp(TICK, longest)
    }
}

impl<T> Check<T> {
    /// Logs when the kind of fault changes, and not every time that it is seen.
    fn record(&mut self, what: &str, began: Moment, result: Result<T>) {
        let kind = |result: &Result<T>| result.as_ref().err().map(std::mem::discriminant);
        let is_first_fault = self.passed.is_none()
            && self.result.as_ref().err().map(ToString::to_string)
                != result.as_ref().err().map(ToString::to_string);
        match &result {
            Err(error) if is_first_fault || kind(&result) != kind(&self.result) => {
                tracing::error!("{error}");
            }
            Ok(_) if self.result.is_err() && self.passed.is_some() => {
                tracing::info!("{what} works again");
            }
            _ => {}
        }
        if result.is_ok() {
            self.passed = self.passed.max(Some(began));
        }
        self.result = result;
    }
}

fn unchecked() -> KeyError {
    HsmError::Unavailable("it is checked once the store has answered".into()).into()
}

fn hung() -> KeyError {
    StoreError::Hung(PATIENCE).into()
}

async fn impatiently<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    timeout(PATIENCE, work).await.map_err(|_| hung())?
}

/// Goes on waiting after `report`, since a call that is only slow must get the time to finish.
async fn reporting_a_hang<T>(work: impl Future<Output = T>, report: impl FnOnce()) -> T {
    let mut work = pin!(work);
    if let Ok(result) = timeout(PATIENCE, &mut work).await {
        return result;
    }
    report();
    work.await
}

#[cfg(all(test, feature = "simulation"))]
mod tests {
    use super::*;
    use crate::keystore::rig::keystore;
    use crate::simulation::{Hardware, advance};

    #[tokio::test(start_paused = true)]
    async fn the_hsm_is_checked_ten_times_in_a_lease_and_at_least_every_five_minutes() {
        advance(TICK);
        let state = tempfile::tempdir().unwrap();
        let keystore = keystore(&Hardware::default(), &state).await;
        let checks = || keystore.inner.keyring.paths()[0].hsm.counters().checks;
        for (lease, expected) in
            [(Duration::from_mins(5), 19..=21), (Duration::from_hours(24), 1..=3)]
        {
            keystore.set_cache(CacheSettings { any: lease, unused: lease, offline: lease });
            let before = checks();
            for _second in 0..600 {
                advance(Duration::from_secs(1));
                sleep(Duration::from_secs(1)).await;
            }
            assert!(expected.contains(&(checks() - before)), "{}", checks() - before);
        }
    }
}
