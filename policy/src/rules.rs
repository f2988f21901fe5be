//! The decision: may this identity make this request?

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use foldhash::{HashMap, HashSet};

use crate::bundle::{DeletedVersion, KeyRule, KeyRules, Manifest};
use crate::fault::{PolicyError, PolicyFault};
use crate::identity::{Digest, Identity};
use crate::issued::{ClientName, IssuedClient};
use crate::operation::{Grant, Operation, Request};
use crate::pattern::Globs;
use crate::policy::{MAX_IDENTITIES, MAX_POLICIES, MAX_RULES, Policy, PolicySource};
use crate::rate::Rates;

/// An immutable snapshot of everything that decides a request. Cloning is cheap.
#[derive(Clone)]
pub struct Rules {
    root: Option<Identity>,
    policies: Arc<Policies>,
    blocked: Arc<HashSet<Identity>>,
    origin: Origin,
}

#[derive(Default)]
struct Policies {
    by_name: BTreeMap<String, Arc<Policy>>,
    by_identity: HashMap<Identity, Arc<Policy>>,
    issued: HashMap<ClientName, Vec<Arc<IssuedClient>>>,
}

#[derive(Clone)]
enum Origin {
    NoValidBundle,
    Unsigned,
    Bundle { digest: Digest, keys: Arc<KeyRules> },
}

/// Proof that a request was allowed. Only [`Rules::check`] makes one.
#[derive(Debug, Clone, Copy)]
#[must_use]
pub struct Permit<'a> {
    identity: Identity,
    request: Request<'a>,
    rule: &'a str,
    rates: Rates,
}

/// Why a request was refused.
#[derive(Debug, Clone, Copy)]
pub struct Refusal<'a> {
    rule: &'a str,
}

impl Rules {
    /// The deciding rule of a route that every identity may call, known or not.
    pub const OPEN_ROUTE: &'static str = "open route";
    /// The deciding rule for a blocked identity.
    pub const BLOCKED: &'static str = "blocked";
    /// The deciding rule on a node that has no valid bundle.
    pub const NO_VALID_BUNDLE: &'static str = "no valid bundle";
    /// The deciding rule on a node that is past its lease, or has not had one yet.
    pub const UNCONFIRMED: &'static str = "rules not confirmed by the key store";

    /// Checks and compiles policies. Without `root`, nobody is root.
    pub fn new(
        root: Option<Identity>,
        sources: BTreeMap<String, PolicySource>,
    ) -> Result<Self, PolicyError> {
        let mut policies = Policies::default();
        let mut globs = Globs::default();
        let mut rule_count = 0;
        for (name, source) in sources {
            rule_count += source.allow.len() + source.deny.len();
            PolicyFault::check_limit(rule_count, MAX_RULES, "rules")
                .and_then(|()| Policy::new(&name, source, &mut globs))
                .and_then(|policy| policies.add(policy, root))
                .map_err(|fault| PolicyError { policy: name, fault })?;
        }
        Ok(Self { root, policies: policies.into(), origin: Origin::Unsigned, ..Self::refuse_all() })
    }

    /// The rules of a node that has no valid bundle.
    pub fn refuse_all() -> Self {
        let (policies, blocked) = Default::default();
        Self { root: None, policies, blocked, origin: Origin::NoValidBundle }
    }

    /// The same rules, with exactly these identities cut off.
    pub fn with_blocked(&self, blocked: impl IntoIterator<Item = Identity>) -> Self {
        Self { blocked: Arc::new(blocked.into_iter().collect()), ..self.clone() }
    }

