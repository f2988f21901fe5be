//! One policy: as written, and compiled.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize};

use crate::fault::PolicyFault;
use crate::identity::Identity;
use crate::issued::{IssuedClient, IssuedSource};
use crate::operation::{Grant, Operation};
use crate::pattern::{Globs, Pattern, canonical_rule, check_denial};
use crate::rate::Rates;
use crate::text::{Quoted, is_plain_text, is_valid_name};

/// The most policies in one configuration or bundle.
pub const MAX_POLICIES: usize = 10_000;
/// The most identities in all policies together.
pub const MAX_IDENTITIES: usize = 50_000;
/// The most rules in one policy.
pub const MAX_RULES_PER_POLICY: usize = 5_000;
/// The most rules in all policies together.
pub const MAX_RULES: usize = 100_000;

/// A policy as people write it, in a configuration file or a bundle.
///
/// A misspelt or repeated key is an error, since it could be a `deny` that would go unenforced.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PolicySource {
    #[serde(deserialize_with = "null_as_empty")]
    pub allow: Vec<String>,
    #[serde(deserialize_with = "null_as_empty")]
    pub deny: Vec<String>,
    /// Hashes, or placeholders such as `_` that no client can have.
    #[serde(deserialize_with = "null_as_empty")]
    pub identities: Vec<String>,
    /// Clients named by their CA and a name, whatever their keys.
    #[serde(deserialize_with = "null_as_empty", skip_serializing_if = "Vec::is_empty")]
    pub issued: Vec<IssuedSource>,
    /// Whose each identity is.
    #[serde(deserialize_with = "null_as_empty", skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, String>,
    #[serde(deserialize_with = "null_as_empty", skip_serializing_if = "Rates::is_unset")]
    pub rate: Rates,
}

/// Something in a policy that is accepted but does nothing, and so is probably a mistake.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Warning {
    #[error("allow rule {} matches no route that it can grant", Quoted(.0))]
    AllowsNothing(String),
    #[error("{} is not 64 hexadecimal digits, so no client has this identity", Quoted(.0))]
    Placeholder(String),
}

/// A checked and compiled policy.
pub struct Policy {
    name: String,
    source: PolicySource,
    allow: Box<[Rule]>,
    deny: Box<[Rule]>,
    issued: BTreeMap<Identity, Arc<IssuedClient>>,
    /// The reason given when no rule matches.
    unmatched: Box<str>,
}

struct Rule {
    pattern: Pattern,
    /// How logs name this rule.
    reason: Box<str>,
}

impl PolicySource {
    /// The one spelling of this policy: trimmed, identities in lower case, sorted, without repeats.
    pub fn canonical(self) -> Self {
        let list = |items: &[String], spell: fn(&str) -> String| {
            let mut items: Vec<_> = items.iter().map(|item| spell(item)).collect();
            items.sort_unstable();
            items.dedup();
            items
        };
        let labels = self.labels.iter();
        let issued = BTreeSet::from_iter(self.issued.into_iter().map(IssuedSource::canonical));
        Self {
            allow: list(&self.allow, canonical_rule),
            deny: list(&self.deny, canonical_rule),
            identities: list(&self.identities, canonical_identity),
            issued: issued.into_iter().collect(),
            labels: labels
                .map(|(id, label)| (canonical_identity(id), label.trim().into()))
                .collect(),
            rate: self.rate,
        }
    }
}

impl PolicyFault {
    /// The offending text, by which a caller can find the line in a file.
    pub fn text(&self) -> Option<String> {
        match self {
            Self::Rule { rule: text, .. }
            | Self::Identity(text)
            | Self::ApiKey(text)
            | Self::Issued { name: text, .. }
            | Self::IssuedTwice { name: text, .. }
            | Self::LabelWithoutIdentity(text)
            | Self::Label(text) => Some(text.clone()),
            Self::IdentityInTwoPolicies { identity, .. } | Self::RootHasPolicy(identity) => {
                Some(identity.to_string())
            }
            Self::Name | Self::Limit { .. } => None,
        }
    }

    pub(crate) fn check_limit(count: usize, limit: usize, what: &'static str) -> Result<(), Self> {
        if count > limit { Err(Self::Limit { limit, what }) } else { Ok(()) }
    }
}

impl Warning {
    /// The text concerned, by which a caller can find the line in a file.
    pub fn text(&self) -> &str {
        let (Self::AllowsNothing(text) | Self::Placeholder(text)) = self;
        text
    }
}

impl Policy {
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The policy in its canonical spelling.
    pub fn source(&self) -> &PolicySource {
        &self.source
    }

    /// Whose identity this is, if the policy says.
    pub fn label(&self, identity: &Identity) -> Option<&str> {
        let of_issued = self.issued.get(identity).map(|client| &client.label);
        of_issued.or_else(|| self.source.labels.get(&identity.to_string())).map(String::as_str)
    }

    /// Its clients that are named by their issuer, by their identities.
    pub fn issued(&self) -> &BTreeMap<Identity, Arc<IssuedClient>> {
        &self.issued
    }

