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
mod load;
mod lost_header;
mod mend;
mod migrate;
mod overview;
mod queue;
mod replaced;
mod reread;
mod restore;
mod rewrap;
#[cfg(all(test, feature = "simulation"))]
mod rig;
mod seen;
mod setup;
mod spare_changes;
mod spares;
#[cfg(all(test, feature = "simulation"))]
mod standby_tests;
mod store_key;
mod survey;
mod take_over;
mod unreadable;
mod unseal;
mod usage;
mod view;
mod write;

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

use self::cache::Cache;
use self::error::Result;
use self::key::Need;
use self::keyring::Keyring;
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
    unreadable: unreadable::Unreadable,
    usage: usage::Usage,
    copier: continuous::Copier,
    runtime: Handle,
    /// `None` until the HSM has given up the store key.
    view: ArcSwapOption<view::View>,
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
        self.with(name, Need::AllVersions, |key| work(key)).await
    }

    /// For encrypting: a cold key then waits for one unwrap, however many versions it has.
    #[inline]
    pub async fn with_current_version<T>(
        &self,
        name: &str,
        work: impl FnOnce(&Key) -> T,
    ) -> Result<T> {
        self.with(name, Need::CurrentVersion, |key| work(key)).await
    }

    /// A key to hold for the length of one request.
    pub async fn key(&self, name: &str) -> Result<Arc<Key>> {
        self.with(name, Need::AllVersions, Arc::clone).await
    }

    /// For encrypting: the key as the store has it now, whatever is left of the lease. Callers
    /// that come together share one read.
    pub async fn current_key(&self, name: &str) -> Result<Arc<Key>> {
        self.confirm().await?;
        self.inner.view()?.tip()?;
        self.with(name, Need::CurrentVersion, Arc::clone).await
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
        let (opened, tried) =
            self.with_current_version(name, |key| (open(key), key.edit_if_whole())).await?;
        if let Some(opener) = opened {
            return Ok(opener);
        }
        if ciphertext.len() < transit::OVERHEAD {
            return Err(KeyError::NotAuthentic);
        }
        let (key, opened) = aside(|| self.open_under_others(name, tried, open)).await?;
        opened.ok_or_else(|| key.fault.clone().unwrap_or(KeyError::NotAuthentic))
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
        let mut key = self.with(name, Need::CurrentVersion, Arc::clone).await?;
        let mut is_reread = false;
        let mut out = Zeroizing::new(Vec::new());
        for (ciphertext, context) in items {
            out.clear();
            let mut open = |key: &Key| key.open(ciphertext, context, dialect, &mut out);
            let mut opened = open(&key);
            if opened.is_none()
                && ciphertext.len() >= transit::OVERHEAD
                && !std::mem::replace(&mut is_reread, true)
            {
                (key, opened) =
                    aside(|| self.open_under_others(name, key.edit_if_whole(), open)).await?;
            }
            // The version that is missing may be the one.
            if let (None, Some(fault)) = (opened, &key.fault) {
                return Err(fault.clone());
            }
            take(opened.map(|opener| (&out[..], opener)))?;
        }
        Ok(())
    }

    #[inline]
    async fn with<T>(
        &self,
        name: &str,
        need: Need,
        work: impl FnOnce(&Arc<Key>) -> T,
    ) -> Result<T> {
        match self.inner.cache.with(name, need, work) {
            Ok(result) => Ok(result),
            Err(work) => Ok(work(&aside(|| self.inner.load(name, need)).await?)),
        }
    }

    /// For a ciphertext that the cached versions do not open. Older ones may not be unwrapped yet,
    /// and another node may have added one a moment ago. `tried` is an edit that is known to fail.
    async fn open_under_others(
        &self,
        name: &str,
        tried: Option<format::Id>,
        open: impl FnOnce(&Key) -> Option<Opener>,
    ) -> Result<(Arc<Key>, Option<Opener>)> {
        let latest = self.inner.reload(name).await?;
        let opened = (tried != Some(latest.edit)).then(|| open(&latest)).flatten();
        Ok((latest, opened))
    }
}