    /// Decides a request without allocating, in a time that depends on the caller's policy alone.
    pub fn check<'a>(
        &'a self,
        identity: &Identity,
        request: &Request<'a>,
    ) -> Result<Permit<'a>, Refusal<'a>> {
        match self.decide(identity, request.operation(), request.argument()) {
            Ok((rule, rates)) => Ok(Permit { identity: *identity, request: *request, rule, rates }),
            Err(rule) => Err(Refusal { rule }),
        }
    }

    /// The same decision for a call that has not come as a path. It proves nothing to the gate.
    pub fn would_allow(
        &self,
        identity: &Identity,
        operation: Operation,
        argument: &str,
    ) -> Result<(), Refusal<'_>> {
        self.decide(identity, operation, argument).map(drop).map_err(|rule| Refusal { rule })
    }

    /// The identity to judge for a certificate with this key, for which the issuers of the
    /// `vouched` clients vouch.
    ///
    /// A block of any of them wins. Then comes a key that the rules name, so that no CA can change
    /// what the signers gave to a key. A certificate that is left with its key has no policy.
    pub fn identify(&self, key: Identity, vouched: &[Identity]) -> Identity {
        if vouched.is_empty() || self.blocks(&key) {
            return key;
        }
        let blocked = vouched.iter().copied().find(|client| self.blocks(client));
        blocked.or_else(|| self.one_of(vouched).filter(|_| !self.knows(&key))).unwrap_or(key)
    }

    /// The first of these clients, if they all have the same policy.
    pub fn one_of(&self, clients: &[Identity]) -> Option<Identity> {
        let (first, others) = clients.split_first()?;
        let policy = |client| self.policy_of(client).map(Policy::name);
        others.iter().all(|other| policy(other) == policy(first)).then_some(*first)
    }

    pub fn has_issued_clients(&self) -> bool {
        !self.policies.issued.is_empty()
    }

    /// The clients that are named by their issuer.
    pub fn issued_clients(&self) -> impl Iterator<Item = &IssuedClient> {
        self.policies.issued.values().flatten().map(Arc::as_ref)
    }

    /// Those of them that have this name, each under another issuer.
    pub fn issued_with(&self, name: &ClientName) -> impl Iterator<Item = &IssuedClient> {
        self.policies.issued.get(name).into_iter().flatten().map(Arc::as_ref)
    }

    pub fn issued_client(&self, identity: &Identity) -> Option<&IssuedClient> {
        self.policy_of(identity)?.issued().get(identity).map(Arc::as_ref)
    }

    /// Whether the identity is root or has a policy, and is not blocked.
    pub fn knows(&self, identity: &Identity) -> bool {
        (self.root.as_ref() == Some(identity) || self.policies.by_identity.contains_key(identity))
            && !self.blocked.contains(identity)
    }

    pub fn blocks(&self, identity: &Identity) -> bool {
        self.blocked.contains(identity)
    }

    /// False for [`refuse_all`](Self::refuse_all), whose refusals are the node's fault and not the
    /// caller's, so that another node may answer.
    pub fn are_valid(&self) -> bool {
        !matches!(self.origin, Origin::NoValidBundle)
    }

    pub fn root(&self) -> Option<&Identity> {
        self.root.as_ref()
    }

    pub fn policy(&self, name: &str) -> Option<&Policy> {
        self.policies.by_name.get(name).map(Arc::as_ref)
    }

    /// Every policy, in byte order of name.
    pub fn policies(&self) -> impl Iterator<Item = &Policy> {
        self.policies.by_name.values().map(Arc::as_ref)
    }

    /// Every policy's name, in byte order.
    pub fn policy_names(&self) -> impl Iterator<Item = &str> {
        self.policies().map(Policy::name)
    }

    pub fn policy_of(&self, identity: &Identity) -> Option<&Policy> {
        self.policies.by_identity.get(identity).map(Arc::as_ref)
    }

    /// Root and every identity that has a policy, in order.
    pub fn identities(&self) -> BTreeSet<Identity> {
        self.policies.by_identity.keys().copied().chain(self.root).collect()
    }

    /// The identities that have each label. An issued client's name counts as one.
    pub fn labels(&self) -> BTreeMap<&str, BTreeSet<Identity>> {
        let mut labels = BTreeMap::<&str, BTreeSet<_>>::new();
        for (identity, label) in self.policies().flat_map(|policy| &policy.source().labels) {
            labels.entry(label).or_default().extend(identity.parse::<Identity>());
        }
        for client in self.issued_clients() {
            for label in [&client.label, client.name.as_str()] {
                labels.entry(label).or_default().insert(client.identity);
            }
        }
        labels
    }

    /// Every policy's [warnings](Policy::warnings), each after the policy's name.
    pub fn warnings(&self) -> impl Iterator<Item = String> {
        self.policies().flat_map(|policy| {
            let warnings = policy.warnings().into_iter();
            warnings.map(move |warning| format!("policy {}: {warning}", policy.name()))
        })
    }

    /// The signed bundle that these rules come from.
    pub fn bundle(&self) -> Option<&Digest> {
        match &self.origin {
            Origin::Bundle { digest, .. } => Some(digest),
            Origin::NoValidBundle | Origin::Unsigned => None,
        }
    }

    /// Whether a deleted key version may be destroyed. A signed bundle must name it.
    pub fn may_purge(&self, version: &DeletedVersion) -> bool {
        match &self.origin {
            Origin::NoValidBundle => false,
            Origin::Unsigned => true,
            Origin::Bundle { keys, .. } => keys.may_purge(version),
        }
    }

    /// Whether the bundle refuses to have this key deleted, or any of its versions retired.
    pub fn protects(&self, key: &str) -> bool {
        self.key_rules(key).any(|rule| rule.protect)
    }

    /// How old the bundle lets this key's current version get.
    pub fn rotation_period(&self, key: &str) -> Option<Duration> {
        self.key_rules(key).filter_map(|rule| Some(rule.rotate_every?.duration())).min()
    }

    fn key_rules(&self, key: &str) -> impl Iterator<Item = &KeyRule> {
        let keys = match &self.origin {
            Origin::Bundle { keys, .. } => Some(keys.matching(key)),
            Origin::NoValidBundle | Origin::Unsigned => None,
        };
        keys.into_iter().flatten()
    }

    /// Marks these rules as a verified bundle's. Its root counts only if the node names it too.
    pub(crate) fn signed(
        &self,
        digest: Digest,
        manifest: &Manifest,
        configured_root: Option<Identity>,
    ) -> Self {
        Self {
            root: self.root.filter(|&root| configured_root == Some(root)),
            origin: Origin::Bundle {
                digest,
                keys: KeyRules::new(&manifest.keys, &manifest.purge).into(),
            },
            ..self.clone()
        }
    }

    fn decide(
        &self,
        identity: &Identity,
        operation: Operation,
        argument: &str,
    ) -> Result<(&str, Rates), &str> {
        if !self.are_valid() {
            Err(Self::NO_VALID_BUNDLE)
        } else if self.blocked.contains(identity) {
            Err(Self::BLOCKED)
        } else if self.root.as_ref() == Some(identity) {
            Ok(("root", Rates::default()))
        } else if matches!(operation.grant(), Grant::Open) {
            Ok((Self::OPEN_ROUTE, Rates::default()))
        } else {
            let policy = self.policy_of(identity).ok_or("no policy")?;
            Ok((policy.decide(operation, argument)?, policy.source().rate))
        }
    }
}

