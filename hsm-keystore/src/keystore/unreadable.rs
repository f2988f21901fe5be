//! The keys that this node has found damaged, for its status.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::time::sleep;

use super::Inner;
use super::error::{KeyError, Result};
use super::key::{Key, Need};
use crate::store::StoreError;

/// `store check` finds them all.
const MOST_NAMES: usize = 20;
const RETRY: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Unreadable(Mutex<BTreeSet<String>>);

impl Unreadable {
    pub fn names(&self) -> Vec<String> {
        self.0.lock().iter().cloned().collect()
    }

    pub fn add(&self, name: &str) {
        let mut names = self.0.lock();
        if names.len() < MOST_NAMES {
            names.insert(name.to_owned());
        }
    }

    /// An outage, or a key whose older versions have not been tried, says nothing either way.
    pub fn note(&self, name: &str, loaded: &Result<Arc<Key>>) {
        let is_damage = |fault: &KeyError| {
            fault.concerns_one_key() || matches!(fault, KeyError::Store(StoreError::Damaged(_)))
        };
        match loaded {
            Err(KeyError::NotFound) => drop(self.0.lock().remove(name)),
            Ok(key) if key.meets(Need::AllVersions) => drop(self.0.lock().remove(name)),
            Ok(key) if key.fault.as_ref().is_some_and(is_damage) => self.add(name),
            Err(fault) if is_damage(fault) => self.add(name),
            _ => {}
        }
    }
}

impl Inner {
    /// A repair makes no edit, so nothing else would tell of it.
    pub(super) async fn retry_unreadable_keys(self: Arc<Self>) {
        loop {
            sleep(RETRY).await;
            join_all(self.unreadable.names().iter().map(|name| self.reload(name))).await;
        }
    }
}
