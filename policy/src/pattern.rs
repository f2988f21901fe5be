//! One rule: a glob over request paths.
//!
//! A final `*` matches any rest of the path. Every other wildcard stays within one segment. The
//! route's part of the match is worked out once, so a request only compares its argument.

use std::sync::{Arc, LazyLock};

use foldhash::HashMap;
use globset::{GlobBuilder, GlobMatcher};

use crate::fault::{MAX_RULE_LENGTH, MAX_WILDCARD_SEGMENTS, RuleFault};
use crate::operation::Operation;
use crate::text::{is_name_prefix, is_valid_name};

const WILDCARDS: [char; 6] = ['*', '?', '[', ']', '{', '}'];

pub(crate) struct Pattern {
    segments: Box<[Segment]>,
    /// Whether the rule ends in `*`.
    open_ended: bool,
    /// The operations whose route the rule can match.
    routes: u64,
}

/// What stands between two slashes of a rule.
pub(crate) enum Segment {
    Exact(Box<str>),
    /// Plain text and a final `*`, which is kept.
    Prefix(Box<str>),
    Glob(Arc<GlobMatcher>),
}

/// Compiled wildcard segments, shared among all the rules of one set of policies.
#[derive(Default)]
pub(crate) struct Globs(HashMap<String, Arc<GlobMatcher>>);

/// The one spelling of a rule. Stray spaces or an identity in capitals would otherwise make a deny
/// rule match nothing.
pub(crate) fn canonical_rule(rule: &str) -> String {
    let rule = rule.trim();
    if rule.starts_with("/v1/identity/") { rule.to_ascii_lowercase() } else { rule.to_owned() }
}

/// Refuses a deny rule that looks like a list, a variable or a regular expression. Taken as a glob
/// it would match nothing, and so leave open what it was meant to close.
pub(crate) fn check_denial(rule: &str) -> Result<(), RuleFault> {
    let mut depth = 0;
    for c in rule.chars() {
        match c {
            '[' | '{' => depth += 1,
            ']' | '}' => depth -= 1,
            '/' | '*' | '?' | '_' | '-' => {}
            _ if depth > 0 || c.is_ascii_alphanumeric() => {}
            _ => return Err(RuleFault::Character(c)),
        }
    }
    Ok(())
}

impl Pattern {
    /// Compiles a rule in its canonical spelling.
    pub(crate) fn new(rule: &str, globs: &mut Globs) -> Result<Self, RuleFault> {
        if rule.len() > MAX_RULE_LENGTH {
            return Err(RuleFault::TooLong);
        }
        if let Some(stray) = rule.chars().find(|c| !c.is_ascii_graphic() || *c == '\\') {
            return Err(RuleFault::Character(stray));
        }
        if !rule.starts_with(['/', '*']) {
            return Err(RuleFault::Start);
        }
        if rule.contains("**") {
            return Err(RuleFault::DoubleStar);
        }
        let segments =
            rule.split('/').map(|text| Segment::new(text, globs)).collect::<Result<_, _>>()?;
        let mut pattern = Self { segments, open_ended: rule.ends_with('*'), routes: 0 };
        pattern.routes = pattern.routes_where(|operation| pattern.reaches(operation));
        Ok(pattern)
    }

    /// Makes the rule match only those of its routes that `keep` accepts.
    pub(crate) fn retain_routes(&mut self, keep: impl Fn(Operation) -> bool) {
        self.routes &= self.routes_where(keep);
    }

    /// Whether it matches some of these routes, and no other.
    pub(crate) fn is_only_for(&self, operations: &[Operation]) -> bool {
        self.routes != 0 && self.routes & self.routes_where(|it| !operations.contains(&it)) == 0
    }

    /// Whether the rule matches the operation's path followed by `argument`.
    #[inline]
    pub(crate) fn matches(&self, operation: Operation, argument: &str) -> bool {
        self.routes & operation.bit() != 0
            && self.matches_segments(self.argument_segments(operation), argument)
    }

