//! Named keys: wrapped by the HSM, kept in a store, and cached under a lease.
//!
//! `format` is what is stored. `follow` keeps up with the store's journal, and `access` makes every
//! read and write conditional on it. The other modules are operations built on those two.

mod access;
mod backup;
mod cache;
mod documents;
mod error;
mod follow;
mod format;
mod history;
mod key;
mod keyring;
mod lifecycle;
mod lost_header;
mod memory;
mod mend;
mod migrate;
mod reread;
mod rewrap;
mod setup;
mod survey;
mod unseal;
mod upkeep;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use arc_swap::ArcSwapOption;
use tokio::runtime::Handle;
use tokio::sync::{Mutex, watch};
use tokio_util::sync::DropGuard;

pub use backup::Backup;
pub use cache::CacheSettings;
pub use documents::{Document, LARGEST_DOCUMENT};
pub use error::KeyError;
pub use format::{Deletion, Edit, Id as VersionId, KeyInfo, Subject, VersionInfo};
pub use key::{Key, Version};
pub use lost_header::LostHeader;
pub use migrate::Moved;
pub use rewrap::{Progress, Rewrapped};
pub use survey::{Finding, Survey};
pub use unseal::Unsealed;
pub use upkeep::{Counters, Status};

use self::cache::{Cache, Flight};
use self::error::Result;
use self::keyring::{Keyring, overlapped};
use crate::crypto::Ciphertext;
use crate::store::Store;

/// Clones share everything. Background work ends when the last one is dropped.
#[derive(Clone)]
pub struct Keystore {
    inner: Arc<Inner>,
    _upkeep: Arc<DropGuard>,
}

struct Inner {
    store: Store,
    memory: memory::Memory,
    keyring: Keyring,
    cache: Arc<Cache>,
    runtime: Handle,
    /// `None` until the HSM has given up the store key.
    view: ArcSwapOption<follow::View>,
    follower: Mutex<follow::Follower>,
    /// The last journal entry that the memory is known to hold.
    remembered: Mutex<Option<format::Position>>,
    /// Whether the memory's latest attempt to catch up succeeded. If not, no key is called absent.
    has_remembered: AtomicBool,
    /// This process's writes would only get in each other's way.
    writer: Mutex<()>,
    header_changes: watch::Sender<()>,
    health: parking_lot::Mutex<upkeep::Health>,
}

impl Keystore {
    /// Runs `work` on a key. When the key is warm, this is ready at once and takes no lock.
    #[inline]
    pub async fn with_key<T>(&self, name: &str, work: impl FnOnce(&Key) -> T) -> Result<T> {
        match self.inner.cache.with(name, |key| work(key)) {
            Ok(result) => Ok(result),
            Err(work) => Ok(work(&Box::pin(self.inner.load(name)).await?)),
        }
    }

    /// A key to hold for the length of one request.
    pub async fn key(&self, name: &str) -> Result<Arc<Key>> {
        match self.inner.cache.with(name, Arc::clone) {
            Ok(key) => Ok(key),
            Err(_) => Box::pin(self.inner.load(name)).await,
        }
    }

    /// Appends the plaintext to `out`.
    #[inline]
    pub async fn decrypt(
        &self,
        name: &str,
        ciphertext: &[u8],
        context: &[u8],
        out: &mut Vec<u8>,
    ) -> Result<()> {
        let ciphertext = Ciphertext::parse(ciphertext);
        let open = |key: &Key, out: &mut Vec<u8>| {
            ciphertext.as_ref().is_ok_and(|ciphertext| key.open(ciphertext, context, out))
        };
        let (is_open, tried) = self.with_key(name, |key| (open(key, out), key.edit)).await?;
        if is_open {
            return Ok(());
        }
        // Another node may have added a version a moment ago.
        if ciphertext.is_ok() {
            let latest = Box::pin(self.inner.reload(name)).await?;
            if latest.edit != tried && open(&latest, out) {
                return Ok(());
            }
        }
        Err(KeyError::NotAuthentic)
    }
}

impl Inner {
    async fn load(self: &Arc<Self>, name: &str) -> Result<Arc<Key>> {
        let (flight, is_new) = self.flight(name);
        match flight.await {
            // That load may have looked before the key was created, and this request came after.
            Err(KeyError::NotFound) if !is_new => self.flight(name).0.await,
            result => result,
        }
    }

    /// The key as a read that began after this call found it.
    async fn reload(self: &Arc<Self>, name: &str) -> Result<Arc<Key>> {
        let (flight, is_new) = self.flight(name);
        match flight.await {
            Ok(_) | Err(KeyError::NotFound) if !is_new => self.flight(name).0.await,
            result => result,
        }
    }

    fn flight(self: &Arc<Self>, name: &str) -> (Flight, bool) {
        self.cache.flight(&self.runtime, name, |cached| {
            let (inner, name) = (self.clone(), name.to_owned());
            async move {
                let (view, found) = inner.find(&name).await?;
                let record = found.record?.ok_or(KeyError::NotFound)?;
                inner.unwrap_key(&view.header, &name, &record, cached).await
            }
        })
    }

    /// Unwraps the live versions that `cached` does not have already.
    async fn unwrap_key(
        &self,
        header: &format::Header,
        name: &str,
        record: &format::Record,
        cached: Option<Arc<Key>>,
    ) -> Result<Arc<Key>> {
        let current = record.current().ok_or(KeyError::NotFound)?.id;
        if let Some(same) = cached.as_ref().filter(|key| key.edit == record.edit.id) {
            return Ok(same.clone());
        }
        let versions = record.live().map(|stored| {
            let known = cached.as_ref().and_then(|key| key.version(stored.info.id));
            async move {
                match known {
                    Some(version) => Ok(version),
                    None => self.keyring.reveal(header, name, stored).await.map(Arc::new),
                }
            }
        });
        let versions: Vec<_> = versions.collect();
        Key::new(record.edit.id, current, overlapped(versions).await?).map(Arc::new)
    }
}
