//! What a node says about its rules: in status, metrics, readiness and the log.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kesbox_policy::{Endorsement, Trust, VerifiedBundle};
use parking_lot::Mutex;

use super::active::Active;
use crate::status::BundleStatus;

/// Readiness may be open to anyone, and hashing a large bundle takes milliseconds.
const REVERIFY_AT_MOST_EVERY: Duration = Duration::from_secs(1);

/// A snapshot of the rule source's state.
#[derive(Default)]
pub(crate) struct Report {
    /// Why the rules in force are not known to be the fleet's latest.
    pub(super) behind: Option<String>,
    status: Option<BundleStatus>,
    active: Option<(Arc<Active>, Arc<Trust>)>,
    /// The trust that waits for a bundle, or else the one in force.
    latest_trust: Arc<Trust>,
    reverified_at: Mutex<Option<Instant>>,
}

impl Report {
    /// `None` under inline policies.
    pub fn status(&self) -> Option<&BundleStatus> {
        self.status.as_ref()
    }

    pub fn active(&self) -> Option<&VerifiedBundle> {
        self.active.as_ref().map(|(active, _)| &active.verified)
    }

    /// Whether a bundle with these signatures could verify here.
    pub fn trusts(&self, endorsement: &Endorsement) -> bool {
        self.latest_trust.accepts(endorsement)
    }

    /// Whether the bundle's files and signatures still verify.
    pub fn reverify(&self) -> Result<(), String> {
        let mut reverified_at = self.reverified_at.lock();
        if let Some((active, trust)) = &self.active
            && reverified_at.is_none_or(|at| at.elapsed() >= REVERIFY_AT_MOST_EVERY)
        {
            trust.reverify(&active.verified).map_err(|error| error.to_string())?;
            *reverified_at = Some(Instant::now());
        }
        Ok(())
    }

    pub(super) fn inline(behind: Option<String>) -> Self {
        Self { behind, ..Self::default() }
    }

    pub(super) fn signed(
        behind: Option<String>,
        status: BundleStatus,
        active: Option<(Arc<Active>, Arc<Trust>)>,
        latest_trust: Arc<Trust>,
    ) -> Self {
        Self { behind, status: Some(status), active, latest_trust, reverified_at: Mutex::default() }
    }
}
