//! The simulation's store.

use std::cell::RefCell;
use std::collections::BTreeMap;

use futures_util::stream::{self, BoxStream, StreamExt};
use tokio::sync::watch;

use super::{Entry, Range, Scratch, StoreError, StoreSettings, Transaction};
use crate::simulation::cable::{Cable, Condition};

thread_local! {
    /// What stands for etcd on this thread, and what for SQLite.
    pub(crate) static PLUGGED_IN: RefCell<Option<[FakeStore; 2]>> = const { RefCell::new(None) };
}

pub(super) fn plugged_in(settings: &StoreSettings) -> Option<FakeStore> {
    PLUGGED_IN.with_borrow(Clone::clone).map(|[etcd, sqlite]| match settings {
        StoreSettings::Etcd(_) => etcd,
        StoreSettings::Sqlite { .. } => sqlite,
    })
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

    pub(super) async fn read(
        &self,
        paths: Vec<String>,
    ) -> Result<Vec<Option<Vec<u8>>>, StoreError> {
        self.call(|| {
            Ok(paths.iter().map(|path| self.entries.borrow().get(path).cloned()).collect())
        })
        .await
    }

    pub(super) async fn range(&self, range: Range) -> Result<Vec<Entry>, StoreError> {
        self.call(|| {
            let entries = self.entries.borrow();
            let found = entries.range(range.start.clone()..range.end());
            let found = found.take(range.limit.unwrap_or(usize::MAX));
            Ok(found.map(|(path, value)| (path.clone(), value.clone())).collect())
        })
        .await
    }

    pub(super) async fn snapshot(&self, range: Range) -> Result<Scratch, StoreError> {
        let (copy, entries) = (Scratch::new()?, self.range(range).await?);
        entries.iter().try_for_each(|(path, value)| copy.put(path, value)).map(|()| copy)
    }

    pub(super) async fn commit(&self, transaction: Transaction) -> Result<bool, StoreError> {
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

    pub(super) async fn check_room(&self, _: &str) -> Result<(), StoreError> {
        self.call(|| self.room()).await
    }

    pub(super) fn changes(&self, _: &str) -> BoxStream<'static, ()> {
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
