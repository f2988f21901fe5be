//! Rules, request paths, and the comparison of two policies.
//!
//! Each line is `allow RULE`, `deny RULE` or `name NAME`. With `-` before it a rule is only in the
//! old policy, and with `+` only in the new one.

use globset::{GlobBuilder, GlobMatcher};
use kesbox_policy::{
    Access, Identity, Operation, Policy, PolicyFault, PolicySource, Request, RuleFault, Rules,
    access_gained, is_valid_name,
};

use crate::support::accepted;

const CALLER: Identity = Identity::from_bytes([1; 32]);
const STRANGER: Identity = Identity::from_bytes([2; 32]);

pub fn check(input: &[u8]) -> bool {
    let text = String::from_utf8_lossy(input);
    let lines = Vec::from_iter(text.split('\n').take(16));
    let (Some(old), Some(new)) = (compile(&lines, '-'), compile(&lines, '+')) else { return false };
    let policy = new.policy_of(&CALLER).unwrap();
    assert_eq!(&policy.source().clone().canonical(), policy.source());

    let (reference, gains) = (Reference::of(&new, policy), Gains::between(&old, &new));
    let names = lines.iter().filter_map(|line| line.strip_prefix("name "));
    let paths = names.chain(["k"]).flat_map(|name| {
        Operation::ALL.map(|operation| path_of(operation, name)).into_iter().chain([name.into()])
    });
    for path in paths {
        let Some(request) = Request::parse(&path) else { continue };
        let (operation, name) = (request.operation(), request.argument());
        assert_eq!(request.path(), path_of(operation, name));
        assert!(request.path() == path || request.path() == format!("{path}/"));

        let is_allowed = new.check(&CALLER, &request).is_ok();
        let is_filtered = is_allowed && operation == Operation::KeyList && matches!(name, "" | "*");
        assert!(is_filtered || is_allowed == reference.allows(operation, name), "{path}");
        assert_eq!(new.check(&STRANGER, &request).is_ok(), is_open(operation), "{path}");
        if is_valid_name(name) || !operation.takes_argument() {
            let is_idle = reference.idle_denials.iter().any(|rule| rule.matches(&path));
            let is_on_nobody =
                path.starts_with("/v1/identity/") && request.argument_as_identity().is_none();
            let is_exempt = is_open(operation) || operation == Operation::KeyListDeleted;
            assert!(!is_idle || is_exempt || is_on_nobody, "{path}");
            let is_gained = is_allowed && old.check(&CALLER, &request).is_err();
            assert!(!is_gained || gains.show(operation, name), "the review hides {path}");
        }
    }
    true
}

fn compile(lines: &[&str], own_sign: char) -> Option<Rules> {
    let rules = |verb| {
        let lines = lines.iter().map(|line| line.strip_prefix(own_sign).unwrap_or(line));
        lines.filter_map(|line| line.strip_prefix(verb)).map(String::from).collect()
    };
    let (allow, deny, identities) = (rules("allow "), rules("deny "), vec![CALLER.to_string()]);
    let source = PolicySource { allow, deny, identities, ..PolicySource::default() };
    accepted(Rules::new(None, [("policy".into(), source)].into()))
}

fn path_of(operation: Operation, name: &str) -> String {
    format!("{}{}", operation.path(), if operation.takes_argument() { name } else { "" })
}

fn is_open(operation: Operation) -> bool {
    matches!(operation, Operation::Version | Operation::IdentitySelf)
}

/// The manual's meaning of a policy, worked out afresh from the whole path of each request.
struct Reference {
    allow: Vec<Rule>,
    deny: Vec<Rule>,
    /// The rules that are said to forbid nothing.
    idle_denials: Vec<Rule>,
}

impl Reference {
    fn of(rules: &Rules, policy: &Policy) -> Self {
        let compile = |rules: &[String]| rules.iter().map(|rule| Rule::new(rule)).collect();
        let idle = rules.weak_denials().filter_map(|error| match error.fault {
            PolicyFault::Rule { rule, fault: RuleFault::DeniesNothing } => Some(Rule::new(&rule)),
            _ => None,
        });
        Self {
            allow: compile(&policy.source().allow),
            deny: compile(&policy.source().deny),
            idle_denials: idle.collect(),
        }
    }

    fn allows(&self, operation: Operation, name: &str) -> bool {
        let is_denied = |one| self.deny.iter().any(|rule| rule.matches(&path_of(one, name)));
        let is_granted = |one: Operation| {
            let start =
                if one.must_be_spelled_out() { one.path().trim_end_matches('/') } else { "" };
            let mut rules = self.allow.iter().filter(|rule| rule.text.starts_with(start));
            rules.any(|rule| rule.matches(&path_of(one, name)))
        };
        is_open(operation)
            || !is_denied(operation)
                && operation.judged_as().iter().all(|&one| !is_denied(one) && is_granted(one))
    }
}

struct Rule {
    text: String,
    segments: Vec<(String, Option<GlobMatcher>)>,
}

impl Rule {
    fn new(text: &str) -> Self {
        let segment = |text: &str| {
            let glob = || GlobBuilder::new(text).empty_alternates(true).build().unwrap();
            (text.into(), text.contains(['*', '?', '[', '{']).then(|| glob().compile_matcher()))
        };
        Self { text: text.into(), segments: text.split('/').map(segment).collect() }
    }

    fn matches(&self, path: &str) -> bool {
        let mut parts = path.split('/');
        let is_prefix = self.segments.iter().all(|(text, glob)| {
            parts
                .next()
                .is_some_and(|part| glob.as_ref().map_or(part == text, |g| g.is_match(part)))
        });
        is_prefix && (self.text.ends_with('*') || parts.next().is_none())
    }
}

/// What the review shows: operations, the names they are gained on, and the exceptions.
struct Gains(Vec<(Vec<Operation>, Rule, Vec<Rule>)>);

impl Gains {
    fn between(old: &Rules, new: &Rules) -> Self {
        let compile = |Access { operations, names, except }| {
            let except = except.iter().map(|names: &String| Rule::new(names)).collect();
            (operations, Rule::new(names.as_deref().unwrap_or("*")), except)
        };
        let gains = access_gained(old.policy_of(&CALLER), new.policy_of(&CALLER));
        Self(gains.into_iter().map(compile).collect())
    }

    fn show(&self, operation: Operation, name: &str) -> bool {
        self.0.iter().any(|(operations, names, except)| {
            operations.iter().any(|one| *one == operation || operation.judged_as().contains(one))
                && names.matches(name)
                && !except.iter().any(|names| names.matches(name))
        })
    }
}
