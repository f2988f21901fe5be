//! The difference between two bundles: in effect, and in text.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use kesbox_policy::{
    Digest, IssuedClient, Manifest, Operation, Policy, PolicySource, Rates, Rules, access_gained,
};
use serde::Serialize;

use super::{Sides, Who};

#[derive(Serialize)]
pub(super) struct RootChange {
    pub from: Option<Who>,
    pub to: Option<Who>,
}

#[derive(Serialize)]
pub(super) struct Unblocked {
    #[serde(flatten)]
    pub who: Who,
    pub block: String,
}

#[derive(Serialize)]
pub(super) struct ListChange<T> {
    pub added: Vec<T>,
    pub removed: Vec<T>,
}

/// What changes for identities that had the same standing and get the same standing.
#[derive(Serialize)]
pub(super) struct AccessChange {
    pub who: Vec<Who>,
    pub before: Standing,
    pub after: Standing,
    pub gains: Vec<Access>,
    pub loses: Vec<Access>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Standing {
    Root,
    Policy(String),
    NoPolicy,
}

#[derive(Serialize)]
pub(super) struct Access {
    /// Routes without `/v1/`, or `everything`.
    pub operations: Vec<&'static str>,
    pub names: Option<String>,
    pub except: Vec<String>,
}

/// The lines added to and removed from one policy, each as `allow RULE`, `identity HASH` and so on.
#[derive(Serialize)]
pub(super) struct PolicyChange {
    pub name: String,
    pub change: &'static str,
    #[serde(flatten)]
    pub lines: ListChange<String>,
}

pub(super) fn root(sides: &Sides) -> Option<RootChange> {
    let (from, to) = (sides.before.root(), sides.after.root());
    let who = |root: Option<&_>| root.map(|&root| sides.who(root));
    (from != to).then(|| RootChange { from: who(from), to: who(to) })
}

pub(super) fn unblocked(sides: &Sides, manifest: &Manifest) -> Vec<Unblocked> {
    let lifted = manifest.unblock.iter();
    lifted.map(|one| Unblocked { who: sides.who(one.identity), block: one.block.clone() }).collect()
}

pub(super) fn access(sides: &Sides) -> Vec<AccessChange> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for &identity in sides.before.identities().union(&sides.after.identities()) {
        let standings =
            [&sides.before, &sides.after].map(|rules| match rules.policy_of(&identity) {
                Some(policy) => Standing::Policy(policy.name().to_owned()),
                None if rules.root() == Some(&identity) => Standing::Root,
                None => Standing::NoPolicy,
            });
        groups.entry(standings).or_default().push(identity);
    }
    let changes = groups.into_iter().filter_map(|([before, after], identities)| {
        let (old, new) = ((&before, &sides.before), (&after, &sides.after));
        let (gains, loses) = (gained(old, new), gained(new, old));
        (!gains.is_empty() || !loses.is_empty()).then(|| {
            let who = identities.into_iter().map(|identity| sides.who(identity)).collect();
            AccessChange { who, before, after, gains, loses }
        })
    });
    let mut changes: Vec<_> = changes.collect();
    // New access is what a reviewer is there to catch.
    changes.sort_by_key(|change| change.gains.is_empty());
    changes
}

/// A certificate gets no policy by its name while the rules name its key, or give its names
/// different policies. So taking something away can be a gain, which only the certificate shows.
pub(super) fn fallback(sides: &Sides) -> Option<String> {
    let policy = |rules: &Rules, identity| rules.policy_of(identity).map(|it| it.name().to_owned());
    let before = sides.before.identities();
    let may_fall_back = |identity| {
        let is_issued = sides.before.issued_client(identity).is_some();
        !sides.after.knows(identity)
            || (is_issued && policy(&sides.before, identity) != policy(&sides.after, identity))
    };
    let others = sides.after.policies().filter(|policy| !policy.issued().is_empty());
    let others = Vec::from_iter(others.map(Policy::name));
    (before.iter().any(may_fall_back) && !others.is_empty()).then(|| {
        format!(
            "a client that is taken out of a policy gets any other under whose `issued` its \
             certificate has a name ({}); block it to be sure",
            others.join(", ")
        )
    })
}

