//! When each version last encrypted or decrypted.
//!
//! A request only notes the second in memory. Nodes save that to the store now and then, outside
//! the journal, so the times are a guide for people and nothing is decided by them.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::Duration;

use jiff::Timestamp;
use nix::time::{ClockId, clock_gettime};
use parking_lot::Mutex;

use super::Keystore;
use super::error::{MOST_VERSIONS, Result};
use super::format::{Id, path};
use super::view::View;
use crate::store::{MOST_BYTES, Transaction};

/// How far the store may lag behind a version that stays in use, in seconds.
const LAG: i64 = 3600;
const NAMES_AT_ONCE: usize = 100;

/// Seconds since 1970, by version.
type Uses = BTreeMap<Id, i64>;

/// The versions that are cached, or were until lately.
#[derive(Default)]
pub struct Usage(Mutex<HashMap<Id, Arc<LastUse>>>);

#[derive(Debug)]
pub struct LastUse {
    name: Box<str>,
    latest: AtomicI64,
    saved: AtomicI64,
}

impl LastUse {
    /// Writes once a second at most, so cores that share a key do not contend for it.
    #[inline]
    pub fn note(&self) {
        let now = clock_gettime(ClockId::CLOCK_REALTIME_COARSE).map_or(0, |now| now.tv_sec());
        if self.latest.load(Relaxed) < now {
            self.latest.store(now, Relaxed);
        }
    }
}

impl Usage {
    pub fn of(&self, name: &str, version: Id) -> Arc<LastUse> {
        let unused = || LastUse { name: name.into(), latest: 0.into(), saved: 0.into() }.into();
        self.0.lock().entry(version).or_insert_with(unused).clone()
    }

    /// By name. It forgets the versions that have left the cache and have nothing to save.
    fn unsaved(&self, lag: i64) -> Vec<(Box<str>, Uses)> {
        let mut unsaved = BTreeMap::<_, Uses>::new();
        self.0.lock().retain(|id, last| {
            let (is_cached, latest) = (Arc::strong_count(last) > 1, last.latest.load(Relaxed));
            let is_due = latest - last.saved.load(Relaxed) > if is_cached { lag } else { 0 };
            if is_due {
                unsaved.entry(last.name.clone()).or_default().insert(*id, latest);
            }
            is_cached || is_due
        });
        unsaved.into_iter().collect()
    }

    fn latest(&self, ids: &[Id]) -> Uses {
        let versions = self.0.lock();
        let uses = ids.iter().filter_map(|id| Some((*id, versions.get(id)?.latest.load(Relaxed))));
        uses.filter(|(_, at)| *at > 0).collect()
    }

    fn mark_saved(&self, uses: &Uses) {
        let versions = self.0.lock();
        for (id, at) in uses {
            versions.get(id).inspect(|last| last.saved.store(*at, Relaxed));
        }
    }
}

impl Keystore {
    /// The latest use of each of `versions` that this node made, or that any node has saved. It
    /// saves its own, so that other nodes and backups tell what this caller was told.
    pub async fn last_uses(&self, name: &str, versions: &[Id]) -> Result<Vec<Option<Timestamp>>> {
        let (view, stored) = self.inner.read(&[path::uses(name)]).await?;
        let (saved, own) = (decode(&view, name, &stored[0]), self.inner.usage.latest(versions));
        let all = merged(saved.clone(), &own);
        if all != saved && self.status().writes.is_ok() {
            // After a failure they stay unsaved, and are tried again.
            self.save(&[(name.into(), own)]).await.ok();
        }
        Ok(versions.iter().map(|id| Timestamp::from_second(*all.get(id)?).ok()).collect())
    }

    /// Saves a version's first use, and later ones hourly. At the node's `last` call it saves all.
    pub async fn save_uses(&self, last: bool) -> Result<()> {
        self.save(&self.inner.usage.unsaved(if last { 0 } else { LAG })).await
    }

    /// Up to `most` keys that any node may have used in the last `span`.
    pub(super) async fn used_within(&self, span: Duration, most: usize) -> Result<Vec<String>> {
        let (view, now) = (self.inner.view()?, Timestamp::now().as_second());
        let since = (now - LAG).saturating_sub_unsigned(span.as_secs());
        let (mut names, mut start) = (Vec::new(), String::new());
        while names.len() < most {
            let page = self.inner.store.page(path::USES, &start, NAMES_AT_ONCE).await?;
            let Some((last, _)) = page.last() else { break };
            start = format!("{last}\0");
            names.extend(page.into_iter().filter_map(|(path, stored)| {
                let name = &path[path::USES.len()..];
                decode(&view, name, &Some(stored))
                    .values()
                    .any(|at| *at >= since)
                    .then(|| name.into())
            }));
        }
        names.truncate(most);
        Ok(names)
    }

    async fn save(&self, uses: &[(Box<str>, Uses)]) -> Result<()> {
        for some in uses.chunks(NAMES_AT_ONCE) {
            let paths: Vec<_> = some.iter().map(|(name, _)| path::uses(name)).collect();
            let (view, stored) = self.inner.read(&paths).await?;
            view.tip()?;
            let (mut transaction, mut size) = (Transaction::default(), 0);
            for (((name, own), path), old) in some.iter().zip(paths).zip(stored) {
                let new = view.auth.encode(&path, &merged(decode(&view, name, &old), own));
                size += 2 * new.len();
                if size > MOST_BYTES {
                    break;
                }
                transaction.expect.push((path.clone(), old));
                transaction.write.push((path, Some(new)));
            }
            // What did not fit, or lost to another node, is still unsaved at the next call.
            let written = &some[..transaction.write.len()];
            if self.inner.store.commit(transaction).await? {
                written.iter().for_each(|(_, own)| self.inner.usage.mark_saved(own));
            }
        }
        Ok(())
    }
}

/// A damaged entry tells of no use, and the next save replaces it.
fn decode(view: &View, name: &str, stored: &Option<Vec<u8>>) -> Uses {
    let uses =
        stored.as_ref().and_then(|stored| view.auth.decode_dated(&path::uses(name), stored).ok());
    uses.map(|(uses, _)| uses).unwrap_or_default()
}

/// Purged versions stay until the entry is full, and then the longest unused go.
fn merged(saved: Uses, own: &Uses) -> Uses {
    let mut all: Vec<_> = saved.into_iter().chain(own.clone()).collect();
    all.sort_by_key(|(_, at)| *at);
    all.into_iter().rev().take(2 * MOST_VERSIONS).rev().collect()
}
