//! Which names a listing leaves out.

use std::collections::BTreeSet;

use foldhash::HashMap;

use crate::identity::Identity;
use crate::operation::Operation;
use crate::pattern::Segment;
use crate::rules::Rules;

impl Rules {
    /// Drops the names whose own listing a rule denies to this identity. Otherwise a shorter
    /// prefix would show them.
    pub fn hide_denied(&self, identity: &Identity, listing: Operation, names: &mut Vec<String>) {
        let Some(policy) = self.policy_of(identity) else { return };
        let [_, denials] = policy.patterns();
        // By how they begin, so that a name meets only the few rules that could match it.
        let mut by_stem = HashMap::<_, Vec<&Segment>>::default();
        for scope in denials.filter_map(|pattern| pattern.scope(listing)) {
            by_stem.entry(scope.stem()).or_default().push(scope);
        }
        let lengths = BTreeSet::from_iter(by_stem.keys().map(|stem| stem.len()));
        names.retain(|name| {
            let near = lengths.iter().filter_map(|&length| by_stem.get(name.get(..length)?));
            !near.flatten().any(|scope| scope.matches(name))
        });
    }
}
