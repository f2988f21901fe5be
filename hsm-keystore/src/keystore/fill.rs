//! Counting the versions that lack a copy under one of the wrapping keys, and making those copies.

use std::collections::{BTreeMap, HashSet};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use super::error::Result;
use super::format::{Id, StoredVersion, path};
use super::keyring::overlapped;
use super::spare_changes::Spare;
use super::view::View;
use super::write::{Found, MOST_RECORDS};
use super::{ChangedKeys, Keystore, Progress};
use crate::Moment;

const PAUSE: Duration = Duration::from_secs(2);
/// Between looks at the versions that lack a copy. Another node may have made it meanwhile.
const RETRY: Duration = Duration::from_secs(10);
/// Between looks at all versions, which finds copies that were damaged or removed.
const RECOUNT: Duration = Duration::from_hours(1);

/// A version of the name at this place in a batch, and a wrapping key under which it has no copy.
type Gap<'a> = (usize, &'a StoredVersion, Id);

/// What is known of the copies under one set of wrapping keys.
#[derive(Default)]
struct Census {
    wrappings: Vec<Id>,
    /// Those of them that are about to be removed, and need no copies.
    leaving: Vec<Id>,
    /// How many versions lack one, for each name that has any.
    lacking: BTreeMap<String, u64>,
    total: u64,
    /// The versions that lack one among the names which the first walk has yet to reach.
    ahead: u64,
    seen: Option<ChangedKeys>,
    next_walk: Moment,
    next_retry: Moment,
    /// The wrapping keys that were within reach at the latest retry.
    reached: Vec<Id>,
}

impl Keystore {
    /// Keeps [`Status::missing_copies`](super::Status) true, and makes each copy once its HSM is
    /// within reach. It is for servers, and never returns.
    pub async fn keep_copies(&self) {
        let (mut census, mut confirmations) =
            (Census::default(), self.inner.confirmations.subscribe());
        loop {
            match self.tend(&mut census).await {
                Ok(()) => drop(timeout(PAUSE, confirmations.changed()).await),
                // The store has its own check, which reports this.
                Err(_) => sleep(PAUSE).await,
            }
        }
    }

    /// Makes every copy that can be made now, and returns how many versions still lack one.
    pub async fn fill_copies(&self, progress: impl Fn(Progress)) -> Result<u64> {
        self.fill_all_but(&[], progress).await
    }

    /// Brings [`Status::missing_copies`](super::Status) up to date. It makes none, and needs no HSM.
    pub async fn count_missing_copies(&self) -> Result<u64> {
        let (inner, mut count) = (&self.inner, 0);
        let mut next = inner.sync().await?.header.standbys.first().map(|_| String::new());
        while let Some(start) = next {
            inner.remember_edits().await?;
            let names =
                Vec::from_iter(inner.seen.keys_from(&start, MOST_RECORDS).await?.into_keys());
            let (view, found) = inner.find_all(&names).await?;
            count += versions_in(&self.gaps(&view, &found, &view.header.ids_in_force()).await?);
            next = names.last().map(|last| format!("{last}\0"));
        }
        inner.missing_copies.store(count, Relaxed);
        Ok(count)
    }

    pub(super) async fn fill_all_but(
        &self,
        leaving: &[Id],
        progress: impl Fn(Progress),
    ) -> Result<u64> {
        self.inner.sync().await?;
        self.inner.remember().await?;
        let total = self.inner.store.paths(path::RECORDS).await?.len();
        let mut census = Census { leaving: leaving.into(), ..Census::default() };
        self.catch_up(&mut census, |done| progress(Progress { done: done.min(total), total }))
            .await?;
        self.retry(&mut census).await?;
        Ok(census.total)
    }

    async fn tend(&self, census: &mut Census) -> Result<()> {
        let view = self.inner.view()?;
        let wrappings = view.header.wrapping_ids();
        if wrappings != census.wrappings {
            // Making the copies may take hours, and counting them does not.
            *census = Census {
                wrappings,
                ahead: self.count_missing_copies().await?,
                ..Census::default()
            };
        }
        if Moment::now() >= census.next_walk {
            self.inner.sweep_spares().await?;
            (census.seen, census.next_walk) = (None, Moment::now() + RECOUNT);
        }
        if view.header.standbys.is_empty() {
            return Ok(());
        }
        self.catch_up(census, |_| {}).await?;
        census.ahead = 0;
        self.inner.missing_copies.store(census.total, Relaxed);
        let reached = self.inner.hsm_reports(&view).1;
        if reached != census.reached || Moment::now() >= census.next_retry {
            let began = Moment::now();
            self.retry(census).await?;
            // However many there are, looking at them takes a small share of the store's time.
            census.next_retry = Moment::now() + RETRY.max(10 * began.elapsed());
            census.reached = reached;
        }
        Ok(())
    }

