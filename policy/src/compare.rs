//! What one policy allows that another does not.
//!
//! The answer may overstate where inner wildcards meet, but never leaves a request out: a reviewer
//! can live with a needless line and not with a hidden grant.

use std::collections::{BTreeMap, BTreeSet};

use crate::alternative::Alternative;
use crate::identity::Identity;
use crate::operation::{Grant, Operation};
use crate::pattern::Segment;
use crate::policy::Policy;
use crate::rules::Rules;

/// Some operations on some names.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Access {
    pub operations: Vec<Operation>,
    /// A glob over the operations' argument; `None` if they take none.
    pub names: Option<String>,
    /// Globs of the names that a deny rule takes out again, or that were allowed already.
    pub except: Vec<String>,
}

impl Access {
    /// Whether the names are `*` or much the same, such as `?*`. An odd glob is taken to be.
    pub fn is_on_every_name(&self) -> bool {
        self.names.as_deref().is_some_and(|names| match Alternative::all_of(names) {
            Ok(alternatives) => alternatives.iter().any(Alternative::is_unspecific),
            Err(_) => names.starts_with(['*', '?', '[', '{']),
        })
    }
}

impl Rules {
    /// Whether a policy that some client has allows the operation on some name.
    pub fn some_policy_grants(&self, operation: Operation) -> bool {
        self.held_scopes(operation).any(|(_, scopes)| scopes.in_effect().next().is_some())
    }

    /// The globs of names that a client's policy may delete and none is sure to restore, each with
    /// one such policy.
    pub fn deletes_without_restore(&self) -> BTreeMap<&str, &str> {
        let restorers = Vec::from_iter(self.held_scopes(Operation::KeyRestore));
        let mut found = BTreeMap::new();
        for (policy, delete) in self.held_scopes(Operation::KeyDelete) {
            let is_restorable = |scope: &Segment| {
                let is_no_gap = |denied: &&Segment| {
                    !may_overlap(scope, denied) || is_covered(denied, &delete.deny)
                };
                let restores = |(_, restore): &(_, Scopes)| {
                    is_covered(scope, &restore.allow) && restore.deny.values().all(is_no_gap)
                };
                restorers.iter().any(restores)
            };
            let lasting = delete.in_effect().filter(|scope| !is_restorable(scope));
            found.extend(lasting.map(|scope| (scope.text(), policy.name())));
        }
        found
    }

    fn held_scopes(&self, operation: Operation) -> impl Iterator<Item = (&Policy, Scopes<'_>)> {
        let is_held = |policy: &Policy| {
            policy.source().identities.iter().any(|id| id.parse::<Identity>().is_ok())
                || !policy.issued().is_empty()
        };
        let all = self.policies().map(move |policy| (policy, Scopes::of(Some(policy), operation)));
        all.filter(move |(policy, scopes)| !scopes.allow.is_empty() && is_held(policy))
    }
}

/// The access that `after` gives and `before` did not. Swap them to find what is lost.
pub fn access_gained(before: Option<&Policy>, after: Option<&Policy>) -> Vec<Access> {
    let mut grouped = BTreeMap::<_, Vec<_>>::new();
    for operation in Operation::ALL {
        let (mut old, mut new) = (Scopes::of(before, operation), Scopes::of(after, operation));
        let gains = match operation.grant() {
            Grant::Open => continue,
            Grant::Matching | Grant::SpelledOut => new.gains_over(&old),
            // These follow the operations they are judged as, which are listed already. What is
            // left is the end of a deny on their own path alone.
            Grant::As(others) => {
                new.allow = Scopes::of(after, others[0]).allow;
                for &other in others {
                    let (old_other, new_other) =
                        (Scopes::of(before, other), Scopes::of(after, other));
                    old.deny.retain(|text, _| !old_other.deny.contains_key(text));
                    new.allow.retain(|_, scope| {
                        new_other.allow.values().any(|also| may_overlap(scope, also))
                    });
                    new.deny.extend(new_other.deny);
                }
                new.undenied_since(&old, &BTreeSet::new())
            }
        };
        for (names, except) in gains {
            let names = operation.takes_argument().then_some(names);
            grouped.entry((names, except)).or_default().push(operation);
        }
    }
    let access = |((names, except), operations)| Access { operations, names, except };
    grouped.into_iter().map(access).collect()
}

