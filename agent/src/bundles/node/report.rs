//! What a node says about its rules: in status, metrics, readiness and the log.

use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use kesbox_policy::{Endorsement, Trust, VerifiedBundle};
use parking_lot::Mutex;

use super::fleet::Fleet;
use super::intake::Active;
use crate::inert::Inert;
use crate::wire::{BundleStatus, LoadedBundle};

/// Readiness may be open to anyone, and hashing a large bundle takes milliseconds.
const REVERIFY_AT_MOST_EVERY: Duration = Duration::from_secs(1);

/// A snapshot of the governor's state.
#[derive(Default)]
pub struct Report {
    not_serving: Option<String>,
    status: Option<BundleStatus>,
    active: Option<(Arc<Active>, Arc<Trust>)>,
    /// The trust in force, and the one that waits for a bundle.
    trusts: Vec<Arc<Trust>>,
    reverified_at: Mutex<Option<Instant>>,
}

/// How the three sources of change are doing.
#[derive(Default)]
pub(super) struct Health {
    pub artifact: Fault,
    pub record: Fault,
    pub trust: Fault,
    pub last_good_poll: Option<Timestamp>,
    pub failed_polls: u64,
    pub loads: u64,
    pub trust_changes: u64,
}

/// A standing fault. It is logged when it begins or changes, not at every retry.
#[derive(Default)]
pub(super) struct Fault(Option<String>);

impl Report {
    /// Why the node refuses requests for want of rules.
    pub fn not_serving(&self) -> Option<&str> {
        self.not_serving.as_deref()
    }

    /// `None` under inline policies.
    pub fn status(&self) -> Option<&BundleStatus> {
        self.status.as_ref()
    }

    pub fn active(&self) -> Option<&VerifiedBundle> {
        self.active.as_ref().map(|(active, _)| &active.verified)
    }

    /// Whether a bundle with these signatures could verify here.
    pub fn trusts(&self, endorsement: &Endorsement) -> bool {
        self.trusts.iter().any(|trust| trust.accepts(endorsement))
    }

    /// Whether the node has rules, and its bundle's files and signatures still verify.
    pub fn readiness(&self) -> Result<(), String> {
        if let Some(reason) = &self.not_serving {
            return Err(reason.clone());
        }
        let mut reverified_at = self.reverified_at.lock();
        if let Some((active, trust)) = &self.active
            && reverified_at.is_none_or(|at| at.elapsed() >= REVERIFY_AT_MOST_EVERY)
        {
            trust.reverify(&active.verified).map_err(|error| error.to_string())?;
            *reverified_at = Some(Instant::now());
        }
        Ok(())
    }

    pub(super) fn inline(not_serving: Option<String>) -> Self {
        Self { not_serving, ..Self::default() }
    }

    pub(super) fn of(fleet: &Fleet) -> Self {
        let health = &fleet.health;
        let not_serving = (!fleet.is_confirmed).then(|| {
            let cause = health.record.0.as_deref().or(health.artifact.0.as_deref());
            format!("no valid bundle: {}", cause.unwrap_or("publish or push one"))
        });
        let status = BundleStatus {
            fleet: fleet.settings.name.clone(),
            active: fleet.active.as_deref().map(LoadedBundle::from),
            trust: fleet.trust.digest(),
            blocked: fleet.blocks_in_force().cloned().collect(),
            artifact_fault: health.artifact.0.clone(),
            record_fault: health.record.0.clone(),
            trust_fault: health.trust.0.clone(),
            last_good_poll: health.last_good_poll,
            failed_polls: health.failed_polls,
            loads: health.loads,
            trust_changes: health.trust_changes,
        };
        let active = fleet.active.clone().map(|active| (active, fleet.trust.clone()));
        let trusts = [&fleet.trust].into_iter().chain(&fleet.waiting_trust).cloned().collect();
        Self { not_serving, status: Some(status), active, trusts, reverified_at: Mutex::default() }
    }
}

impl Fault {
    /// Returns whether that changed anything.
    pub(super) fn set(&mut self, error: Option<&anyhow::Error>) -> bool {
        let fault = error.map(|error| Inert(format_args!("{error:#}")).to_string());
        let has_changed = fault != self.0;
        match (&fault, &self.0) {
            (Some(fault), _) if has_changed => tracing::error!("{fault}"),
            (None, Some(earlier)) => tracing::info!("this fault is over: {earlier}"),
            _ => {}
        }
        self.0 = fault;
        has_changed
    }

    pub(super) fn clear(&mut self) {
        self.set(None);
    }
}

impl From<&Active> for LoadedBundle {
    fn from(Active { verified, loaded_at, .. }: &Active) -> Self {
        let manifest = verified.manifest();
        Self {
            digest: *verified.digest(),
            version: manifest.version,
            author: manifest.author.clone(),
            ticket: manifest.ticket.clone(),
            signatures: verified.attestations().to_vec(),
            loaded_at: *loaded_at,
        }
    }
}
