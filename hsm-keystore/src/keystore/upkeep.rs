//! The background work: checking the store and the HSM, and ending the lease when they fail.
//!
//! Each has a task of its own, so a hung HSM delays no delete, and nothing delays the lease's end.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use jiff::Timestamp;
use tokio::time::{sleep, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::cache::CacheSettings;
use super::error::{KeyError, Result};
use super::format::path;
use super::{Inner, Keystore};
use crate::hsm::HsmError;
use crate::recovery::RecoveryInfo;

const CHECK_INTERVAL: Duration = Duration::from_secs(2);
/// How often the lease is looked at, and the shortest time between checks.
const TICK: Duration = Duration::from_millis(250);

/// What the latest checks found.
#[derive(Clone, Debug)]
pub struct Status {
    /// Known once the HSM has answered.
    pub store_id: Option<String>,
    /// How long the store took to answer.
    pub store: Result<Duration>,
    pub hsm: Result<()>,
    pub went_back: bool,
    /// How long warm keys would still be served if no check passed from now on.
    pub lease_left: Duration,
    pub cached_keys: usize,
    /// Versions made since the latest backup began, even if purged since.
    pub versions_in_no_backup: u64,
    pub last_backup: Option<Timestamp>,
    pub rewrapping: bool,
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
    cache: CacheSettings,
    store: Check<Duration>,
    hsm: Check<()>,
    memory: Check<()>,
}

struct Check<T> {
    result: Result<T>,
    /// When the latest check that passed began.
    passed: Option<Instant>,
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
            hsm: health.hsm.result.clone(),
            went_back: view.is_some_and(|view| view.tip.is_err()),
            lease_left: health.lease_left(),
            cached_keys: self.inner.cache.len(),
            versions_in_no_backup: made.saturating_sub(backup.map_or(0, |b| b.versions_made)),
            last_backup: backup.map(|backup| backup.at),
            rewrapping: view.is_some_and(|view| view.header.previous.is_some()),
            recovery: view.and_then(|view| Some(view.header.recovery.as_ref()?.info.clone())),
        }
    }

    /// Asks the store now, and returns how long it took. For the HSM it goes by the latest check.
    pub async fn ready(&self) -> Result<Duration> {
        let latency = self.inner.check_store().await?;
        self.inner.health.lock().hsm.result.clone().map(|()| latency)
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
    let began = Instant::now();
    let first = inner.sync().await;
    match &first {
        Ok(_) => {
            inner.check_store().await.ok();
            inner.check_hsm().await;
        }
        Err(error) if error.is_outage() => {
            inner.record_store_check(began, &first).ok();
        }
        Err(error) => return Err(error.clone()),
    }
    let stop = CancellationToken::new();
    inner.runtime.spawn(stop.clone().run_until_cancelled_owned(inner.clone().follow_store()));
    inner.runtime.spawn(stop.clone().run_until_cancelled_owned(inner.clone().watch_hsm()));
    inner.runtime.spawn(stop.clone().run_until_cancelled_owned(inner.clone().keep_time()));
    inner.runtime.spawn(stop.clone().run_until_cancelled_owned(inner.clone().reread_warm_keys()));
    Ok(stop.drop_guard())
}

impl Inner {
    async fn follow_store(self: Arc<Self>) {
        let mut changes = self.store.changes(path::JOURNAL);
        loop {
            if self.check_store().await.is_ok() {
                for name in self.cache.take_outdated() {
                    drop(self.flight(&name));
                }
                let (began, result) = (Instant::now(), self.remember().await);
                self.health.lock().memory.record("the node's memory of the store", began, result);
            }
            let pause = self.health.lock().pause();
            timeout(pause, changes.next()).await.ok();
        }
    }

    async fn watch_hsm(self: Arc<Self>) {
        loop {
            let pause = self.health.lock().pause();
            sleep(pause).await;
            self.check_hsm().await;
        }
    }

    async fn keep_time(self: Arc<Self>) {
        let mut swept = Instant::now();
        loop {
            sleep(TICK).await;
            let (cache, lease_left, renewed) = {
                let health = self.health.lock();
                (health.cache, health.lease_left(), health.renewed())
            };
            if lease_left.is_zero() {
                let wiped = self.cache.evict_older_than(cache.lease());
                if wiped > 0 && cache.lease() > TICK {
                    tracing::error!("the lease on cached keys has ended; {wiped} wiped");
                }
            }
            // Only a renewal lets idle keys go, so none goes during an outage.
            let sweep_interval = (cache.unused / 4).min(Duration::from_secs(60));
            if renewed.is_some_and(|renewed| renewed > swept + sweep_interval) {
                swept = Instant::now();
                self.cache.evict_idle(cache.unused);
            }
        }
    }

    async fn check_store(&self) -> Result<Duration> {
        let began = Instant::now();
        let view = self.sync().await;
        self.record_store_check(began, &view)
    }

    fn record_store_check(
        &self,
        began: Instant,
        view: &Result<Arc<super::follow::View>>,
    ) -> Result<Duration> {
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

    async fn check_hsm(&self) {
        let Some(view) = self.view.load_full() else { return };
        let began = Instant::now();
        let result = match self.keyring.holder_of(&view.header.wrapping).await {
            Ok(hsm) => hsm.check().await.map_err(KeyError::from),
            Err(error) => Err(error),
        };
        self.health.lock().hsm.record("the HSM", began, result);
    }
}

impl Health {
    pub fn new(cache: CacheSettings) -> Self {
        Self {
            cache,
            store: Check { result: Ok(Duration::ZERO), passed: None },
            hsm: Check { result: Err(unchecked()), passed: None },
            memory: Check { result: Ok(()), passed: None },
        }
    }

    /// Why the latest checks failed.
    pub fn fault(&self) -> KeyError {
        self.store.result.clone().and(self.hsm.result.clone()).err().unwrap_or_else(unchecked)
    }

    /// The latest moment up to which every change was applied and the HSM is known to have worked.
    fn renewed(&self) -> Option<Instant> {
        Some(self.store.passed?.min(self.hsm.passed?))
    }

    fn lease_left(&self) -> Duration {
        self.renewed().map_or(Duration::ZERO, |at| self.cache.lease().saturating_sub(at.elapsed()))
    }

    fn pause(&self) -> Duration {
        let is_well = self.store.result.is_ok() && self.hsm.result.is_ok();
        let longest = if is_well { CHECK_INTERVAL } else { TICK * 2 };
        (self.cache.lease() / 4).clamp(TICK, longest)
    }
}

impl<T> Check<T> {
    /// Logs when the kind of fault changes, and not every time that it is seen.
    fn record(&mut self, what: &str, began: Instant, result: Result<T>) {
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
