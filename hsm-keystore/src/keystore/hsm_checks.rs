//! Checking each HSM by itself, so that one that hangs holds up neither the others nor the lease.

use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::task::JoinHandle;

use super::error::{KeyError, Result};
use super::failover::{Checked, Checks, HsmPath, most_telling};
use super::format::Id;
use super::view::View;
use super::{Inner, Keystore};
use crate::Moment;
use crate::hsm::HsmError;

/// Which of the store's wrapping keys an HSM holds, if any. `None` until it has been checked.
pub type HsmReport = Option<Result<Option<Id>>>;

impl Keystore {
    /// Waits until each HSM has been checked, for a command that reports on them all.
    pub async fn check_hsms(&self) {
        self.inner.start_hsm_checks(|_| true).count().await;
    }

    /// Refuses unless every wrapping key in force is within reach, as a new store key needs.
    pub async fn require_every_hsm(&self) -> Result<()> {
        let view = self.inner.sync().await?;
        self.check_hsms().await;
        match self.inner.hsm_reports(&view).1 == view.header.ids_in_force() {
            true => Ok(()),
            false => Err(KeyError::Setup(
                "this needs each of the store's HSMs; `kesbox doctor` says which is missing, and \
                 `kesbox hsm remove` gives one up"
                    .into(),
            )),
        }
    }
}

impl Inner {
    /// Ends once an HSM in force has passed, or all have failed.
    pub(super) async fn first_hsm_check(self: &Arc<Self>) {
        let mut checks = self.start_hsm_checks(|_| true);
        while checks.next().await.is_some() && self.health.lock().is_hsm_failing() {}
    }

    pub(super) fn start_due_hsm_checks(self: &Arc<Self>) {
        let Some(view) = self.view.load_full() else { return };
        let (interval, is_failing) = {
            let health = self.health.lock();
            (health.hsm_interval(), health.is_hsm_failing())
        };
        // They go on by themselves.
        let _running = self.start_hsm_checks(|path| {
            let is_due = |Checked { began, result, .. }: Checked| {
                // An HSM that answers gets no more calls for lacking its key, as `hsm.next` may.
                let is_away = result
                    .is_err_and(|it| !matches!(it, KeyError::Hsm(HsmError::Misconfigured(_))));
                is_failing || is_away || path.hsm.health().is_err() || began.elapsed() >= interval
            };
            let is_running = path.checks.lock().is_running;
            !is_running && latest_check(path, &view).is_none_or(is_due)
        });
    }

    /// A report for each HSM in their order, and the keys in force that they reach.
    pub(super) fn hsm_reports(&self, view: &View) -> (Vec<HsmReport>, Vec<Id>) {
        let report = |path: &Arc<HsmPath>| Some(latest_check(path, view)?.result);
        let reports = Vec::from_iter(self.keyring.paths().iter().map(report));
        let mut reached = view.header.ids_in_force();
        reached
            .retain(|id| reports.iter().any(|it| matches!(it, Some(Ok(Some(own))) if own == id)));
        (reports, reached)
    }

    fn start_hsm_checks(
        self: &Arc<Self>,
        is_due: impl Fn(&HsmPath) -> bool,
    ) -> FuturesUnordered<JoinHandle<()>> {
        let Some(view) = self.view.load_full() else { return FuturesUnordered::new() };
        let start = |path: Arc<HsmPath>| {
            path.checks.lock().is_running = true;
            self.runtime.spawn(self.clone().check_hsm(path, view.clone()))
        };
        self.keyring.paths().into_iter().filter(|path| is_due(path)).map(start).collect()
    }

    async fn check_hsm(self: Arc<Self>, path: Arc<HsmPath>, view: Arc<View>) {
        let (began, header) = (Moment::now(), &view.header);
        if path.known_key().is_some_and(|id| !header.knows(id)) && path.hsm.health().is_err() {
            // It may be down only for lacking that key, and have been given another.
            path.forget_key();
        }
        let result = match self.keyring.ring(&view).key_in(&path).await {
            Ok(Some(id)) => path.hsm.check().await.map(|()| Some(id)).map_err(KeyError::from),
            other => other,
        };
        let has_passed = matches!(&result, Ok(Some(id)) if header.ids_in_force().contains(id));
        let latest = Some(Checked { began, among: header.wrapping_ids(), result });
        // Held throughout, so that of two checks that end together the second sees the first.
        let mut health = self.health.lock();
        *path.checks.lock() = Checks { is_running: false, latest };
        let (reports, reached) = self.hsm_reports(&view);
        if has_passed {
            health.record_hsm_check(began, Ok(()));
        } else if reached.is_empty() && reports.iter().all(Option::is_some) {
            let faults = (self.keyring.paths().into_iter().zip(reports))
                .filter_map(|(path, report)| Some((path, report?.err()?)));
            health.record_hsm_check(began, Err(most_telling(faults.collect())));
        }
    }
}

/// One from before the wrapping keys changed says nothing of those in `view`.
fn latest_check(path: &HsmPath, view: &View) -> Option<Checked> {
    path.checks.lock().latest.clone().filter(|checked| checked.among == view.header.wrapping_ids())
}
