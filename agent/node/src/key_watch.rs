//! Keeping an eye on all keys: rotating those that the bundle schedules, noticing names that were
//! reused, and saving when versions were last used.
//!
//! Every node does the same. A rotation is conditional on the version that was found to be due, so
//! one node's succeeds, and a schedule that was missed several times is made up for once.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use kesbox_audit::{Action, Change};
use kesbox_keystore::crypto::random;
use kesbox_keystore::{ChangedKeys, KeyError, Keystore, Moment, VersionInfo};
use kesbox_policy::Digest;
use tokio::time::{sleep, timeout};

use crate::Node;
use crate::failure::{Failure, Result};
use crate::key_findings::due_at;

const PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// A repair puts a record back without an edit, so now and then all are read again.
const FULL_LOOK_INTERVAL: Duration = Duration::from_hours(1);
const SAVE_INTERVAL: Duration = Duration::from_secs(30);
const LAST_SAVE_PATIENCE: Duration = Duration::from_secs(2);
/// A name needs a create, a delete and another create to have been reused.
const FEWEST_EDITS_OF_A_REUSE: u64 = 3;
const NAMES_AT_ONCE: usize = 1000;

/// How far the findings reach.
struct Progress {
    changes: ChangedKeys,
    bundle: Option<Digest>,
    began: Moment,
}

impl Node {
    /// Never returns.
    pub(crate) async fn watch_keys(self: &Arc<Self>) {
        let (mut progress, mut pause) = (None, PAUSE);
        loop {
            // Out of step, nodes seldom try the same rotation, each try of which is audited.
            let [jitter] = random();
            sleep(pause + PAUSE * u32::from(jitter) / 256).await;
            if !self.holds_lease() {
                continue;
            }
            if let Err(error) = self.look_at_keys(&mut progress).await {
                tracing::debug!("cannot look at the keys: {error}");
                continue;
            }
            pause = if self.rotate_due().await { PAUSE } else { LONGEST_PAUSE.min(pause * 2) };
        }
    }

    /// Never returns.
    pub(crate) async fn keep_saving_uses(&self) {
        loop {
            sleep(SAVE_INTERVAL).await;
            self.save_uses(false).await;
        }
    }

    pub(crate) async fn save_last_uses(&self) {
        timeout(LAST_SAVE_PATIENCE, self.save_uses(true)).await.ok();
    }

    async fn save_uses(&self, last: bool) {
        let keys = self.keystore.status();
        if self.holds_lease()
            && keys.store.is_ok()
            && keys.writes.is_ok()
            && let Err(error) = self.keystore.save_uses(last).await
        {
            tracing::warn!("cannot save when key versions were last used: {error}");
        }
    }

    fn holds_lease(&self) -> bool {
        Moment::now() < self.rule_source.lease.end()
    }

    /// After an error, the next call takes up the same changes.
    async fn look_at_keys(&self, progress: &mut Option<Progress>) -> Result<()> {
        let rules = self.rules.load_full();
        let bundle = rules.bundle().copied();
        progress.take_if(|it| it.bundle != bundle || it.began.elapsed() > FULL_LOOK_INTERVAL);
        let began = progress.as_ref().map_or_else(Moment::now, |it| it.began);
        loop {
            let changes =
                self.keystore.changed_keys(progress.as_ref().map(|it| &it.changes)).await?;
            let of_interest = changes.edits.iter().filter(|(name, edit)| {
                edit.number >= FEWEST_EDITS_OF_A_REUSE || rules.rotation_period(name).is_some()
            });
            let mut names = Vec::from_iter(of_interest.map(|(name, _)| name.clone()));
            if changes.is_first {
                names.extend(self.key_findings.lock().names().cloned());
            }
            for names in names.chunks(NAMES_AT_ONCE) {
                let keys = self.keystore.describe_each(names).await?;
                let mut findings = self.key_findings.lock();
                names.iter().zip(keys).for_each(|(name, key)| findings.note(&rules, name, key));
            }
            if !progress.insert(Progress { changes, bundle, began }).changes.has_more {
                return Ok(());
            }
        }
    }

    /// Returns false if a rotation failed.
    async fn rotate_due(self: &Arc<Self>) -> bool {
        let names = Vec::from_iter(self.key_findings.lock().due_by(Timestamp::now()).cloned());
        let mut is_done = true;
        for name in names {
            // The node's own checks have reported this already.
            if self.known_fault().is_some() {
                break;
            }
            // In a task of its own, since a change must not be dropped midway.
            match self.control.spawn(self.clone().rotate_on_schedule(name.clone())).await {
                Ok(Err(Failure::Key(KeyError::Conflict | KeyError::NotFound))) | Err(_) => {}
                Ok(Ok(())) => tracing::info!("key '{name}' rotated on schedule"),
                Ok(Err(error)) => {
                    tracing::error!("cannot rotate key '{name}' on schedule: {error}");
                    is_done = false;
                }
            }
        }
        is_done
    }

    async fn rotate_on_schedule(self: Arc<Self>, name: String) -> Result<()> {
        let is_due = |current: &VersionInfo| {
            self.holds_lease()
                && due_at(&self.rules.load(), &name, current)
                    .is_some_and(|at| at <= Timestamp::now())
        };
        let change = Change::new(Action::KeyRotate).key(&name).with("scheduled", true);
        let rotate = async |keys: Keystore| keys.rotate_if(&name, None, is_due).await;
        let (outcome, _) = self.clone().change_key(change, None, rotate).await;
        // Also after a failure, since a record that was mended meanwhile may not be due at all.
        let key = self.keystore.describe(&name).await;
        if matches!(key, Ok(_) | Err(KeyError::NotFound)) {
            self.key_findings.lock().note(&self.rules.load(), &name, key);
        }
        outcome.map(drop)
    }
}