    /// Deals with every name at first, and after that with those that have changed.
    async fn catch_up(&self, census: &mut Census, progress: impl Fn(usize)) -> Result<()> {
        let mut done = 0;
        loop {
            let mut changed = self.changed_keys(census.seen.as_ref()).await?;
            let names = Vec::from_iter(std::mem::take(&mut changed.edits).into_keys());
            for some in names.chunks(MOST_RECORDS) {
                self.count(census, some).await?;
                done += some.len();
                progress(done);
            }
            if !census.seen.insert(changed).has_more {
                return Ok(());
            }
        }
    }

    async fn retry(&self, census: &mut Census) -> Result<()> {
        for some in Vec::from_iter(census.lacking.keys().cloned()).chunks(MOST_RECORDS) {
            self.count(census, some).await?;
        }
        Ok(())
    }

    async fn count(&self, census: &mut Census, names: &[String]) -> Result<()> {
        let (at_first, left) = self.complete(names, &census.leaving).await?;
        census.ahead = census.ahead.saturating_sub(at_first);
        for (name, lacking) in names.iter().zip(left) {
            let before = match lacking {
                0 => census.lacking.remove(name),
                _ => census.lacking.insert(name.clone(), lacking),
            };
            census.total = census.total + lacking - before.unwrap_or(0);
        }
        self.inner.missing_copies.store(census.total + census.ahead, Relaxed);
        Ok(())
    }

    /// In the order of the versions.
    async fn gaps<'a>(
        &self,
        view: &View,
        found: &'a [Found],
        under: &[Id],
    ) -> Result<Vec<Gap<'a>>> {
        let mut needed = Vec::new();
        // A damaged record has no versions to count, and is `store check`'s to report.
        for (at, found) in found.iter().enumerate() {
            for stored in found.record.iter().flatten().flat_map(|record| &record.versions) {
                let others = under.iter().filter(|id| **id != stored.secret.wrapping);
                needed.extend(others.map(|id| (at, stored, *id)));
            }
        }
        let places = Vec::from_iter(needed.iter().map(|(_, stored, id)| (*id, stored.info.id)));
        let mut present = self.inner.read_spares(view, &places).await?.into_iter();
        needed.retain(|_| present.next().flatten().is_none());
        Ok(needed)
    }

    /// Makes the copies that it can. Returns how many versions lacked one and, for each name, how
    /// many still do.
    async fn complete(&self, names: &[String], leaving: &[Id]) -> Result<(u64, Vec<u64>)> {
        let inner = &*self.inner;
        let (view, found) = inner.find_all(names).await?;
        let (view, ring) = (&*view, &inner.keyring.ring(&view));
        let mut in_force = view.header.ids_in_force();
        in_force.retain(|id| !leaving.contains(id));
        let needed = self.gaps(view, &found, &in_force).await?;

        let away =
            &Mutex::new(Vec::from_iter(in_force.into_iter().filter(|id| !ring.reaches(*id))));
        let mut jobs = Vec::new();
        for &(at, stored, wrapping) in &needed {
            let (name, info) = (&names[at], &stored.info);
            jobs.push(async move {
                if away.lock().contains(&wrapping) {
                    return Ok(None);
                }
                let Ok(version) = inner.reveal(view, name, stored).await else { return Ok(None) };
                let binding = info.binding(view.header.store, name);
                let wrapped = ring.wrap_under(wrapping, &version.secret(), &binding).await;
                let spare =
                    |wrapped| Spare { name: name.clone(), version: info.id, wrapping, wrapped };
                Ok(wrapped.inspect_err(|_| away.lock().push(wrapping)).ok().map(spare))
            });
        }
        let made = overlapped(jobs).await?;
        let unmade = needed.iter().zip(&made).filter(|(_, spare)| spare.is_none());
        let unmade: HashSet<_> = unmade.map(|((at, stored, _), _)| (*at, stored.info.id)).collect();
        let mut lacking = vec![0; names.len()];
        unmade.into_iter().for_each(|(at, _)| lacking[at] += 1);
        inner.store_spares(&Vec::from_iter(made.into_iter().flatten())).await?;
        Ok((versions_in(&needed), lacking))
    }
}

fn versions_in(gaps: &[Gap]) -> u64 {
    gaps.chunk_by(|(_, one, _), (_, next, _)| one.info.id == next.info.id).count() as u64
}