    /// The allow rules and identities that can have no effect.
    pub fn warnings(&self) -> Vec<Warning> {
        let is_idle =
            |rule: &Rule| Operation::ALL.iter().all(|&op| rule.pattern.scope(op).is_none());
        let idle = self.allow.iter().zip(&self.source.allow).filter(|(rule, _)| is_idle(rule));
        let mut warnings =
            Vec::from_iter(idle.map(|(_, text)| Warning::AllowsNothing(text.clone())));
        let placeholders =
            self.source.identities.iter().filter(|id| id.parse::<Identity>().is_err());
        warnings.extend(placeholders.cloned().map(Warning::Placeholder));
        warnings
    }

    pub(crate) fn new(
        name: &str,
        source: PolicySource,
        globs: &mut Globs,
    ) -> Result<Self, PolicyFault> {
        if !is_valid_name(name) {
            return Err(PolicyFault::Name);
        }
        let source = source.canonical();
        let count = source.allow.len() + source.deny.len();
        PolicyFault::check_limit(count, MAX_RULES_PER_POLICY, "rules in one policy")?;
        check_identities(&source)?;
        let mut issued = BTreeMap::new();
        for entry in &source.issued {
            let client = IssuedClient::new(entry)?;
            if issued.insert(client.identity, Arc::new(client)).is_some() {
                let (name, other) = (entry.name.clone(), name.to_owned());
                return Err(PolicyFault::IssuedTwice { name, other });
            }
        }

        let mut compile = |verb: &str, rules: &[String]| -> Result<Box<[Rule]>, PolicyFault> {
            let compile_one = |rule: &String| match Pattern::new(rule, globs) {
                Ok(pattern) => {
                    Ok(Rule { pattern, reason: format!("{name}: {verb} {rule}").into() })
                }
                Err(fault) => Err(PolicyFault::Rule { rule: rule.clone(), fault }),
            };
            rules.iter().map(compile_one).collect()
        };
        let deny = compile("deny", &source.deny)?;
        for rule in &source.deny {
            check_denial(rule).map_err(|fault| PolicyFault::Rule { rule: rule.clone(), fault })?;
        }
        let mut allow = compile("allow", &source.allow)?;
        for (rule, text) in allow.iter_mut().zip(&source.allow) {
            rule.pattern.retain_routes(|operation| match operation.grant() {
                Grant::Open | Grant::Matching => true,
                Grant::SpelledOut => text.starts_with(operation.path().trim_end_matches('/')),
                Grant::As(_) => false,
            });
        }
        let unmatched = format!("{name}: no rule allows it").into();
        Ok(Self { name: name.to_owned(), source, allow, deny, issued, unmatched })
    }

    /// The allow rules, and the deny rules.
    pub(crate) fn patterns(&self) -> [impl Iterator<Item = &Pattern>; 2] {
        [&self.allow, &self.deny].map(|rules| rules.iter().map(|rule| &rule.pattern))
    }

    /// The deciding rule: `Ok` if it allows, `Err` if it refuses.
    pub(crate) fn decide(&self, operation: Operation, argument: &str) -> Result<&str, &str> {
        let judged_as = operation.judged_as();
        let own_path = (judged_as != [operation]).then_some(&operation);
        for &operation in judged_as.iter().chain(own_path) {
            if let Some(reason) = first_match(&self.deny, operation, argument) {
                return Err(reason);
            }
        }
        let mut deciding = None;
        for &operation in judged_as {
            let reason = first_match(&self.allow, operation, argument)
                .or_else(|| self.lists_some_keys(operation, argument));
            deciding.get_or_insert(reason.ok_or(&*self.unmatched)?);
        }
        deciding.ok_or(&self.unmatched)
    }

    /// Whoever may list some keys may ask for all, and is shown only those.
    fn lists_some_keys(&self, operation: Operation, argument: &str) -> Option<&str> {
        let asks_for_all = operation == Operation::KeyList && matches!(argument, "" | "*");
        let mut rules = self.allow.iter().filter(|_| asks_for_all);
        rules.find(|rule| rule.pattern.scope(operation).is_some()).map(|rule| &*rule.reason)
    }
}

fn first_match<'a>(rules: &'a [Rule], operation: Operation, argument: &str) -> Option<&'a str> {
    rules.iter().find(|rule| rule.pattern.matches(operation, argument)).map(|rule| &*rule.reason)
}

fn check_identities(source: &PolicySource) -> Result<(), PolicyFault> {
    if let Some(text) = source.identities.iter().find(|text| !is_valid_name(text) && *text != "_") {
        let fault = if text.contains("kes:") { PolicyFault::ApiKey } else { PolicyFault::Identity };
        return Err(fault(text.clone()));
    }
    for (identity, label) in &source.labels {
        if source.identities.binary_search(identity).is_err() {
            return Err(PolicyFault::LabelWithoutIdentity(identity.clone()));
        }
        if !is_plain_text(label) {
            return Err(PolicyFault::Label(label.clone()));
        }
    }
    Ok(())
}

fn canonical_identity(text: &str) -> String {
    let text = text.trim();
    if text.parse::<Identity>().is_ok() { text.to_ascii_lowercase() } else { text.to_owned() }
}

/// In YAML, a key with nothing under it is null.
fn null_as_empty<'de, D, T>(deserializer: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: Deserialize<'de> + Default,
{
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}
