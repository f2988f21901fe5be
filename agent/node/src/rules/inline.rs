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
    /// Whether the key store said, when last asked, that it holds no bundle.
    pub(super) is_current: bool,
    is_superseded: bool,
}

impl Inline {
    pub(super) fn new(parts: Arc<Parts>) -> Self {
        Self { parts, rules: Rules::refuse_all(), is_current: false, is_superseded: false }
    }

    pub(super) async fn replace(&mut self, rules: Rules) -> Result<()> {
        self.rules = rules;
        if self.is_current {
            self.publish(None)
        } else {
            self.sync().await
        }
        ensure!(!self.is_superseded, SUPERSEDED);
        Ok(())
    }

    pub(super) fn needs_sync(&self) -> bool {
        !self.is_current && !self.is_superseded
    }

    pub(super) async fn sync(&mut self) {
        let answer = any_bundle_was_accepted(&self.parts).await;
        self.is_superseded |= matches!(answer, Ok(true));
        self.is_current = answer.is_ok() && !self.is_superseded;
        self.publish(answer.err());
    }

    fn publish(&self, fault: Option<anyhow::Error>) {
        let (rules, behind) = if self.is_superseded {
            (Rules::refuse_all(), Some(SUPERSEDED.to_owned()))
        } else {
            (self.rules.clone(), fault.map(|fault| format!("{fault:#}")))
        };
        self.parts.rules.store(rules.into());
        self.parts.report.store(Report::inline(behind).into());
    }
}
