//! Bringing keys from the store, through the HSM, into the cache.
//!
//! A cold key first gets only its current version. The others follow when a request needs them, or
//! else after the next check of the store, so that they too are at hand in an outage.

use std::sync::Arc;

use futures_util::{TryStreamExt, stream};

use super::cache::Flight;
use super::error::{KeyError, Result};
use super::follow::View;
use super::format::Record;
use super::key::{Key, Live, Need};
use super::keyring::overlapped;
use super::{Inner, Keystore};

const MOST_WARMED: usize = 10_000;
/// This leaves half of an HSM's usual sessions to requests.
const WARMED_AT_ONCE: usize = 16;

impl Keystore {
    /// Loads the keys that would still be in the cache of a node that had kept running.
    pub async fn warm_up(&self) -> Result<()> {
        let unused = self.inner.health.lock().cache.unused;
        let names = self.used_within(unused, MOST_WARMED).await?;
        let load = |name: String| async move {
            match self.with_current_version(&name, |_| ()).await {
                Err(error) if error.is_outage() => Err(error),
                // Any other fault is this key's alone, and its next request is told of it.
                _ => Ok(()),
            }
        };
        stream::iter(names.into_iter().map(Ok)).try_for_each_concurrent(WARMED_AT_ONCE, load).await
    }
}

impl Inner {
    pub(super) async fn load(self: &Arc<Self>, name: &str, need: Need) -> Result<Arc<Key>> {
        match self.join_load(name, need).await {
            // That load may have looked before the key was created, and this request came after.
            (Err(KeyError::NotFound), false) => self.join_load(name, need).await.0,
            (result, _) => result,
        }
    }

    /// The whole key, as a read that began after this call found it.
    pub(super) async fn reload(self: &Arc<Self>, name: &str) -> Result<Arc<Key>> {
        match self.join_load(name, Need::AllVersions).await {
            (Ok(_) | Err(KeyError::NotFound), false) => {
                self.join_load(name, Need::AllVersions).await.0
            }
            (result, _) => result,
        }
    }

    /// Also says whether this call began the load that answered.
    async fn join_load(self: &Arc<Self>, name: &str, need: Need) -> (Result<Arc<Key>>, bool) {
        loop {
            let (flight, is_new) = self.flight(name, need);
            match flight.await {
                // It was begun for a caller who needs less.
                Ok(key) if !key.meets(need) => {}
                result => return (result, is_new),
            }
        }
    }

    pub(super) fn flight(self: &Arc<Self>, name: &str, need: Need) -> (Flight, bool) {
        self.cache.flight(&self.runtime, name, |cached| {
            let (inner, name) = (self.clone(), name.to_owned());
            async move {
                let (view, found) = inner.find(&name).await?;
                let record = found.record?.ok_or(KeyError::NotFound)?;
                inner.unwrap_key(&view, &name, &record, cached, need).await
            }
        })
    }

    /// Keeps the live versions that `cached` has, and unwraps what else is needed.
    async fn unwrap_key(
        &self,
        view: &View,
        name: &str,
        record: &Record,
        cached: Option<Arc<Key>>,
        need: Need,
    ) -> Result<Arc<Key>> {
        let current = record.current().ok_or(KeyError::NotFound)?.id;
        if let Some(same) = cached.as_ref().filter(|it| it.edit == record.edit.id && it.meets(need))
        {
            return Ok(same.clone());
        }
        let versions = record.live().filter_map(|stored| {
            let known = cached.as_ref().and_then(|key| key.version(stored.info.id));
            let is_needed = need == Need::AllVersions || stored.info.id == current;
            (is_needed || known.is_some()).then_some(async move {
                let version = match known {
                    Some(version) => version,
                    None => self.reveal(view, name, stored).await?.into(),
                };
                Ok(Live { version, last_use: self.usage.of(name, stored.info.id) })
            })
        });
        let versions: Vec<_> = versions.collect();
        Key::new(record, overlapped(versions).await?).map(Arc::new)
    }
}
