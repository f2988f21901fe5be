//! A server's work on the copy: following the store, checking, repairing and compacting.

use std::collections::HashMap;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use tokio::time::sleep;

use super::listing::{Listing, Segment};
use super::locate::not_there;
use super::{Cursor, Destination, Stamp, note, segment};
use crate::Moment;
use crate::keystore::error::{KeyError, Result};
use crate::keystore::{Inner, Keystore};

/// Lets a run of creates carry each other's results, and spares them a trip in between.
const LINGER: Duration = Duration::from_millis(100);
const RETRY: Duration = Duration::from_secs(2);
const CHECK_INTERVAL: Duration = Duration::from_secs(10);
/// An idle node writes this often. That dates the copy, and shows that it can still be written.
const IDLE_WRITE: Duration = Duration::from_hours(1);
const RENEWAL: SignedDuration = SignedDuration::from_hours(24);
/// Steps are compacted at the first count if they outweigh the full segment, and else at the second.
const STEPS: [usize; 2] = [100, 5000];

/// The segments that have been read back whole, each with its files' stamps and its date.
type Proven = HashMap<String, (Vec<Stamp>, Timestamp)>;

impl Keystore {
    /// Never returns.
    pub async fn keep_continuous_copy(&self) {
        tokio::join!(self.inner.keep_following(), self.inner.keep_checking());
    }

    /// Reads the whole copy back, and leaves it as it is. False if it has yet to be written.
    pub async fn inspect_copy(&self) -> Result<bool> {
        let (inner, destination) = (&self.inner, self.inner.copier.destination());
        let view = inner.sync().await?;
        let Some(destination) = destination.as_deref() else { return Ok(false) };
        view.require_format_2("a continuous copy")?;
        let copy = view.header.continuous_copy;
        let is_free = inner.may_choose_place(copy, Some(destination)).await?;
        if is_free {
            destination.create().await?;
        }
        let listing = inner.list_own_history(destination).await?;
        inner.refuse_dependence(destination, is_free).await?;
        if copy.is_none_or(|copy| !listing.is_place_of(&copy.to_string())) {
            is_free.then_some(()).ok_or_else(|| not_there(destination.place()))?;
            return inner.require_drafts(destination, &listing).await.map(|_| false);
        }
        let Some(base) = listing.base() else { return Ok(false) };
        let damage = inner.read_back(destination, &listing, base, &mut Proven::new()).await?;
        damage.map_or(Ok(true), |why| Err(KeyError::Copy(why)))
    }
}

impl Inner {
    async fn keep_following(&self) {
        let mut confirmations = self.confirmations.subscribe();
        loop {
            if self.is_trip_due() && self.travel(0, Vec::new()).await.is_err() {
                sleep(RETRY).await;
            }
            confirmations.changed().await.ok();
            sleep(LINGER).await;
        }
    }

    fn is_trip_due(&self) -> bool {
        let Ok(view) = self.view() else { return false };
        let is_kept = view.header.continuous_copy.is_some() || self.copier.destination().is_some();
        let is_behind = is_kept && self.is_copy_behind(&view);
        let state = self.copier.state.lock();
        let is_stale = |cursor: &Cursor| !is_kept || cursor.written.elapsed() >= IDLE_WRITE;
        is_behind || state.write_fault.is_some() || state.cursor.as_ref().is_some_and(is_stale)
    }

    async fn keep_checking(&self) {
        let (mut proven, mut probed) = (Proven::new(), Moment::now());
        loop {
            let copy = self.view().ok().and_then(|view| view.header.continuous_copy);
            // Without a cursor, the trips are at work on the copy, and report what is wrong.
            let Some(cursor) = self.copier.cursor(copy) else {
                self.copier.state.lock().check_fault = None;
                sleep(RETRY).await;
                continue;
            };
            if probed.elapsed() >= IDLE_WRITE {
                // Locating the copy again also asks what its place depends on.
                (self.copier.state.lock().cursor, probed) = (None, Moment::now());
            }
            let outcome = self.check(&cursor, &mut proven).await;
            note(&mut self.copier.state.lock().check_fault, &outcome);
            sleep(if outcome.is_ok() { CHECK_INTERVAL } else { RETRY }).await;
        }
    }

