//! Bringing keys from the store, through the HSM, into the cache.
//!
//! A cold key first gets only its current version. The others follow when a request needs them, or
//! else after the next check of the store, so that they too are at hand in an outage.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::time::sleep;

use super::cache::Flight;
use super::error::{KeyError, Result};
use super::key::{Key, Live, Need};
use super::keyring::overlapped;
use super::{Inner, Keystore};

const MOST_WARMED: usize = 10_000;
/// This leaves half of an HSM's usual sessions to requests.
const WARMED_AT_ONCE: usize = 16;
/// Each of these has several unwraps in flight.
const FINISHED_AT_ONCE: usize = 2;
const RETRY: Duration = Duration::from_secs(1);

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
        let key = match self.join_load(name, need).await {
            // That load may have looked before the key was created, and this request came after.
            (Err(KeyError::NotFound), false) => self.join_load(name, need).await.0?,
            (result, _) => result?,
        };
        key.fault.clone().filter(|_| !key.meets(need)).map_or(Ok(key), Err)
    }

    /// Loads the keys that have changed, or lack their older versions, after each check of the store.
    pub(super) async fn finish_keys(self: Arc<Self>) {
        let mut confirmations = self.confirmations.subscribe();
        let finish = async |name: String| match self.load(&name, Need::AllVersions).await {
            Ok(_) | Err(KeyError::NotFound) => {}
            Err(error) if error.is_outage() => {
                self.cache.finish_later(name);
                sleep(RETRY).await;
            }
            Err(error) => tracing::error!("key {name:?} cannot be loaded whole: {error}"),
        };
        while confirmations.changed().await.is_ok() {
            let loads = Vec::from_iter(self.cache.take_unfinished().into_iter().map(&finish));
            stream::iter(loads).buffer_unordered(FINISHED_AT_ONCE).count().await;
        }
    }

    /// Every version that can be had, as a read that began after this call found it.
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
                Ok(key) if !key.meets(need) && key.fault.is_none() => {}
                result => return (result, is_new),
            }
        }
    }

    fn flight(self: &Arc<Self>, name: &str, need: Need) -> (Flight, bool) {
        self.cache.flight(&self.runtime, name, |cached| {
            let (inner, name) = (self.clone(), name.to_owned());
            async move {
                let loaded = inner.read_key(&name, cached, need).await;
                inner.unreadable.note(&name, &loaded);
                loaded
            }
        })
    }

    /// Keeps the live versions that `cached` has, and unwraps what else is needed.
    async fn read_key(&self, name: &str, cached: Option<Arc<Key>>, need: Need) -> Result<Arc<Key>> {
        let (view, found) = self.find(name).await?;
        let (view, record) = (&view, &found.record?.ok_or(KeyError::NotFound)?);
        let current = record.current().ok_or(KeyError::NotFound)?.id;
        if let Some(same) = cached.as_ref().filter(|it| it.edit == record.edit.id && it.meets(need))
        {
            return Ok(same.clone());
        }
        let versions = record.live().filter_map(|stored| {
            let known = cached.as_ref().and_then(|key| key.version(stored.info.id));
            let is_needed = need == Need::AllVersions || stored.info.id == current;
            (is_needed || known.is_some()).then_some(async move {
                if let Some(known) = known {
                    return Ok(Ok(known.clone()));
                }
                match self.reveal(view, name, stored).await {
                    // One that is lost must not take the others' data with it.
                    Err(fault) if stored.info.id != current => Ok(Err(fault)),
                    revealed => Ok(Ok(Live::new(revealed?, self.usage.of(name, stored.info.id)))),
                }
            })
        });
        let versions: Vec<_> = versions.collect();
        let versions = overlapped(versions).await?;
        let fault = versions.iter().find_map(|version| version.as_ref().err().cloned());
        Key::new(record, versions.into_iter().flatten().collect(), fault).map(Arc::new)
    }
}

#[cfg(all(test, feature = "simulation"))]
mod tests {
    use tempfile::TempDir;

    use crate::crypto::Dialect::Kes;
    use crate::hsm::Wrapped;
    use crate::keystore::KeyError;
    use crate::keystore::rig::keystore;
    use crate::keystore::write::Write;
    use crate::simulation::Hardware;

    #[tokio::test]
    async fn a_version_that_is_lost_costs_only_its_own_ciphertexts() {
        let (hardware, state) = (Hardware::default(), TempDir::new().unwrap());
        let keystore = keystore(&hardware, &state).await;
        let mut sealed = [const { Vec::new() }; 3];
        for out in &mut sealed {
            keystore.with_key("key", |key| key.seal(b"data", b"", Kes, out)).await.unwrap();
            keystore.rotate("key", None).await.unwrap();
        }
        let (view, found) = keystore.inner.find("key").await.unwrap();
        let (mut record, mut write) = (found.record.clone().unwrap().unwrap(), Write::default());
        record.versions[1].secret.wrapped = Wrapped::from_bytes(vec![0; 96]);
        write.put(&view, &found, &record);
        assert!(keystore.inner.commit(&view, &write).await.unwrap());
        keystore.inner.cache.clear();

        let open =
            async |at: usize| keystore.decrypt("key", &sealed[at], b"", Kes, &mut vec![]).await;
        assert_eq!([open(2).await.unwrap().number, open(0).await.unwrap().number], [3, 1]);
        assert!(matches!(open(1).await, Err(KeyError::Damaged(_))));
        let current = keystore.current_key("key").await.unwrap();
        assert_eq!(current.seal(b"data", b"", Kes, &mut vec![]), 4);
        assert!(matches!(keystore.key("key").await, Err(KeyError::Damaged(_))));
        assert_eq!(keystore.status().unreadable_keys, ["key"]);

        keystore.retire("key", &[record.versions[1].info.id], None).await.unwrap();
        keystore.key("key").await.unwrap();
        assert!(keystore.status().unreadable_keys.is_empty());
    }
}
