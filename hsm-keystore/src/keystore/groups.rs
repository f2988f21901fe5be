//! Callers that wait at the same time share a trip to the store: one read, or one commit.
//!
//! A shared commit is an ordinary write, with the conditions of all its members. If one of those fails, each
//! member commits alone, so a name that is fought over costs the others no more than that.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::timeout;

use super::Inner;
use super::access::Attempts;
use super::error::{KeyError, Result};
use super::queue::{Queue, up_to};
use super::view::View;
use super::write::{Found, MOST_RECORDS, Write};
use crate::store::StoreError;

/// A read that hangs holds up the next ones no longer than this.
const READ_PATIENCE: Duration = Duration::from_millis(20);
/// SQLite waits for a stalled disk without end, and the loads of callers who have left would pile up.
const READ_DEADLINE: Duration = Duration::from_secs(15);

#[derive(Default)]
pub struct Groups {
    reads: Queue<Reader>,
    /// New versions wait for the continuous copy, and other changes must not, so each kind has one.
    commits: [Queue<Member>; 2],
}

/// Gets `None` if the caller is to try alone.
type Outcome<T> = oneshot::Sender<Option<Result<T>>>;

type Reader = (String, Outcome<(Arc<View>, Found)>);

struct Member {
    view: Arc<View>,
    write: Write,
    queued: Attempts,
    outcome: Outcome<bool>,
}

impl Inner {
    /// What a read that began after this call found under the name.
    pub(super) async fn find(&self, name: &str) -> Result<(Arc<View>, Found)> {
        let (outcome, known) = oneshot::channel();
        if self.groups.reads.join((name.to_owned(), outcome)) {
            self.runtime.spawn(self.own.upgrade().expect("the caller holds it").read_groups());
        }
        if let Ok(Some(outcome)) = known.await {
            return outcome;
        }
        let (view, mut found) = self.find_all(&[name.to_owned()]).await?;
        Ok((view, found.remove(0)))
    }

    async fn read_groups(self: Arc<Self>) {
        while let Some(readers) = self.groups.reads.next(up_to(MOST_RECORDS)).await {
            let is_full = readers.len() == MOST_RECORDS;
            let reading = self.runtime.spawn(self.clone().read_group(readers));
            if !is_full {
                let _ = timeout(READ_PATIENCE, reading).await;
            }
        }
    }

    async fn read_group(self: Arc<Self>, readers: Vec<Reader>) {
        let (names, outcomes): (Vec<_>, Vec<_>) = readers.into_iter().unzip();
        let hung = |_| Err(StoreError::Hung(READ_DEADLINE).into());
        match timeout(READ_DEADLINE, self.find_all(&names)).await.unwrap_or_else(hung) {
            Ok((view, found)) => (outcomes.into_iter().zip(found))
                .for_each(|(outcome, found)| drop(outcome.send(Some(Ok((view.clone(), found)))))),
            Err(error) => {
                // Any other fault may lie in one record's page of the file.
                let shared = Some(error).filter(|error| error.is_outage() || names.len() == 1);
                outcomes
                    .into_iter()
                    .for_each(|outcome| drop(outcome.send(shared.clone().map(Err))));
            }
        }
    }

    /// Like [`Inner::commit`], for a write that changes only records.
    pub(super) async fn commit_in_group(
        self: &Arc<Self>,
        view: &Arc<View>,
        write: &Write,
    ) -> Result<bool> {
        let (kind, (outcome, known)) = (usize::from(write.new_versions > 0), oneshot::channel());
        let member =
            Member { view: view.clone(), write: write.clone(), queued: Attempts::new(), outcome };
        if self.groups.commits[kind].join(member) {
            self.runtime.spawn(self.clone().commit_groups(kind));
        }
        match known.await.unwrap_or(Some(Err(KeyError::Conflict))) {
            Some(outcome) => outcome,
            None => self.commit(view, write).await,
        }
    }

