//! Named keys: wrapped by the HSM, kept in a store, and cached under a lease.
//!
//! `format` is what is stored. `follow` keeps up with the store's journal, and `access` makes every
//! read and write conditional on it. The other modules are operations built on those two.

mod access;
mod approval;
mod backup;
mod backup_file;
mod cache;
mod continuous;
mod documents;
mod draft;
mod edits;
mod error;
mod failover;
mod fill;
mod follow;
#[cfg(all(test, feature = "simulation"))]
mod forgeries;
mod format;
mod groups;
mod health;
mod history;
mod hsm_checks;
mod hsm_set;
mod key;
mod keyring;
mod lifecycle;
mod lost_header;
mod mend;
mod migrate;
mod overview;
mod replaced;
mod reread;
mod restore;
mod rewrap;
#[cfg(all(test, feature = "simulation"))]
mod rig;
mod seen;
mod setup;
mod spares;
#[cfg(all(test, feature = "simulation"))]
mod standby_tests;
mod store_key;
mod survey;
mod take_over;
mod unseal;
mod usage;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64};

use arc_swap::ArcSwapOption;
use tokio::runtime::Handle;
use tokio::sync::{Mutex, watch};
use tokio_util::sync::DropGuard;
use zeroize::Zeroizing;

pub use approval::Approver;
pub use backup::Backup;
pub use cache::CacheSettings;
pub use continuous::{ContinuousCopy, CopyStatus, Destination, Stamp};
pub use documents::{Document, LARGEST_DOCUMENT};
pub use error::KeyError;
pub use follow::Confirmation;
pub use format::{
    Deletion, Edit, Id as VersionId, KeyInfo, MOST_HSMS, NEWEST_FORMAT, Subject, VersionInfo,
};
pub use health::{Counters, Status};
pub use hsm_checks::HsmReport;
pub use key::{Key, Opener, Version};
pub use lost_header::LostHeader;
pub use migrate::Moved;
pub use overview::ChangedKeys;
pub use rewrap::{Progress, Rewrapped};
pub use survey::{Finding, Survey};
pub use take_over::{MOST_VAULT_VERSIONS, VaultKey, VaultVersion};
pub use unseal::{Opened, Unsealed};

use self::cache::{Cache, Flight};
use self::error::Result;
use self::keyring::{Keyring, overlapped};
use crate::aside;
use crate::crypto::{Dialect, transit};
use crate::store::Store;

/// Clones share everything. Background work ends when the last one is dropped.
#[derive(Clone)]
pub struct Keystore {
    inner: Arc<Inner>,
    approver: Option<Arc<dyn Approver>>,
    _checks: Arc<DropGuard>,
}

struct Inner {
    own: std::sync::Weak<Self>,
    store: Store,
    seen: seen::SeenLog,
    keyring: Keyring,
    /// Versions that lack a copy under one of the wrapping keys.
    missing_copies: AtomicU64,
    cache: Arc<Cache>,
    usage: usage::Usage,
    copier: continuous::Copier,
    runtime: Handle,
    /// `None` until the HSM has given up the store key.
    view: ArcSwapOption<follow::View>,
    follower: Mutex<follow::Follower>,
    /// The last journal entry that the seen log is known to hold.
    remembered: Mutex<Option<format::Position>>,
    /// Whether the seen log's latest attempt to catch up succeeded. If not, no key is called absent.
    has_remembered: AtomicBool,
    /// This process's writes would only get in each other's way.
    writer: Mutex<()>,
    /// Writes to keys wait here first, so that a block or a bundle waits for two of them at most.
    key_writers: Mutex<()>,
    groups: groups::Groups,
    confirmations: watch::Sender<Confirmation>,
    health: parking_lot::Mutex<health::Health>,
}

impl Keystore {
    /// Runs `work` on a key. When the key is warm, this is ready at once and takes no lock.
    #[inline]
    pub async fn with_key<T>(&self, name: &str, work: impl FnOnce(&Key) -> T) -> Result<T> {
        match self.inner.cache.with(name, |key| work(key)) {
            Ok(result) => Ok(result),
            Err(work) => Ok(work(&aside(|| self.inner.load(name)).await?)),
        }
    }

