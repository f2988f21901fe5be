//! Changes to different keys that wait at the same time share one commit.
//!
//! A group is an ordinary write, with the conditions of all its members. If one of those fails, each
//! member commits alone, so a name that is fought over costs the others no more than that.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;

use tokio::sync::oneshot;

use super::Inner;
use super::access::{Attempts, Write};
use super::error::{KeyError, Result};
use super::follow::View;

/// New versions wait for the continuous copy, and other changes must not, so each kind has a queue.
#[derive(Default)]
pub struct Groups([Queue; 2]);

#[derive(Default)]
struct Queue {
    waiting: parking_lot::Mutex<VecDeque<Member>>,
    committing: tokio::sync::Mutex<()>,
}

struct Member {
    view: Arc<View>,
    write: Write,
    queued: Attempts,
    /// Gets `None` if the member is to commit alone.
    outcome: oneshot::Sender<Option<Result<bool>>>,
}

impl Inner {
    /// Like [`Inner::commit`], for a write that changes only records.
    pub(super) async fn commit_in_group(
        self: &Arc<Self>,
        view: &Arc<View>,
        write: &Write,
    ) -> Result<bool> {
        let (kind, (outcome, known)) = (usize::from(write.new_versions > 0), oneshot::channel());
        let member =
            Member { view: view.clone(), write: write.clone(), queued: Attempts::new(), outcome };
        self.groups.0[kind].waiting.lock().push_back(member);
        // A task of its own, since a member who gives up must not strand the others.
        self.runtime.spawn(self.clone().commit_next_group(kind));
        match known.await.unwrap_or(Some(Err(KeyError::Conflict))) {
            Some(outcome) => outcome,
            None => self.commit(view, write).await,
        }
    }

    async fn commit_next_group(self: Arc<Self>, kind: usize) {
        let queue = &self.groups.0[kind];
        let _turn = queue.committing.lock().await;
        let Some((write, members)) = take_group(&mut queue.waiting.lock()) else { return };
        let outcome = match self.commit(&members[0].view, &write).await {
            Ok(false) if members.len() > 1 => None,
            outcome => Some(outcome),
        };
        for member in members {
            member.outcome.send(outcome.clone()).ok();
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