    /// After a renewal it looks again, to read that back and remove what it replaces.
    async fn check(&self, cursor: &Cursor, proven: &mut Proven) -> Result<()> {
        let destination = &*cursor.destination;
        for is_second_look in [false, true] {
            let lose_cursor = || self.copier.state.lock().cursor = None;
            let listing =
                self.list_own_history(destination).await.inspect_err(|_| lose_cursor())?;
            let is_reached = |base: &&Segment| {
                base.copy == cursor.copy.to_string() && listing.reach(base) >= cursor.reach.number
            };
            let Some(base) = listing.base().filter(is_reached) else {
                self.note_repair("files of the continuous copy are missing");
                lose_cursor();
                return Ok(());
            };
            let damage = self.read_back(destination, &listing, base, proven).await?;
            let mut removal = Ok(());
            match &damage {
                Some(why) if is_second_look => return Err(KeyError::Copy(why.clone())),
                Some(why) => self.note_repair(why),
                None => {
                    self.copier.state.lock().checked_at = Some(Timestamp::now());
                    removal = remove(destination, listing.replaced_by(base)).await;
                }
            }
            let name = base.to_string();
            let is_old = proven.get(&name).is_some_and(|(_, at)| *at + RENEWAL < Timestamp::now());
            // Those who were removed can open whatever is under the earlier store key.
            let header = &self.view()?.header;
            let is_under_earlier_key = base.epoch < header.epoch() && !header.accepts_earlier_key();
            let is_due =
                damage.is_some() || is_old || is_under_earlier_key || is_long(&listing, base);
            if !is_due || is_second_look {
                return removal;
            }
            self.renew(destination, cursor.copy, Some(&name)).await?;
        }
        Ok(())
    }

    /// Reads the segments that are new or have changed, and returns the first damage.
    async fn read_back(
        &self,
        destination: &dyn Destination,
        listing: &Listing,
        base: &Segment,
        proven: &mut Proven,
    ) -> Result<Option<String>> {
        let auth = self.view()?.auth.clone();
        if let forgery @ Some(_) = listing.without_forgeries(auth.epoch()).1.pop() {
            return Ok(forgery);
        }
        proven.retain(|name, _| listing.files.contains_key(name));
        for segment in [base].into_iter().chain(listing.steps_on(base)) {
            let (name, stamps) = (segment.to_string(), listing.stamps(segment));
            if proven.get(&name).is_some_and(|(earlier, _)| *earlier == stamps) {
                continue;
            }
            let mut date = Timestamp::MIN;
            for file in segment.files() {
                match segment::read(destination, &auth, segment, &file).await? {
                    Ok(contents) => date = contents.written_at,
                    Err(why) if destination.has(&name).await? => return Ok(Some(why)),
                    // Another node has compacted it away.
                    Err(_) => return Err(KeyError::Conflict),
                }
            }
            proven.insert(name, (stamps, date));
        }
        Ok(None)
    }

    fn note_repair(&self, why: &str) {
        tracing::error!("{why}; the copy is written again from the store");
        self.copier.state.lock().repairs += 1;
    }
}

fn is_long(listing: &Listing, base: &Segment) -> bool {
    let size = |segment| listing.stamps(segment).iter().map(|stamp| stamp.size).sum::<u64>();
    let (count, weight) = (listing.steps_on(base).count(), listing.steps_on(base).map(size).sum());
    count >= STEPS[usize::from(size(base) > weight)]
}

async fn remove(destination: &dyn Destination, names: Vec<String>) -> Result<()> {
    for name in names {
        destination.remove(&name).await?;
    }
    Ok(())
}