fn gained(old: (&Standing, &Rules), new: (&Standing, &Rules)) -> Vec<Access> {
    match (old.0, new.0) {
        (Standing::Root, _) => Vec::new(),
        (_, Standing::Root) => {
            vec![Access { operations: vec!["everything"], names: None, except: Vec::new() }]
        }
        _ if old.0.policy(old.1).map(Policy::source) == new.0.policy(new.1).map(Policy::source) => {
            Vec::new()
        }
        _ => {
            let gains = access_gained(old.0.policy(old.1), new.0.policy(new.1)).into_iter();
            gains
                .map(|access| Access {
                    operations: access.operations.into_iter().map(operation_name).collect(),
                    names: access.names,
                    except: access.except,
                })
                .collect()
        }
    }
}

pub(super) fn operation_name(operation: Operation) -> &'static str {
    operation.path().trim_start_matches("/v1/").trim_end_matches('/')
}

pub(super) fn policies(sides: &Sides) -> Vec<PolicyChange> {
    let names: BTreeSet<_> =
        sides.before.policy_names().chain(sides.after.policy_names()).collect();
    let changes = names.into_iter().filter_map(|name| {
        let [old, new] = [&sides.before, &sides.after].map(|rules| rules.policy(name));
        let change = match (old, new) {
            _ if old.map(Policy::source) == new.map(Policy::source) => return None,
            (None, _) => "added",
            (_, None) => "removed",
            _ => "changed",
        };
        let [old, new] = [old, new].map(|policy| policy.map(lines).unwrap_or_default());
        Some(PolicyChange { name: name.to_owned(), change, lines: ListChange::between(&old, &new) })
    });
    changes.collect()
}

fn lines(policy: &Policy) -> Vec<String> {
    // Every field by name, so that a new one cannot be left out of the review.
    let PolicySource { allow, deny, identities, issued: _, labels, rate } = policy.source();
    let Rates { requests, changes } = rate;
    let issued = policy.issued().values().map(|client| {
        let IssuedClient { identity, name, label, issuer } = &**client;
        let (name, hash, end) = (name.as_str(), Digest::of(&issuer.der), issuer.expiry);
        format!(
            "identity {identity} ({label}): any key that is certified as {name} by {issuer}, whose \
             certificate has the SHA-256 {hash} and ends at {end}"
        )
    });
    let allow = allow.iter().map(|rule| format!("allow {rule}"));
    let deny = deny.iter().map(|rule| format!("deny {rule}"));
    let identities = identities.iter().map(|identity| match labels.get(identity) {
        Some(label) => format!("identity {identity} ({label})"),
        None => format!("identity {identity}"),
    });
    let rates = [("requests", requests), ("changes", changes)].into_iter();
    let rates = rates.filter_map(|(what, rate)| Some(format!("rate of {what} {}", (*rate)?)));
    allow.chain(deny).chain(rates).chain(identities).chain(issued).collect()
}

impl<T: Ord + Clone> ListChange<T> {
    pub(super) fn between<'a>(
        old: impl IntoIterator<Item = &'a T>,
        new: impl IntoIterator<Item = &'a T>,
    ) -> Self
    where
        T: 'a,
    {
        let (old, new) = (BTreeSet::from_iter(old), BTreeSet::from_iter(new));
        let only_in =
            |one: &BTreeSet<&T>, other| one.difference(other).map(|&item| item.clone()).collect();
        Self { added: only_in(&new, &old), removed: only_in(&old, &new) }
    }
}

impl Standing {
    pub(super) fn policy<'a>(&self, rules: &'a Rules) -> Option<&'a Policy> {
        match self {
            Self::Policy(name) => rules.policy(name),
            Self::Root | Self::NoPolicy => None,
        }
    }
}

impl AccessChange {
    /// As in `policy app`, or `no policy → policy app`.
    pub(super) fn movement(&self) -> String {
        match self.before == self.after {
            true => self.after.to_string(),
            false => format!("{} → {}", self.before, self.after),
        }
    }

    /// Each row with whether it is a gain.
    pub(super) fn rows(&self) -> impl Iterator<Item = (bool, &Access)> {
        let gains = self.gains.iter().map(|access| (true, access));
        gains.chain(self.loses.iter().map(|access| (false, access)))
    }
}

impl fmt::Display for Standing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Root => f.write_str("root"),
            Self::Policy(name) => write!(f, "policy {name}"),
            Self::NoPolicy => f.write_str("no policy"),
        }
    }
}
