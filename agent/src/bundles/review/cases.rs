//! The regression corpus: requests that a bundle must allow, and ones that it must deny.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Result, ensure};
use kesbox_policy::{Identity, Request, Rules};
use serde::{Deserialize, Serialize};

use super::{Sides, Who};
use crate::config::scalar::read_yaml;

/// The most cases in one file.
const MAX_CASES: usize = 10_000;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Cases {
    must_allow: Option<Vec<Case>>,
    must_deny: Option<Vec<Case>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Case {
    /// A hash, or a label, which stands for every identity that has it.
    identity: String,
    path: String,
}

#[derive(Serialize)]
pub(super) struct Outcome {
    pub must: Must,
    pub identity: String,
    pub path: String,
    pub passed: bool,
    /// The deciding rule, or why the case could not be tried.
    pub reason: String,
    /// The identity that broke the case.
    pub broken_for: Option<Who>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Must {
    Allow,
    Deny,
}

impl Cases {
    pub fn read(path: &Path) -> Result<Self> {
        let cases: Self = read_yaml(path)?;
        ensure!(
            (1..=MAX_CASES).contains(&cases.iter().count()),
            "{} must hold from 1 to {MAX_CASES} cases under must_allow and must_deny",
            path.display()
        );
        Ok(cases)
    }

    pub(super) fn judge(&self, sides: &Sides) -> Vec<Outcome> {
        let (old_labels, new_labels) = (sides.before.labels(), sides.after.labels());
        let judge = |(must, case): (Must, &Case)| {
            let (name, path) = (case.identity.trim(), case.path.trim());
            let mut identities = new_labels.get(name).cloned().unwrap_or_default();
            // Moving a label to another identity must not get its owner past a must-deny case.
            if must == Must::Deny || identities.is_empty() {
                identities.extend(old_labels.get(name).into_iter().flatten());
            }
            let identities = name.parse().map_or(identities, |hash| BTreeSet::from([hash]));
            let (passed, reason, culprit) = try_case(&sides.after, must, &identities, path);
            let broken_for = culprit.map(|identity| sides.who(identity));
            let (identity, path) = (name.to_owned(), path.to_owned());
            Outcome { must, identity, path, passed, reason: reason.to_owned(), broken_for }
        };
        self.iter().map(judge).collect()
    }

    fn iter(&self) -> impl Iterator<Item = (Must, &Case)> {
        let allow = self.must_allow.iter().flatten().map(|case| (Must::Allow, case));
        allow.chain(self.must_deny.iter().flatten().map(|case| (Must::Deny, case)))
    }
}

/// A misspelt case is broken, since it would otherwise pass as a refusal for ever.
fn try_case<'a>(
    rules: &'a Rules,
    must: Must,
    identities: &BTreeSet<Identity>,
    path: &'a str,
) -> (bool, &'a str, Option<Identity>) {
    let Some(request) = Request::parse(path).filter(Request::has_valid_argument) else {
        return (false, "the path is not a route with a valid name", None);
    };
    let mut outcome = (false, "no identity has this label", None);
    for identity in identities {
        let (allowed, rule) = super::decide(rules, identity, &request);
        if allowed != (must == Must::Allow) {
            return (false, rule, Some(*identity));
        }
        outcome = (true, rule, None);
    }
    outcome
}

impl Outcome {
    pub(super) fn demand(&self) -> &'static str {
        if self.must == Must::Allow { "must allow" } else { "must deny" }
    }
}
