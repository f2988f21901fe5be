//! Which bundle may follow which.
//!
//! More is asked of new content than of what a fleet has accepted already, which must load after
//! an upgrade and after another signer has taken its signature over.

use std::cmp::Ordering;

use super::{BundleError, Candidate, Manifest, Purge, VerifiedBundle};
use crate::operation::Operation;
use crate::rate::Rates;
use crate::rules::Rules;
use crate::trust::is_same_person;

/// Holds a date and time such as 20270102030405.
const LONGEST_STEP: u64 = 100_000_000_000_000;
/// Every JSON reader holds a version up to here exactly.
const LAST_EXACT: u64 = (1 << 53) - 1;
/// Past that, steps are so short that no run of bundles reaches the end of a `u64`.
const SHORT_STEP: u64 = 1_000_000;

/// How an acceptable bundle relates to the last one accepted.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Succession {
    Newer,
    /// The very same content, perhaps with other signatures.
    Same,
}

impl Candidate {
    /// Whether this comes after `last`. An older bundle, validly signed, would bring back access
    /// that was taken away.
    pub fn succeeds(&self, last: &Self) -> Result<Succession, BundleError> {
        let (version, last_version) = (self.manifest().version, last.manifest().version);
        match version.cmp(&last_version) {
            Ordering::Greater => Ok(Succession::Newer),
            Ordering::Less => Err(BundleError::Older { version, last: last_version }),
            Ordering::Equal if self.digest() == last.digest() => Ok(Succession::Same),
            Ordering::Equal => Err(BundleError::VersionReused { version, last: *last.digest() }),
        }
    }

    /// Whether its version may be the very next after `last`, or a fleet's first.
    pub fn steps_from(&self, last: Option<&Self>) -> Result<Succession, BundleError> {
        self.manifest().check_step(last.map_or(0, |last| last.manifest().version))?;
        last.map_or(Ok(Succession::Newer), |last| self.succeeds(last))
    }
}

impl VerifiedBundle {
    /// Whether a fleet that has `last` may take this.
    pub fn may_follow(&self, last: Option<&Candidate>) -> Result<(), BundleError> {
        if self.bundle().candidate().steps_from(last)? == Succession::Same {
            return Ok(());
        }
        // A new key store may be handed a bundle whose author has since left and been replaced.
        self.check_as_new(last.is_some())
    }

    /// The checks of [`may_follow`](Self::may_follow) that need no earlier bundle to compare with.
    pub fn check_as_new(&self, follows_another: bool) -> Result<(), BundleError> {
        self.rules.iter().try_for_each(Rules::check_denials)?;
        let [primary, _] = self.attestations();
        self.manifest().check_author(primary.holder.as_deref().filter(|_| follows_another))
    }

    /// What in it the first release cannot read, if anything.
    pub fn new_feature(&self) -> Option<&'static str> {
        const NEW: [Operation; 3] =
            [Operation::KeyRotateHmac, Operation::KeyRetire, Operation::KeyListDeleted];
        let Manifest { keys, purge, resumes, .. } = self.manifest();
        let policies = || self.rules.iter().flat_map(Rules::policies);
        let mut patterns = policies().flat_map(|policy| policy.patterns().into_iter().flatten());
        let features = [
            ("`keys`", !keys.is_empty()),
            ("`purge`", purge.iter().any(|entry| matches!(entry, Purge::Version(_)))),
            ("`rate`", policies().any(|policy| policy.source().rate != Rates::default())),
            ("a rule for a new route", patterns.any(|pattern| pattern.is_only_for(&NEW))),
            ("`issued`", policies().any(|policy| !policy.issued().is_empty())),
            ("`resumes`", resumes.is_some()),
        ];
        features.into_iter().find_map(|(feature, is_used)| is_used.then_some(feature))
    }
}

impl Manifest {
    /// Refuses a version so far past `from` that it could leave no room for later ones.
    pub fn check_step(&self, from: u64) -> Result<(), BundleError> {
        let long = from.saturating_add(LONGEST_STEP).min(LAST_EXACT);
        let (version, highest) = (self.version, long.max(from.saturating_add(SHORT_STEP)));
        if version > highest { Err(BundleError::VersionLeap { version, highest }) } else { Ok(()) }
    }

    /// `holder` is the primary signer's, if the trust file names one. With a free choice of
    /// `author`, a secondary could write a change and then approve it.
    pub fn check_author(&self, holder: Option<&str>) -> Result<(), BundleError> {
        match holder.filter(|holder| !is_same_person(holder, &self.author)) {
            Some(holder) => Err(BundleError::NotByAuthor {
                author: self.author.clone(),
                holder: holder.to_owned(),
            }),
            None => Ok(()),
        }
    }
}