    /// The arguments with which the rule matches this operation, unless the server would accept
    /// none of them.
    pub(crate) fn scope(&self, operation: Operation) -> Option<&Segment> {
        static EVERY_NAME: LazyLock<Segment> = LazyLock::new(|| Segment::Prefix("*".into()));
        let scope = match self.argument_segments(operation) {
            _ if self.routes & operation.bit() == 0 => return None,
            [] => &EVERY_NAME,
            [only] => only,
            _ => return None,
        };
        let is_usable = match scope {
            Segment::Exact(name) if !operation.is_listing() => is_valid_name(name),
            _ => is_name_prefix(scope.stem()),
        };
        is_usable.then_some(scope)
    }

    /// The part of the rule that an argument must match; empty if every argument does.
    fn argument_segments(&self, operation: Operation) -> &[Segment] {
        self.segments.get(ARGUMENT_POSITION[operation as usize]..).unwrap_or_default()
    }

    fn routes_where(&self, keep: impl Fn(Operation) -> bool) -> u64 {
        Operation::ALL.into_iter().filter(|&operation| keep(operation)).map(Operation::bit).sum()
    }

    fn reaches(&self, operation: Operation) -> bool {
        if self.argument_segments(operation).is_empty() {
            return self.matches_segments(&self.segments, operation.path());
        }
        let route = operation.path().split_terminator('/');
        route.zip(&self.segments).all(|(text, segment)| segment.matches(text))
    }

    fn matches_segments(&self, segments: &[Segment], mut rest: &str) -> bool {
        let Some((last, leading)) = segments.split_last() else { return true };
        for segment in leading {
            match rest.split_once('/') {
                Some((text, after)) if segment.matches(text) => rest = after,
                _ => return false,
            }
        }
        match last {
            Segment::Glob(_) if self.open_ended => {
                last.matches(rest.split_once('/').map_or(rest, |(text, _)| text))
            }
            _ => last.matches(rest),
        }
    }
}

/// For each operation, which segment of a path is the argument's first.
const ARGUMENT_POSITION: [usize; Operation::ALL.len()] = {
    let mut positions = [usize::MAX; Operation::ALL.len()];
    let mut index = 0;
    while index < positions.len() {
        if Operation::ALL[index].takes_argument() {
            let mut path = Operation::ALL[index].path().as_bytes();
            positions[index] = 0;
            while let [byte, rest @ ..] = path {
                positions[index] += (*byte == b'/') as usize;
                path = rest;
            }
        }
        index += 1;
    }
    positions
};

impl Segment {
    fn new(text: &str, globs: &mut Globs) -> Result<Self, RuleFault> {
        let stem = text.strip_suffix('*').unwrap_or(text);
        if stem.contains(WILDCARDS) {
            globs.compile(text).map(Self::Glob)
        } else if stem.len() < text.len() {
            Ok(Self::Prefix(text.into()))
        } else {
            Ok(Self::Exact(text.into()))
        }
    }

    pub(crate) fn text(&self) -> &str {
        match self {
            Self::Exact(text) | Self::Prefix(text) => text,
            Self::Glob(glob) => glob.glob().glob(),
        }
    }

    /// What comes before the first wildcard, and so begins every match.
    pub(crate) fn stem(&self) -> &str {
        self.text().split(WILDCARDS).next().unwrap_or_default()
    }

    pub(crate) fn matches(&self, text: &str) -> bool {
        match self {
            Self::Exact(exact) => **exact == *text,
            Self::Prefix(prefix) => text.starts_with(&prefix[..prefix.len() - 1]),
            Self::Glob(glob) => glob.is_match(text),
        }
    }
}

impl Globs {
    fn compile(&mut self, text: &str) -> Result<Arc<GlobMatcher>, RuleFault> {
        if let Some(known) = self.0.get(text) {
            return Ok(Arc::clone(known));
        }
        if self.0.len() == MAX_WILDCARD_SEGMENTS {
            return Err(RuleFault::TooManyWildcards);
        }
        let glob = GlobBuilder::new(text)
            .literal_separator(true)
            .empty_alternates(true)
            .build()
            .map_err(|error| RuleFault::Glob(error.kind().to_string()))?;
        let matcher = Arc::new(glob.compile_matcher());
        self.0.insert(text.to_owned(), Arc::clone(&matcher));
        Ok(matcher)
    }
}
