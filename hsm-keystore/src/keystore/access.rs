//! The guarded reads and writes that every operation goes through.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::Inner;
use super::error::{KeyError, Result};
use super::format::{Record, Subject, path};
use super::view::View;
use super::write::{Found, Write};
use crate::Moment;
use crate::crypto::random;
use crate::store::Transaction;

/// How long a write competes with others before it gives up.
const CONTENTION: Duration = Duration::from_secs(12);
const JITTER_MILLISECONDS: u64 = 4;

/// Bounds a loop that starts again whenever someone else got there first.
pub struct Attempts(Moment);

impl Attempts {
    pub fn new() -> Self {
        Self(Moment::now())
    }

    pub fn again(&self) -> Result<()> {
        if self.0.elapsed() < CONTENTION { Ok(()) } else { Err(KeyError::Conflict) }
    }
}

impl Inner {
    /// Reads values together with proof that they come from the store that the view describes.
    pub(super) async fn read(&self, paths: &[String]) -> Result<(Arc<View>, Vec<Option<Vec<u8>>>)> {
        let (mut view, attempts) = (self.view()?, Attempts::new());
        loop {
            let mut witnesses = vec![(path::HEADER.to_owned(), &view.stored_header)];
            witnesses.extend(view.tip.as_ref().ok().map(|tip| (tip.path(), &tip.stored)));
            let all = paths.iter().chain(witnesses.iter().map(|(path, _)| path));
            let mut values = self.store.read(all.cloned().collect()).await?;
            let witnessed = values.split_off(paths.len());
            let expected = witnesses.iter().map(|(_, stored)| Some(*stored));
            if witnessed.iter().map(Option::as_ref).eq(expected) {
                return Ok((view, values));
            }
            view = self.sync().await?;
            attempts.again()?;
        }
    }

    /// Reads up to [`MOST_RECORDS`](super::write::MOST_RECORDS) names.
    pub(super) async fn find_all(&self, names: &[String]) -> Result<(Arc<View>, Vec<Found>)> {
        let mut is_informed = Ok(());
        if !self.has_remembered.load(Ordering::Acquire) {
            // Remembering takes a lock, so in an outage each caller would wait out its own timeout
            // in turn. This read takes none, and fails for all of them together.
            self.read(&[]).await?;
            is_informed = self.remember_edits().await.map(drop);
        }
        let subjects: Vec<_> = names.iter().cloned().map(Subject::Key).collect();
        // The seen log first: it follows the store, so in this order it is never ahead by accident.
        let seen = self.seen.edits(&subjects).await?;
        let paths: Vec<_> = names.iter().flat_map(|name| path::shelves(name)).collect();
        let (view, values) = self.read(&paths).await?;

        let mut values = values.into_iter();
        let found = (names.iter().zip(subjects).zip(seen)).map(|((name, subject), seen)| {
            let shelves = [(); 2].map(|()| values.next().flatten());
            let record = Record::decode(&view.auth, name, shelves.each_ref().map(Option::as_deref))
                .and_then(|record| {
                    let stored = record.as_ref().map(|record| &record.edit);
                    view.check_edit(&subject, seen.as_ref(), stored)?;
                    if record.as_ref().and_then(Record::current).is_none() {
                        // What was lost may include this key, so its absence proves nothing.
                        view.tip()?;
                        is_informed.clone()?;
                    }
                    Ok(record)
                });
            Found { name: name.clone(), record, shelves }
        });
        let found = found.collect();
        Ok((view, found))
    }

    /// One transaction of [`Inner::commit`]. Returns false, having written nothing, if the header
    /// or anything that the write read has changed since `view`.
    ///
    /// Taking the journal's next place is the condition that makes all writes serial.
    pub(super) async fn commit_once(&self, view: &View, write: &Write) -> Result<bool> {
        self.secure(view, write).await?;
        let attempts = Attempts::new();
        let queueing = async {
            let _place =
                if write.header.is_none() { Some(self.key_writers.lock().await) } else { None };
            self.writer.lock().await
        };
        let turn = timeout(CONTENTION, queueing).await.map_err(|_| KeyError::Conflict)?;
        let (paths, expected): (Vec<_>, Vec<_>) = write.unchanged.iter().cloned().unzip();
        let auth = write.new_key.as_ref().unwrap_or(&view.auth);
        let new_header = write.header.as_ref().map(|new| auth.encode(path::HEADER, new));
        let header = new_header.as_ref().unwrap_or(&view.stored_header);
        let mut now = self.view()?;
        loop {
            let tip = now.tip()?;
            if now.stored_header != view.stored_header {
                return Ok(false);
            }
            let (changes, given_up) = (write.changes.clone(), write.given_up.clone());
            let next = tip.next(auth, header, write.new_versions, changes, given_up);
            let next = next.also_writing(auth, write.unannounced(auth));
            let mut transaction = Transaction {
                expect: vec![
                    (next.path(), None),
                    (tip.path(), Some(tip.stored.clone())),
                    (path::HEADER.into(), Some(view.stored_header.clone())),
                ],
                write: vec![(next.path(), Some(next.stored))],
            };
            transaction.expect.extend(write.unchanged.iter().cloned());
            transaction
                .write
                .extend(new_header.clone().map(|new| (path::HEADER.into(), Some(new))));
            transaction.write.extend(write.entries.iter().cloned());
            if self.store.commit(transaction).await? {
                break;
            }
            attempts.again()?;
            // Out of step with the winner, or this node could lose to it every time.
            let [jitter] = random();
            sleep(Duration::from_millis(u64::from(jitter) % JITTER_MILLISECONDS)).await;
            let (latest, values) =
                tokio::try_join!(self.sync(), async { Ok(self.store.read(paths.clone()).await?) })?;
            if values != expected {
                return Ok(false);
            }
            now = latest;
        }

        // The write stands whatever fails from here on, and the health task repeats these steps.
        // Catching up within the turn also leaves other nodes a gap in which to write.
        self.cache.apply(&write.changes);
        if self.sync().await.is_ok() {
            drop(turn);
            self.remember().await.ok();
        }
        Ok(true)
    }
}
