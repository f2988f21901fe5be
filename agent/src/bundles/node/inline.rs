//! Inline policies, which are served only until the key store accepts its first bundle. Otherwise
//! one person could undo dual control by editing a configuration file.

use std::sync::Arc;

use anyhow::{Result, ensure};
use kesbox_policy::Rules;

use super::records::any_bundle_was_accepted;
use super::{Parts, Report};

pub(super) const SUPERSEDED: &str = "the key store has accepted a signed bundle, so inline policies \
    and an unsigned root are never served again; configure `bundles`";

pub(super) struct Inline {
    parts: Arc<Parts>,
    rules: Rules,
    /// Whether the key store has once said that it holds no bundle.
    is_confirmed: bool,
    is_superseded: bool,
    pub(super) needs_sync: bool,
}

impl Inline {
    pub(super) fn new(parts: Arc<Parts>) -> Self {
        let rules = Rules::refuse_all();
        Self { parts, rules, is_confirmed: false, is_superseded: false, needs_sync: true }
    }

    pub(super) async fn replace(&mut self, rules: Rules) -> Result<()> {
        self.rules = rules;
        if self.is_confirmed {
            self.publish(None)
        } else {
            self.sync().await
        }
        ensure!(!self.is_superseded, SUPERSEDED);
        Ok(())
    }

    pub(super) async fn sync(&mut self) {
        let answer = any_bundle_was_accepted(&self.parts).await;
        self.needs_sync = answer.is_err();
        self.is_confirmed |= matches!(answer, Ok(false));
        self.is_superseded |= matches!(answer, Ok(true));
        self.publish(answer.err());
    }

    fn publish(&self, fault: Option<anyhow::Error>) {
        let (rules, not_serving) = if self.is_superseded {
            (Rules::refuse_all(), Some(SUPERSEDED.to_owned()))
        } else if self.is_confirmed {
            (self.rules.clone(), None)
        } else {
            (self.rules.unconfirmed(), fault.map(|fault| format!("{fault:#}")))
        };
        self.parts.rules.store(rules.into());
        self.parts.report.store(Report::inline(not_serving).into());
    }
}
