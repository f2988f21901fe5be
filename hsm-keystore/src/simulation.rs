//! A fake clock, store and HSM, for tests that run whole nodes on one thread with paused time.
//!
//! Only tests turn on the feature that compiles this. Even then, nothing is faked on a thread that
//! has not asked for it. The fake HSM keeps no secret.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{self, BoxStream, StreamExt};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::sleep;

use crate::hsm::KeyUri;
use crate::store::{Entry, Range, Scratch, Transaction};
use crate::{Moment, StoreError, StoreSettings};

/// How long a hung part keeps a call before it fails, as if a deadline had passed.
const HANG: Duration = Duration::from_secs(9);

thread_local! {
    static NOW: Cell<Option<Moment>> = const { Cell::new(None) };
    static PLUGGED_IN: RefCell<Option<Hardware>> = const { RefCell::new(None) };
}

/// Stops this thread's clock, if it still runs, and moves it on.
pub fn advance(by: Duration) {
    NOW.set(Some(NOW.get().unwrap_or_default() + by));
}

/// No two readings are the same, so they order events as a real clock's do.
pub(crate) fn now() -> Option<Moment> {
    NOW.set(NOW.get().map(|now| now + Duration::from_nanos(1)));
    NOW.get()
}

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
        PLUGGED_IN.set(Some(self.clone()));
    }
}

pub(crate) fn store(settings: &StoreSettings) -> Option<FakeStore> {
    PLUGGED_IN.with_borrow(Clone::clone).map(|hardware| match settings {
        StoreSettings::Etcd(_) => hardware.store,
        StoreSettings::Sqlite { .. } => hardware.disk,
    })
}

pub(crate) fn hsm(key: &KeyUri) -> Option<Cable> {
    let is_standby = key.label() == Some(b"standby");
    PLUGGED_IN.with_borrow(Clone::clone).map(|own| if is_standby { own.standby } else { own.hsm })
}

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

type Entries = BTreeMap<String, Vec<u8>>;

#[derive(Clone, Default)]
pub struct FakeStore {
    pub cable: Cable,
    entries: watch::Sender<Entries>,
}

impl FakeStore {
    /// The same store, as another machine reaches it.
    pub fn by_another_cable(&self) -> Self {
        Self { cable: Cable::default(), entries: self.entries.clone() }
    }

    /// Changes the entries behind every node's back.
    pub fn tamper(&self, change: impl FnOnce(&mut Entries)) {
        self.entries.send_if_modified(|entries| {
            change(entries);
            false
        });
    }

    pub(crate) async fn read(
        &self,
        paths: Vec<String>,
    ) -> Result<Vec<Option<Vec<u8>>>, StoreError> {
        self.call(|| {
            Ok(paths.iter().map(|path| self.entries.borrow().get(path).cloned()).collect())
        })
        .await
    }

    pub(crate) async fn range(&self, range: Range) -> Result<Vec<Entry>, StoreError> {
        self.call(|| {
            let entries = self.entries.borrow();
            let found = entries.range(range.start.clone()..range.end());
            let found = found.take(range.limit.unwrap_or(usize::MAX));
            Ok(found.map(|(path, value)| (path.clone(), value.clone())).collect())
        })
        .await
    }

    pub(crate) async fn snapshot(&self, range: Range) -> Result<Scratch, StoreError> {
        let (copy, entries) = (Scratch::new()?, self.range(range).await?);
        entries.iter().try_for_each(|(path, value)| copy.put(path, value)).map(|()| copy)
    }

    pub(crate) async fn commit(&self, transaction: Transaction) -> Result<bool, StoreError> {
        let Transaction { expect, write } = transaction;
        let apply = |entries: &mut Entries| {
            let holds = expect.iter().all(|(path, value)| entries.get(path) == value.as_ref());
            for (path, value) in write.into_iter().filter(|_| holds) {
                match value {
                    Some(value) => entries.insert(path, value),
                    None => entries.remove(&path),
                };
            }
            holds
        };
        self.call(|| self.room().map(|()| self.entries.send_if_modified(apply))).await
    }

    pub(crate) async fn check_room(&self, _: &str) -> Result<(), StoreError> {
        self.call(|| self.room()).await
    }

    pub(crate) fn changes(&self, _: &str) -> BoxStream<'static, ()> {
        let watch = (self.entries.subscribe(), self.cable.clone());
        let next = async |(mut entries, cable): (watch::Receiver<Entries>, Cable)| {
            while entries.changed().await.is_ok() && !cable.carries().await {}
            Some(((), (entries, cable)))
        };
        stream::unfold(watch, next).boxed()
    }

    fn room(&self) -> Result<(), StoreError> {
        match self.cable.condition() {
            Condition::Full => Err(StoreError::Full("as simulated".into())),
            Condition::ReadOnly => Err(StoreError::ReadOnly("as simulated".into())),
            _ => Ok(()),
        }
    }

    /// The request or the reply may be lost.
    async fn call<T>(&self, work: impl FnOnce() -> Result<T, StoreError>) -> Result<T, StoreError> {
        let lost = || StoreError::Unreachable("as simulated".into());
        self.cable.carries().await.then_some(()).ok_or_else(lost)?;
        let result = work();
        self.cable.carries().await.then_some(result).ok_or_else(lost)?
    }
}