    async fn commit_groups(self: Arc<Self>, kind: usize) {
        let queue = &self.groups.commits[kind];
        while let Some((write, members)) = queue.next(take_group).await {
            let outcome = match self.commit(&members[0].view, &write).await {
                Ok(false) if members.len() > 1 => None,
                outcome => Some(outcome),
            };
            if matches!(outcome, Some(Ok(true))) {
                // These were made from records that are now gone, so their trips would be in vain.
                let written = HashSet::<_>::from_iter(write.subjects());
                let is_stale = |it: &Member| it.write.subjects().any(|it| written.contains(it));
                for member in queue.remove_all(is_stale) {
                    member.outcome.send(Some(Ok(false))).ok();
                }
            }
            for member in members {
                member.outcome.send(outcome.clone()).ok();
            }
        }
    }
}

/// The first that waits, and all the others that can share its transaction.
fn take_group(waiting: &mut VecDeque<Member>) -> Option<(Write, Vec<Member>)> {
    // Dropping one tells its caller that nothing was written.
    waiting.retain(|member| !member.outcome.is_closed() && member.queued.again().is_ok());
    let first = waiting.pop_front()?;
    let mut subjects = HashSet::<_>::from_iter(first.write.subjects().cloned());
    let (mut write, mut members) = (first.write.clone(), vec![first]);
    for member in std::mem::take(waiting) {
        // Each was approved under the bundle and blocks that its header names.
        let fits = member.view.stored_header == members[0].view.stored_header
            && !member.write.subjects().any(|subject| subjects.contains(subject))
            && write.has_room_for(&member.write);
        if fits {
            subjects.extend(member.write.subjects().cloned());
            write.absorb(&member.write);
            members.push(member);
        } else {
            waiting.push_back(member);
        }
    }
    Some((write, members))
}

#[cfg(all(test, feature = "simulation"))]
mod tests {
    use futures_util::FutureExt;
    use futures_util::future::join_all;
    use tempfile::TempDir;
    use tokio::runtime::Handle;
    use tokio::time::sleep;

    use super::*;
    use crate::keystore::format::{Action, Change, Edit, Subject};
    use crate::keystore::rig::keystore;
    use crate::simulation::Hardware;

    #[tokio::test(start_paused = true)]
    async fn loads_that_nobody_awaits_end_while_the_disk_is_stalled() {
        let (hardware, state) = (Hardware::default(), TempDir::new().unwrap());
        let keystore = &keystore(&hardware, &state).await;
        let tasks = || Handle::current().metrics().num_alive_tasks();
        let idle = tasks();
        hardware.disk.cable.set_delay(Duration::from_secs(3600));
        for key in 0..200 {
            assert!(keystore.key(&format!("key-{key}")).now_or_never().is_none());
        }
        sleep(2 * READ_DEADLINE).await;
        assert!(tasks() < idle + 10, "{} tasks, against {idle} at rest", tasks());
    }

    #[tokio::test]
    async fn writers_who_never_pause_leave_no_tasks_behind() {
        // More than one commit takes, so that the queue is never empty.
        const WRITERS: usize = 3 * MOST_RECORDS;
        let (hardware, state) = (Hardware::default(), TempDir::new().unwrap());
        let keystore = &keystore(&hardware, &state).await;
        let view = &keystore.inner.view().unwrap();
        let tasks = || Handle::current().metrics().num_alive_tasks();
        let write = async |writer: usize| {
            let mut most = 0;
            for key in 0..10 {
                let subject = Subject::Key(format!("key-{writer}-{key}"));
                let changes = vec![Change { subject, edit: Edit::after(None, Action::Deleted) }];
                let write = Write { changes, ..Write::default() };
                assert!(keystore.inner.commit_in_group(view, &write).await.unwrap());
                most = most.max(tasks());
            }
            most
        };
        let (idle, most) = (tasks(), join_all((0..WRITERS).map(write)).await.into_iter().max());
        assert!(most < Some(idle + 2 * WRITERS), "{most:?} tasks, against {idle} at rest");
    }
}
