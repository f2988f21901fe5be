//! Keeping up with the journal, and noticing when the store is no longer the one that was seen.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use super::backup::absence_of;
use super::error::{KeyError, Result};
use super::format::{Authenticator, Header, Id, Position, Tip, path, peek};
use super::seen::Mark;
use super::view::View;
use super::{Inner, lost_header};
use crate::Moment;

/// How far past its position a node looks at first, and when it turns out to be far behind.
const FEW_ENTRIES: u64 = 4;
const MANY_ENTRIES: u64 = 100;
/// The check costs a round trip, which not every write should wait for.
const GAP_CHECK_INTERVAL: Duration = Duration::from_secs(5);

/// What the latest catch-up with the store has shown.
#[derive(Clone, Copy, Debug, Default)]
pub struct Confirmation {
    /// The cache reflects every change committed before this. `None` until the first catch-up.
    pub as_of: Option<Moment>,
    /// That of the documents at the time.
    pub generation: u64,
}

pub struct Follower {
    store: Id,
    position: Position,
    acceptance: Id,
    had_no_gap: Option<Moment>,
    /// When the latest catch-up began and how it ended, for those who were queueing for it.
    latest: Option<(Moment, Result<Arc<View>>)>,
}

impl Follower {
    pub fn new(mark: Mark) -> Self {
        let Mark { store, position, acceptance, .. } = mark;
        Self { store, position, acceptance, had_no_gap: None, latest: None }
    }
}

impl Inner {
    /// The latest view. Until the health task has got one, callers are refused at once with its reason.
    pub(super) fn view(&self) -> Result<Arc<View>> {
        self.view.load_full().ok_or_else(|| self.health.lock().fault())
    }

    /// Applies every change that was committed before this call.
    pub(super) async fn sync(&self) -> Result<Arc<View>> {
        let arrived = Moment::now();
        let mut follower = self.follower.lock().await;
        if let Some((_, result)) = follower.latest.as_ref().filter(|(began, _)| *began > arrived) {
            return result.clone();
        }
        let began = Moment::now();
        let mut result = self.catch_up(&mut follower).await;
        if result.as_ref().is_ok_and(|view| view.tip.is_err())
            && let Ok(mark) = self.seen.mark().await
            && mark.acceptance != follower.acceptance
            && mark.store == follower.store
        {
            *follower = Follower::new(mark);
            self.cache.clear();
            result = self.catch_up(&mut follower).await;
        }
        if let Ok(view) = &result {
            self.publish(view, began);
        }
        follower.latest = Some((began, result.clone()));
        result
    }

    /// Brings the node's seen log up to the store's last journal entry and header.
    pub(super) async fn remember(&self) -> Result<()> {
        let view = self.remember_edits().await?;
        self.seen.keep_header(view.tip()?, &view.stored_header).await
    }

    /// The part of remembering on which a key's absence rests. Returns the view that it reached.
    pub(super) async fn remember_edits(&self) -> Result<Arc<View>> {
        let mut remembered = self.remembered.lock().await;
        let result = self.advance_memory(&mut remembered).await;
        self.has_remembered.store(result.is_ok(), Ordering::Release);
        result
    }

    async fn advance_memory(&self, remembered: &mut Option<Position>) -> Result<Arc<View>> {
        // Taken under the lock, or success with an old view could hide failure with a newer one.
        let view = self.view()?;
        let (tip, mut auth) = (view.tip()?, view.auth.clone());
        while *remembered != Some(tip.position) {
            let mark = self.seen.mark().await?;
            let entries = match tip.entry.previous == Some(mark.position.digest) {
                true => Some(vec![tip.clone()]),
                false => self.entries_after(&auth, mark.position).await?,
            };
            match entries.as_deref() {
                Some([]) => *remembered = Some(tip.position),
                Some(entries @ [.., last]) => {
                    let has_advanced = self.seen.advance(mark, entries).await?;
                    let reached = if has_advanced { last.position } else { mark.position };
                    // Not chasing a busy writer: what came after `tip` is for the next call.
                    if reached.number >= tip.position.number {
                        *remembered = Some(tip.position);
                    }
                }
                None => {
                    // The entries may be under a store key that came in a moment ago.
                    let latest = self.sync().await?;
                    if latest.auth.epoch() > auth.epoch() {
                        auth = latest.auth.clone();
                        continue;
                    }
                    // A command beside us saw more than we did, and the store has lost it.
                    *self.follower.lock().await = Follower::new(mark);
                    self.cache.clear();
                    self.sync().await?.tip()?;
                    // The sync passed, so the store has those writes again. The seen log has not
                    // advanced, though, so this attempt counts as failed and the next goes on.
                    return Err(KeyError::Conflict);
                }
            }
        }
        Ok(view)
    }