    /// A key to hold for the length of one request.
    pub async fn key(&self, name: &str) -> Result<Arc<Key>> {
        match self.inner.cache.with(name, Arc::clone) {
            Ok(key) => Ok(key),
            Err(_) => aside(|| self.inner.load(name)).await,
        }
    }

    /// The key as the store has it now, whatever is left of the lease. Callers that come together
    /// share one read.
    pub async fn current_key(&self, name: &str) -> Result<Arc<Key>> {
        self.confirm().await?;
        self.inner.view()?.tip()?;
        self.key(name).await
    }

    /// Appends the plaintext to `out`.
    #[inline]
    pub async fn decrypt(
        &self,
        name: &str,
        ciphertext: &[u8],
        context: &[u8],
        dialect: Dialect,
        out: &mut Vec<u8>,
    ) -> Result<Opener> {
        let mut open = |key: &Key| key.open(ciphertext, context, dialect, out);
        let (opened, tried) = self.with_key(name, |key| (open(key), key.edit)).await?;
        if let Some(opener) = opened {
            return Ok(opener);
        }
        if ciphertext.len() < transit::OVERHEAD {
            return Err(KeyError::NotAuthentic);
        }
        let (_, opened) = aside(|| self.open_under_newer(name, tried, open)).await?;
        opened.ok_or(KeyError::NotAuthentic)
    }

    /// Hands `take` the plaintext and the version for each ciphertext and context, or `None` for
    /// one that does not open. It stops when `take` fails.
    pub async fn decrypt_each<'a>(
        &self,
        name: &str,
        items: impl Iterator<Item = (&'a [u8], &'a [u8])>,
        dialect: Dialect,
        mut take: impl FnMut(Option<(&[u8], Opener)>) -> Result<()>,
    ) -> Result<()> {
        let (mut key, mut is_reread) = (self.key(name).await?, false);
        let mut out = Zeroizing::new(Vec::new());
        for (ciphertext, context) in items {
            out.clear();
            let mut open = |key: &Key| key.open(ciphertext, context, dialect, &mut out);
            let mut opened = open(&key);
            if opened.is_none()
                && ciphertext.len() >= transit::OVERHEAD
                && !std::mem::replace(&mut is_reread, true)
            {
                (key, opened) = aside(|| self.open_under_newer(name, key.edit, open)).await?;
            }
            take(opened.map(|opener| (&out[..], opener)))?;
        }
        Ok(())
    }

    /// For a ciphertext that the key as of edit `tried` does not open: another node may have added
    /// a version a moment ago.
    async fn open_under_newer(
        &self,
        name: &str,
        tried: format::Id,
        open: impl FnOnce(&Key) -> Option<Opener>,
    ) -> Result<(Arc<Key>, Option<Opener>)> {
        let latest = self.inner.reload(name).await?;
        let opened = (latest.edit != tried).then(|| open(&latest));
        Ok((latest, opened.flatten()))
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
                inner.unwrap_key(&view, &name, &record, cached).await
            }
        })
    }

    /// Unwraps the live versions that `cached` does not have already.
    async fn unwrap_key(
        &self,
        view: &follow::View,
        name: &str,
        record: &format::Record,
        cached: Option<Arc<Key>>,
    ) -> Result<Arc<Key>> {
        record.current().ok_or(KeyError::NotFound)?;
        if let Some(same) = cached.as_ref().filter(|key| key.edit == record.edit.id) {
            return Ok(same.clone());
        }
        let versions = record.live().map(|stored| {
            let known = cached.as_ref().and_then(|key| key.version(stored.info.id));
            async move {
                let version = match known {
                    Some(version) => version,
                    None => self.reveal(view, name, stored).await?.into(),
                };
                Ok(key::Live { version, last_use: self.usage.of(name, stored.info.id) })
            }
        });
        let versions: Vec<_> = versions.collect();
        Key::new(record, overlapped(versions).await?).map(Arc::new)
    }
}
