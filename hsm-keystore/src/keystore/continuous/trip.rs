//! Taking drafts to the copy. All that gather during one trip share the next, and one file.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::segment::Writer;
use super::{Cursor, note};
use crate::Moment;
use crate::keystore::access::Attempts;
use crate::keystore::error::{KeyError, Result};
use crate::keystore::queue::up_to;
use crate::keystore::view::View;
use crate::keystore::write::Write;
use crate::keystore::{Inner, Keystore};
use crate::store::Entry;

/// Well within a request's own deadline, so that its caller learns the reason.
const PATIENCE: Duration = Duration::from_secs(8);
/// Beginning a copy takes three, and each change of the header one more.
const ATTEMPTS: usize = 12;

pub struct Passenger {
    /// Of the header that the drafts were made under.
    revision: u64,
    drafts: Vec<Entry>,
    arrival: oneshot::Sender<Result<()>>,
}

impl Keystore {
    /// Writes the continuous copy now, which a server would otherwise do at its start.
    pub async fn begin_copy(&self) -> Result<()> {
        self.inner.sync().await?;
        self.inner.travel(0, Vec::new()).await
    }

    /// Brings the continuous copy up to the store's last write, if this node writes to one.
    pub async fn follow_copy(&self) -> Result<()> {
        let inner = &self.inner;
        if inner.copier.destination().is_none() {
            return Ok(());
        }
        let view = inner.sync().await?;
        let is_due = view.header.continuous_copy.is_some() && inner.is_copy_behind(&view);
        if is_due { inner.travel(0, Vec::new()).await } else { Ok(()) }
    }
}

impl Inner {
    /// Returns once a write's new versions are durable in the copy, or it can no longer commit.
    /// Call it before taking any lock, so that no other kind of write waits for the copy.
    pub(in crate::keystore) async fn secure(&self, view: &View, write: &Write) -> Result<()> {
        let is_kept = view.header.continuous_copy.is_some() || self.copier.destination().is_some();
        if write.new_versions == 0 || !is_kept {
            return Ok(());
        }
        let drafts = write.entries.iter().cloned().filter_map(|(path, value)| Some((path, value?)));
        let late = |_| Err(KeyError::Copy(format!("it has not answered in {PATIENCE:?}")));
        let trip = timeout(PATIENCE, self.travel(view.header.revision, drafts.collect())).await;
        trip.unwrap_or_else(late).map_err(|error| match error {
            KeyError::Copy(_) => KeyError::NotCopied(error.into()),
            other => other,
        })
    }

    /// Changes the header, so that the drafts made so far no longer count. They would outrank the
    /// later edits of a name whose loss is accepted. Returns false if no copy is kept.
    pub(in crate::keystore) async fn end_drafts(&self) -> Result<bool> {
        let attempts = Attempts::new();
        loop {
            let view = self.sync().await?;
            let is_kept = view.header.continuous_copy.is_some();
            if !is_kept || self.commit(&view, &Write::of_header(view.header.successor())).await? {
                return Ok(is_kept);
            }
            attempts.again()?;
        }
    }

    pub(super) fn is_copy_behind(&self, view: &View) -> bool {
        let reach = self.copier.cursor(view.header.continuous_copy).map(|it| it.reach.number);
        view.tip().is_ok_and(|tip| reach < Some(tip.position.number))
    }

    pub(super) fn travel(
        &self,
        revision: u64,
        drafts: Vec<Entry>,
    ) -> BoxFuture<'static, Result<()>> {
        let (arrival, arrived) = oneshot::channel();
        if self.copier.waiting.join(Passenger { revision, drafts, arrival }) {
            self.runtime.spawn(self.own.upgrade().expect("it is in use").take_passengers());
        }
        let stopped = |_| Err(KeyError::Copy("this node is stopping".into()));
        Box::pin(async move { arrived.await.unwrap_or_else(stopped) })
    }

    async fn take_passengers(self: Arc<Self>) {
        while let Some(passengers) = self.copier.waiting.next(up_to(usize::MAX)).await {
            let mut outcome = Err(KeyError::Conflict);
            for _ in 0..ATTEMPTS {
                outcome = self.trip(&passengers).await;
                if !matches!(outcome, Err(KeyError::Conflict)) {
                    break;
                }
            }
            note(&mut self.copier.state.lock().write_fault, &outcome);
            for passenger in passengers {
                passenger.arrival.send(outcome.clone()).ok();
            }
        }
    }

    /// [`KeyError::Conflict`] asks for another attempt.
    async fn trip(&self, passengers: &[Passenger]) -> Result<()> {
        let mut view = self.view()?;
        let tip = view.tip()?.position;
        // After a loss has been accepted, the copy may reach further than the store.
        let mut cursor = (self.copier.cursor(view.header.continuous_copy))
            .filter(|it| it.reach.number < tip.number || it.reach == tip);
        if cursor.is_none() {
            self.copier.state.lock().cursor = None;
            (view, cursor) = self.locate().await?;
        }
        let Some(cursor) = cursor else { return Ok(()) };

        // The others will commit nothing.
        let is_live =
            |it: &&Passenger| it.revision == view.header.revision && !it.arrival.is_closed();
        let drafts = passengers.iter().filter(is_live).flat_map(|it| it.drafts.clone()).collect();
        let Cursor { destination, copy, base, reach, .. } = &cursor;
        let step = self.write_step(Writer::new(&**destination, view), *copy, *reach, drafts);
        // A step counts only beside what it rests on.
        let (outcome, next) = match tokio::try_join!(step, destination.has(base)) {
            Ok((Some(reach), true)) => {
                (Ok(()), Some(Cursor { reach, written: Moment::now(), ..cursor.clone() }))
            }
            Ok((None, true)) => {
                let renewal = self.renew(&**destination, *copy, Some(base)).await;
                (renewal.and(Err(KeyError::Conflict)), None)
            }
            Ok((_, false)) => (Err(KeyError::Conflict), None),
            Err(error) => return Err(error),
        };
        self.copier.state.lock().cursor = next;
        outcome
    }
}
