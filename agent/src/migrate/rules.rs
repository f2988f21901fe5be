//! Rewriting a KES policy so that it grants nobody more under kesbox than it did under KES.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use kesbox_policy::{
    Identity, Operation, PolicyError, PolicyFault, PolicySource, Quoted, Request, Rules,
    access_gained,
};

use super::kes_config;

const PROBE: &str = "probe";
const HOLDER: Identity = Identity::from_bytes([0; 32]);

/// How the KES release being replaced matches rules.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Matching {
    /// From 2023-10-24: a final `*` is any text, and nothing else is a wildcard.
    Prefix,
    /// Before that: a shell glob, in which no wildcard crosses a `/`.
    Glob,
}

/// Returns the equivalent policy, and adds a note for each rule or identity whose effect differs.
pub fn translate(
    name: &str,
    policy: &kes_config::Policy,
    matching: Matching,
    notes: &mut Vec<String>,
) -> Result<PolicySource> {
    let mut source = PolicySource::default();
    let mut note = |subject: &str, text: &str, what: &str| {
        notes.push(format!("policy {}: {subject} {} {what}", Quoted(name), Quoted(text)));
    };

    for rule in policy.allow.iter().filter(|rule| !rule.is_empty()) {
        match difference(rule, matching) {
            Ok(None) => source.allow.push(rule.clone()),
            Ok(Some(Difference::WasInert(why))) => {
                let what = format!("is left out: it grants nothing in KES ({why}), and would here");
                note("allow", rule, &what);
            }
            Ok(Some(Difference::ReachesDeeper { before })) => {
                let what = format!("becomes {before:?}: here a final * also matches across /");
                note("allow", rule, &what);
                source.allow.extend(before.into_iter().map(String::from));
            }
            Err(error) => note("allow", rule, &format!("is left out: {}", error.fault)),
        }
    }
    for rule in policy.deny.iter().filter(|rule| !rule.is_empty()) {
        let difference = difference(rule, matching);
        if let Some(fault) = weakness(rule) {
            let is_idle = matches!(difference, Ok(Some(Difference::WasInert(_))))
                || access_gained(None, probe(rule)?.policy(PROBE)).is_empty();
            ensure!(is_idle, "policy {}: deny {fault}; mend or remove it", Quoted(name));
            note(
                "deny",
                rule,
                &format!("is left out: it refuses nothing in KES, and here {fault}"),
            );
            continue;
        }
        match difference {
            Ok(None) => {}
            Ok(Some(Difference::WasInert(why))) => {
                note("deny", rule, &format!("is now enforced: it refuses nothing in KES ({why})"));
            }
            Ok(Some(Difference::ReachesDeeper { .. })) => {
                note("deny", rule, "refuses more: here a final * also matches across /");
            }
            Err(error) => bail!("policy {}: deny {}; mend or remove it", Quoted(name), error.fault),
        }
        source.deny.push(rule.clone());
    }
    for identity in policy.identities.iter().filter_map(kes_config::Text::get) {
        if is_respelt_hash(identity) {
            let what =
                "is left out: it matches no client in KES (capitals or spaces), and would here";
            note("identity", identity, what);
        } else {
            source.identities.push(identity.to_owned());
        }
    }
    Ok(source)
}

/// Whether kesbox reads this as an identity where KES, which compares text, does not.
pub fn is_respelt_hash(text: &str) -> bool {
    text.trim().parse::<Identity>().is_ok_and(|identity| identity.to_string() != text)
}

enum Difference {
    /// KES matched no request with the rule, for this reason.
    WasInert(&'static str),
    /// KES matched only these paths.
    ReachesDeeper { before: Vec<&'static str> },
}

/// Why a well-formed deny rule would be refused here.
fn weakness(rule: &str) -> Option<PolicyFault> {
    let source = PolicySource { deny: vec![rule.into()], ..<_>::default() };
    let rules = Rules::new(None, BTreeMap::from([(PROBE.into(), source)])).ok()?;
    rules.check_denials().err().map(|error| error.fault)
}

/// Rules that allow [`HOLDER`] what this one rule matches.
fn probe(rule: &str) -> Result<Rules, PolicyError> {
    let (allow, identities) = (vec![rule.into()], vec![HOLDER.to_string()]);
    let source = PolicySource { allow, identities, ..<_>::default() };
    Rules::new(None, BTreeMap::from([(PROBE.into(), source)]))
}

fn difference(rule: &str, matching: Matching) -> Result<Option<Difference>, PolicyError> {
    let rules = probe(rule)?;
    let is_respelt = rules.policies().any(|policy| policy.source().allow != [rule]);

    let stem = rule.strip_suffix('*').unwrap_or(rule);
    let names_our_route = |operation: &Operation| {
        operation.must_be_spelled_out() && rule.starts_with(operation.path().trim_end_matches('/'))
    };
    let inert = if is_respelt {
        Some("it has stray spaces or capitals")
    } else if Operation::ALL.iter().any(names_our_route) {
        Some("KES has no such route")
    } else if matching == Matching::Prefix && stem.contains(['*', '?', '[', '{']) {
        Some("only a final * is a wildcard there")
    } else if stem.contains('{') || stem.contains("[!") {
        Some("{…} and [!…] are not wildcards there")
    } else {
        None
    };
    if inert.is_some() || matching == Matching::Prefix {
        return Ok(inert.map(Difference::WasInert));
    }

    let depth = |path: &str| path.matches('/').count();
    let is_reached = |operation: &Operation| {
        let path =
            format!("{}{}", operation.path(), if operation.takes_argument() { "k" } else { "" });
        Request::parse(&path).is_some_and(|request| rules.check(&HOLDER, &request).is_ok())
    };
    let reached = Operation::ALL.into_iter().filter(is_ruled_by_kes).filter(is_reached);
    let (deeper, before): (Vec<_>, _) =
        reached.map(Operation::path).partition(|path| depth(path) > depth(rule));
    Ok((!deeper.is_empty()).then_some(Difference::ReachesDeeper { before }))
}

/// The operations that KES has, and that both servers put to a policy under their own path.
fn is_ruled_by_kes(operation: &Operation) -> bool {
    use Operation::*;
    !operation.must_be_spelled_out()
        && !matches!(
            operation,
            KeyBulkGenerate | KeyBulkDecrypt | KeyRewrap | Version | IdentitySelf
        )
}