    async fn catch_up(&self, follower: &mut Follower) -> Result<Arc<View>> {
        let mut ahead = FEW_ENTRIES;
        loop {
            let number = follower.position.number;
            let entries = (number..=number + ahead).map(path::journal);
            let paths = [path::HEADER.into(), path::BACKUP_NOTE.into()].into_iter().chain(entries);
            let mut values = self.store.read(paths.collect()).await?.into_iter();
            let (header, backup) = (values.next().flatten(), values.next().flatten());
            let entries: Vec<_> = values.map_while(|entry| entry).collect();
            let last = entries.last().filter(|_| entries.len() as u64 <= ahead).map(Vec::as_slice);
            let (auth, header, stored_header) =
                (self.open_header(follower.store, &header).await)
                    .map_err(|error| lost_header::explain(error, header.as_deref(), last))?;

            let is_under_earlier_key = auth.epoch() < follower.position.epoch;
            let history = follower.position.follow(&auth, entries.iter().cloned());
            if history.is_none() {
                (number..)
                    .zip(&entries)
                    .try_for_each(|(at, it)| Tip::check_format(&auth, at, it))?;
            }
            let tip = match history {
                None if is_under_earlier_key => Err(
                    "it is under a store key that has been replaced, and that earlier custodians or \
                     an earlier HSM can open (if that is only its header, `kesbox store mend` puts the right one back)"
                        .into(),
                ),
                None => Err(format!(
                    "its journal lacks write {number} as this node saw it, or breaks after it"
                )),
                Some((own, mut later)) => {
                    for tip in &later {
                        self.cache.apply(&tip.entry.changes);
                        follower.position = tip.position;
                    }
                    if later.len() as u64 == ahead {
                        ahead = MANY_ENTRIES;
                        continue;
                    }
                    let tip = later.pop().unwrap_or(own);
                    if self.resumes_after_gap(follower).await? {
                        Err(format!("its journal has a gap after write {}", tip.position.number))
                    } else if !tip.vouches_for(&auth, &stored_header) {
                        Err("its header is not the last one, which `kesbox store mend` puts back"
                            .into())
                    } else {
                        Ok(tip)
                    }
                }
            };
            // A damaged note counts as no backup, which errs on the safe side.
            let backup =
                backup.and_then(|note| Some(auth.decode_dated(path::BACKUP_NOTE, &note).ok()?.0));
            let generation = self.view.load().as_deref().map_or(1, |old| {
                let is_same = old.stored_header == stored_header && old.tip.is_ok() == tip.is_ok();
                old.generation + u64::from(!is_same)
            });
            return Ok(Arc::new(View {
                auth,
                header,
                stored_header,
                tip,
                is_under_earlier_key,
                backup,
                generation,
            }));
        }
    }

    /// A missing entry looks like the journal's end, and would hide every later change.
    async fn resumes_after_gap(&self, follower: &mut Follower) -> Result<bool> {
        if follower.had_no_gap.is_some_and(|when| when.elapsed() < GAP_CHECK_INTERVAL) {
            return Ok(false);
        }
        let next = follower.position.number + 1;
        let beyond = self.store.page(path::JOURNAL, &path::journal(next), 1).await?;
        let has_gap = beyond.iter().any(|(at, _)| path::number_in(at).is_some_and(|at| at > next));
        follower.had_no_gap = (!has_gap).then(Moment::now);
        Ok(has_gap)
    }

    /// The next page of the journal. `None` if the store's history is not the one up to `position`.
    pub(super) async fn entries_after(
        &self,
        auth: &Authenticator,
        position: Position,
    ) -> Result<Option<Vec<Tip>>> {
        let start = path::journal(position.number);
        let page = self.store.page(path::JOURNAL, &start, MANY_ENTRIES as usize).await?;
        let entries = page.into_iter().filter(|(path, _)| path::number_in(path).is_some());
        let history = position.follow(auth, entries.map(|(_, stored)| stored));
        Ok(history.map(|(_, later)| later))
    }

    async fn open_header(
        &self,
        store: Id,
        stored: &Option<Vec<u8>>,
    ) -> Result<(Arc<Authenticator>, Header, Vec<u8>)> {
        let Some(stored) = stored.clone() else { return Err(absence_of(&self.store).await.into()) };
        let unchecked: Header = peek(path::HEADER, &stored)?;
        if unchecked.store != store {
            return Err(KeyError::Setup(format!(
                "{} is key store {}, but this node belongs to {store}; check `keystore` and \
                 `state` in the configuration",
                self.store.place(),
                unchecked.store
            )));
        }
        let auth = self.authenticator(&stored).await?;
        let header = auth.decode_header(&stored)?;
        Ok((auth, header, stored))
    }

    fn publish(&self, view: &Arc<View>, began: Moment) {
        let old = self.view.swap(Some(view.clone()));
        // A store that has gone back may have lost any key, and its journal tells of no change. So
        // each key is compared with its record again before it is used.
        if view.tip.is_err() || old.is_some_and(|old| old.tip.is_err()) {
            self.cache.clear();
        }
        // After a pause the timers are late, and keys whose lease ended meanwhile are still here.
        self.wipe_lapsed_keys();
        self.confirmations
            .send_replace(Confirmation { as_of: Some(began), generation: view.generation });
    }
}
