//! Making a change to a key: checked once more, logged, and only then committed.
//!
//! The keystore asks only when it is about to write. So a change that turns out to do nothing,
//! such as creating a key that exists, adds nothing to the chain that is never pruned.

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use kesbox_audit::{Change, PendingChange};
use kesbox_keystore::{Approver, KeyError, Keystore};
use kesbox_policy::{Rate, Request, Rules};
use parking_lot::Mutex;

use crate::Node;
use crate::failure::{Failure, Result};
use crate::peer::Peer;
use crate::shares::Lane;
use crate::verdict::Grounds;

/// What the rules must say of a change, beyond allowing its route.
pub(crate) type Condition = Box<dyn Fn(&Rules) -> Result<()> + Send + Sync>;

/// The client that asked for a change.
pub(crate) struct Asker {
    pub peer: Arc<Peer>,
    pub path: String,
    pub condition: Condition,
}

struct Approval {
    node: Arc<Node>,
    asker: Option<Asker>,
    progress: Mutex<Progress>,
}

#[derive(Default)]
struct Progress {
    unlogged: Option<Change>,
    logged: Option<PendingChange>,
    refusal: Option<Failure>,
    grounds: Option<Grounds>,
}

impl Node {
    /// Without an `asker`, the change is the node's own. Do not drop the future midway.
    pub(crate) async fn change_key<T, F: Future<Output = Result<T, KeyError>>>(
        self: Arc<Self>,
        change: Change,
        asker: Option<Asker>,
        work: impl FnOnce(Keystore) -> F,
    ) -> (Result<T>, Option<Grounds>) {
        let progress = Progress { unlogged: Some(change), ..Progress::default() }.into();
        let approval = Arc::new(Approval { node: self.clone(), asker, progress });
        let outcome = work(self.keystore.approved_by(approval.clone())).await;
        let Progress { logged, refusal, grounds, .. } =
            std::mem::take(&mut *approval.progress.lock());
        let outcome = outcome.map_err(|error| match (error, refusal) {
            (KeyError::NotApproved, Some(refusal)) => refusal,
            (error, _) => error.into(),
        });
        if let Some(pending) = logged {
            pending.finish(&outcome).await;
        }
        (outcome, grounds)
    }
}

impl Approver for Approval {
    fn approves(&self, generation: u64, adds_versions: bool) -> BoxFuture<'_, bool> {
        let note = |refusal| self.progress.lock().refusal = Some(refusal);
        self.approve(generation, adds_versions)
            .map(move |outcome| outcome.map_err(note).is_ok())
            .boxed()
    }
}

impl Approval {
    async fn approve(&self, generation: u64, adds_versions: bool) -> Result<()> {
        let node = &self.node;
        let mut payer = None;
        if let Some(Asker { peer, path, condition }) = &self.asker {
            let request = Request::parse(path).ok_or(Failure::Prohibited)?;
            let (rates, grounds) = node.judge(peer, &request, generation).await;
            let identity = grounds.identity.ok_or(Failure::NoCertificate)?;
            let rules = self.progress.lock().grounds.insert(grounds).rules.clone();
            payer = Some((identity, rates?.changes.unwrap_or(Rate::OF_CHANGES)));
            condition(&rules)?;
        }
        // A KES that serves beside us would not have them.
        if adds_versions && node.kes_move.is_under_way_at(&node.keystore, generation).await? {
            return Err(Failure::MovingFromKes);
        }
        // A later attempt at the same change is logged and paid for already.
        let Some(change) = self.progress.lock().unlogged.take() else { return Ok(()) };
        if !node.has_room_for_changes() {
            return Err(Failure::NoRoom);
        }
        if let Some((identity, rate)) = payer {
            node.shares.spend(identity, Lane::Keys, rate)?;
        }
        let logged = node.audit.changes().begin(change).await;
        self.progress.lock().logged = Some(logged.map_err(|why| Failure::Unaudited(Some(why)))?);
        Ok(())
    }
}
