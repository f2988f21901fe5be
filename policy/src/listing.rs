//! Which names a listing leaves out.

use std::collections::BTreeSet;

use foldhash::HashMap;

use crate::identity::Identity;
use crate::operation::Operation;
use crate::pattern::{Pattern, Segment};
use crate::rules::Rules;

/// Globs by how they begin, so that a name meets only the few that could match it.
struct Scopes<'a> {
    by_stem: HashMap<&'a str, Vec<&'a Segment>>,
    lengths: BTreeSet<usize>,
}

impl Rules {
    /// Leaves of a listing, which was asked for with `argument`, what this identity may see.
    ///
    /// A name whose own listing is denied goes, or a shorter prefix would show it. If no rule allows
    /// the listing as a whole, only the names stay that a narrower listing would show.
    pub fn keep_listable(
        &self,
        identity: &Identity,
        listing: Operation,
        argument: &str,
        names: &mut Vec<String>,
    ) {
        let Some(policy) = self.policy_of(identity) else {
            // The rules may have changed since they allowed the listing.
            return names.retain(|_| self.root() == Some(identity));
        };
        let [allowances, denials] = policy.patterns().map(Vec::from_iter);
        if !allowances.iter().any(|pattern| pattern.matches(listing, argument)) {
            let allowed = Scopes::of(&allowances, listing);
            let shows = |scope: &Segment, name: &str| match scope {
                Segment::Exact(prefix) => policy.decide(listing, prefix).is_ok(),
                _ => scope.matches(name),
            };
            names.retain(|name| allowed.near(name).any(|scope| shows(scope, name)));
        }
        let also = (listing == Operation::KeyListDeleted).then_some(Operation::KeyList);
        for listing in also.into_iter().chain([listing]) {
            let denied = Scopes::of(&denials, listing);
            names.retain(|name| !denied.near(name).any(|scope| scope.matches(name)));
        }
    }
}

impl<'a> Scopes<'a> {
    fn of(patterns: &[&'a Pattern], listing: Operation) -> Self {
        let mut by_stem = HashMap::<_, Vec<_>>::default();
        for scope in patterns.iter().filter_map(|pattern| pattern.scope(listing)) {
            by_stem.entry(scope.stem()).or_default().push(scope);
        }
        Self { lengths: by_stem.keys().map(|stem| stem.len()).collect(), by_stem }
    }

    /// Those whose stem begins the name.
    fn near(&self, name: &str) -> impl Iterator<Item = &Segment> {
        let stems = self.lengths.iter().filter_map(|&length| name.get(..length));
        stems.filter_map(|stem| self.by_stem.get(stem)).flatten().copied()
    }
}