/// A glob of names, and the globs excepted from it.
type Gain = (String, Vec<String>);

/// The names that a policy's rules cover for one operation, by their text.
#[derive(Default)]
struct Scopes<'a> {
    allow: BTreeMap<&'a str, &'a Segment>,
    deny: BTreeMap<&'a str, &'a Segment>,
}

impl<'a> Scopes<'a> {
    fn of(policy: Option<&'a Policy>, operation: Operation) -> Self {
        let Some(policy) = policy else { return Self::default() };
        let [allow, deny] = policy.patterns().map(|patterns| {
            let scopes = patterns.filter_map(|pattern| pattern.scope(operation));
            scopes.map(|scope| (scope.text(), scope)).collect()
        });
        Self { allow, deny }
    }

    /// What is allowed and not wholly denied again.
    fn in_effect(&self) -> impl Iterator<Item = &'a Segment> {
        self.allow.values().copied().filter(|scope| !is_covered(scope, &self.deny))
    }

    /// A request is gained if no old rule allowed it, or if an old rule denied it.
    fn gains_over(&self, old: &Self) -> BTreeSet<Gain> {
        let newly_allowed: BTreeSet<_> = (self.allow.iter())
            .filter(|(text, scope)| {
                !old.allow.contains_key(*text) && !is_covered(scope, &old.allow)
            })
            .map(|(text, _)| *text)
            .collect();
        let mut gains = self.undenied_since(old, &newly_allowed);
        let is_lifted =
            |scope: &Segment| self.lifted_since(old).any(|lifted| may_overlap(scope, lifted));
        let held = Vec::from_iter(old.allow.values().copied().filter(|scope| !is_lifted(scope)));
        gains.extend(newly_allowed.iter().filter_map(|text| self.gain(self.allow[text], &held)));
        gains
    }

    fn undenied_since(&self, old: &Self, reported: &BTreeSet<&str>) -> BTreeSet<Gain> {
        let mut gains = BTreeSet::new();
        for lifted in self.lifted_since(old) {
            for (text, allowed) in &self.allow {
                if !reported.contains(text) && may_overlap(allowed, lifted) {
                    gains.extend(
                        self.gain(if covers(lifted, allowed) { allowed } else { lifted }, &[]),
                    );
                }
            }
        }
        gains
    }

    fn lifted_since(&self, old: &Self) -> impl Iterator<Item = &Segment> {
        let lifted = old.deny.iter().filter(|(text, _)| !self.deny.contains_key(*text));
        lifted.map(|(_, &scope)| scope)
    }

    /// `held` is what was allowed all along.
    fn gain(&self, scope: &Segment, held: &[&Segment]) -> Option<Gain> {
        let except = self.deny.values().chain(held).filter(|other| may_overlap(scope, other));
        let except = except.map(|other| other.text().to_owned());
        (!is_covered(scope, &self.deny)).then(|| (scope.text().to_owned(), except.collect()))
    }
}

fn is_covered(scope: &Segment, by: &BTreeMap<&str, &Segment>) -> bool {
    by.values().any(|wide| covers(wide, scope))
}

/// True only if every name of `narrow` is certainly one of `wide`.
fn covers(wide: &Segment, narrow: &Segment) -> bool {
    match (wide, narrow) {
        (_, Segment::Exact(name)) => wide.matches(name),
        (Segment::Prefix(_), _) => narrow.stem().starts_with(wide.stem()),
        _ => wide.text() == narrow.text(),
    }
}

/// False only if the two certainly share no name.
fn may_overlap(one: &Segment, another: &Segment) -> bool {
    match (one, another) {
        (Segment::Exact(name), other) | (other, Segment::Exact(name)) => other.matches(name),
        _ => one.stem().starts_with(another.stem()) || another.stem().starts_with(one.stem()),
    }
}
