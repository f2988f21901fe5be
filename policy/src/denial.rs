//! Finding deny rules that forbid less than they appear to.
//!
//! Such a rule still compiles, because a fleet's last accepted bundle may hold one, and a node
//! that could not load that bundle would refuse everyone.

use std::collections::BTreeMap;
use std::collections::hash_map::Entry;

use foldhash::HashMap;

use crate::alternative::Alternative;
use crate::fault::{PolicyError, PolicyFault, RuleFault};
use crate::operation::{Grant, Operation};

use crate::rules::Rules;

/// Sets of operations, each with one of the texts that reach exactly those.
type Reach = BTreeMap<u64, String>;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Place {
    index: usize,
    is_last: bool,
    /// Whether the rule ends in `*`.
    is_open_ended: bool,
}

/// Remembers each segment, since most rules share all but their last.
#[derive(Default)]
struct Judge<'a>(HashMap<(Place, &'a str), Reach>);

impl Rules {
    /// The deny rules that forbid less than they appear to.
    pub fn weak_denials(&self) -> impl Iterator<Item = PolicyError> {
        let mut judge = Judge::default();
        let rules = self
            .policies()
            .flat_map(|policy| policy.source().deny.iter().map(move |rule| (policy.name(), rule)));
        rules.filter_map(move |(policy, rule)| {
            let fault = PolicyFault::Rule { fault: judge.rule(rule).err()?, rule: rule.clone() };
            Some(PolicyError { policy: policy.to_owned(), fault })
        })
    }

    /// What new rules must pass, wherever they come from.
    pub fn check_denials(&self) -> Result<(), PolicyError> {
        self.weak_denials().next().map_or(Ok(()), Err)
    }
}

impl<'a> Judge<'a> {
    /// Each way through the rule's braces must refuse some valid request.
    fn rule(&mut self, rule: &'a str) -> Result<(), RuleFault> {
        let (count, is_open_ended) = (rule.split('/').count(), rule.ends_with('*'));
        let mut ways = Reach::from([(u64::MAX, String::new())]);
        for (index, segment) in rule.split('/').enumerate() {
            let reach =
                self.segment(Place { index, is_last: index + 1 == count, is_open_ended }, segment)?;
            let mut longer = Reach::new();
            for (so_far, head) in &ways {
                for (operations, text) in reach {
                    longer.entry(so_far & operations).or_insert_with(|| format!("{head}/{text}"));
                }
            }
            ways = longer;
        }
        match ways.get(&0).map(|way| &way[1..]) {
            None => Ok(()),
            Some(way) if way.starts_with(Operation::KeyListDeleted.path()) => {
                Err(RuleFault::Deleted)
            }
            Some(way) if way == rule => Err(RuleFault::DeniesNothing),
            Some(way) => Err(RuleFault::DeadAlternative(way.to_owned())),
        }
    }

    fn segment(&mut self, place: Place, segment: &'a str) -> Result<&Reach, RuleFault> {
        Ok(match self.0.entry((place, segment)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let alternatives = Alternative::all_of(segment)?.into_iter().rev();
                new.insert(alternatives.map(|one| (operations(&one, place), one.text)).collect())
            }
        })
    }
}

/// The operations that a rule can refuse with this text in this place. A listing counts only for
/// whole names: refusing one prefix hides nothing, since a shorter one shows the same names.
fn operations(alternative: &Alternative, place: Place) -> u64 {
    let (is_name, is_identity) =
        (alternative.matches_some_name(), alternative.matches_some_identity());
    let is_reached = |operation: &Operation| {
        let mut words = operation.path().split('/').skip(place.index);
        match (words.next(), words.next()) {
            _ if operation.grant() == Grant::Open => false,
            // One letter from `delete`, and covered by a denial of the usual listing.
            _ if *operation == Operation::KeyListDeleted => false,
            (None, _) => false,
            (Some(""), None) if operation.path().starts_with("/v1/identity/") => is_identity,
            (Some(""), None) => is_name,
            (Some(word), next) => {
                alternative.matches(word)
                    && (next.is_none() || !place.is_last || place.is_open_ended)
            }
        }
    };
    Operation::ALL.into_iter().filter(is_reached).map(Operation::bit).sum()
}