impl fmt::Debug for Rules {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.policy_names()).finish()
    }
}

impl Policies {
    fn add(&mut self, policy: Policy, root: Option<Identity>) -> Result<(), PolicyFault> {
        let policy = Arc::new(policy);
        for client in policy.issued().values() {
            if let Some(other) = self.by_identity.get(&client.identity) {
                let (name, other) = (client.name.as_str().into(), other.name().into());
                return Err(PolicyFault::IssuedTwice { name, other });
            }
            self.issued.entry(client.name.clone()).or_default().push(client.clone());
        }
        let keys = policy.source().identities.iter().filter_map(|text| text.parse().ok());
        for identity in keys.chain(policy.issued().keys().copied()) {
            if root == Some(identity) {
                return Err(PolicyFault::RootHasPolicy(identity));
            }
            if let Some(other) = self.by_identity.insert(identity, Arc::clone(&policy)) {
                let other = other.name().to_owned();
                return Err(PolicyFault::IdentityInTwoPolicies { identity, other });
            }
        }
        self.by_name.insert(policy.name().to_owned(), policy);
        PolicyFault::check_limit(self.by_identity.len(), MAX_IDENTITIES, "identities")?;
        PolicyFault::check_limit(self.by_name.len(), MAX_POLICIES, "policies")
    }
}

impl<'a> Permit<'a> {
    pub fn identity(&self) -> &Identity {
        &self.identity
    }

    pub fn operation(&self) -> Operation {
        self.request.operation()
    }

    /// The name or prefix that was authorised. It may still be invalid.
    pub fn argument(&self) -> &'a str {
        self.request.argument()
    }

    /// The limits that the caller's policy sets.
    pub fn rates(&self) -> Rates {
        self.rates
    }

    /// The deciding rule, for logs: `root`, `open route` or `POLICY: allow RULE`.
    pub fn rule(&self) -> &'a str {
        self.rule
    }
}

impl<'a> Refusal<'a> {
    /// The deciding rule, for logs: `POLICY: deny RULE`, `POLICY: no rule allows it`, `no policy`,
    /// or one of the constants of [`Rules`].
    pub fn rule(&self) -> &'a str {
        self.rule
    }
}
