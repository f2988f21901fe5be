//! What a manifest says about keys: which rotate, which are protected, and which may be destroyed.

use std::collections::BTreeSet;
use std::fmt;
use std::num::NonZeroU32;
use std::time::Duration;

use globset::{Glob, GlobBuilder, GlobMatcher};
use serde::{Deserialize, Serialize};

use crate::alternative::Alternative;
use crate::text::{Quoted, is_valid_name};

/// Each pattern becomes an automaton.
const MOST_KEY_RULES: usize = 256;
const LONGEST_PATTERN: usize = 256;
const UNITS: [(char, u64); 4] = [('s', 1), ('m', 60), ('h', 3600), ('d', 86_400)];

/// Where several match a name, the shortest period holds, and any one of them protects it.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct KeyRule {
    #[serde(rename = "match")]
    pub pattern: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rotate_every: Option<Period>,
    /// Refuses delete and retire, to root as well.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub protect: bool,
}

/// It is written like `90d`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Period {
    /// An index into [`UNITS`].
    unit: u8,
    count: NonZeroU32,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(
    untagged,
    expecting = "`key`, `version` and `deletion`, as `key rm` and `key retire` print them"
)]
pub enum Purge {
    Version(DeletedVersion),
    /// A version's ID alone, as in earlier bundles. It could be a live key's, so it permits nothing.
    Bare(String),
}

/// A deletion gets its random ID when it happens. So no live version can be named, and a version
/// that is restored and deleted again is not the one that was signed for.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DeletedVersion {
    pub key: String,
    pub version: u32,
    pub deletion: String,
}

/// A manifest's `keys` and `purge`, ready to be asked.
pub(crate) struct KeyRules {
    rules: Vec<(GlobMatcher, KeyRule)>,
    purge: BTreeSet<Purge>,
}

impl KeyRule {
    pub(super) fn check_all(rules: &BTreeSet<Self>) -> Result<(), String> {
        if rules.len() > MOST_KEY_RULES {
            return Err(format!("is over the limit of {MOST_KEY_RULES} entries"));
        }
        rules.iter().try_for_each(|rule| rule.glob().map(drop))
    }

    /// A pattern, or an alternative in it, that no name can match would protect nothing, in silence.
    fn glob(&self) -> Result<Glob, String> {
        let refusal = |why: &str| format!("match {} {why}", Quoted(&self.pattern));
        let is_sound = || {
            let alternatives = Alternative::all_of(&self.pattern);
            alternatives.is_ok_and(|all| all.iter().all(Alternative::matches_some_name))
        };
        if self.pattern.len() > LONGEST_PATTERN || !is_sound() {
            return Err(refusal("must be a key's name, or a glob of names such as minio-*"));
        }
        let glob = GlobBuilder::new(&self.pattern).empty_alternates(true).build();
        glob.map_err(|error| refusal(&format!("is a malformed glob: {}", error.kind())))
    }
}

impl Purge {
    pub(super) fn check(&self) -> Result<(), String> {
        let Self::Version(DeletedVersion { key, version, deletion }) = self else { return Ok(()) };
        let is_digit = |c| matches!(c, b'0'..=b'9' | b'a'..=b'f');
        let is_id = deletion.len() == 32 && deletion.bytes().all(is_digit);
        (is_valid_name(key) && *version > 0 && is_id).then_some(()).ok_or_else(|| {
            format!(
                "the entry for key {} is not as `key rm` or `key retire` prints it",
                Quoted(key)
            )
        })
    }
}

impl KeyRules {
    pub(crate) fn new(rules: &BTreeSet<KeyRule>, purge: &BTreeSet<Purge>) -> Self {
        let compile = |rule: &KeyRule| {
            let glob = rule.glob().expect("a manifest is checked when it is parsed");
            (glob.compile_matcher(), rule.clone())
        };
        Self { rules: rules.iter().map(compile).collect(), purge: purge.clone() }
    }

    pub(crate) fn matching(&self, name: &str) -> impl Iterator<Item = &KeyRule> {
        self.rules.iter().filter(move |(glob, _)| glob.is_match(name)).map(|(_, rule)| rule)
    }

    pub(crate) fn may_purge(&self, version: &DeletedVersion) -> bool {
        self.purge.contains(&Purge::Version(version.clone()))
    }
}

impl Period {
    pub fn duration(self) -> Duration {
        Duration::from_secs(u64::from(self.count.get()) * UNITS[usize::from(self.unit)].1)
    }
}

impl TryFrom<String> for Period {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let parsed = UNITS.iter().zip(0..).find_map(|((letter, _), unit)| {
            Some(Self { unit, count: text.trim().strip_suffix(*letter)?.parse().ok()? })
        });
        parsed.ok_or_else(|| {
            let form = "a whole number above 0 and s, m, h or d, such as 90d";
            format!("{} is not a period; write {form}", Quoted(&text))
        })
    }
}

impl From<Period> for String {
    fn from(period: Period) -> Self {
        period.to_string()
    }
}

impl fmt::Display for Period {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.count, UNITS[usize::from(self.unit)].0)
    }
}

impl fmt::Display for KeyRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let effect = match (self.rotate_every, self.protect) {
            (Some(period), true) => {
                format!("rotate every {period}, and cannot be deleted or retired")
            }
            (Some(period), false) => format!("rotate every {period}"),
            (None, true) => "cannot be deleted or retired".into(),
            (None, false) => "have no schedule and no protection from this entry".into(),
        };
        write!(f, "keys that match {} {effect}", self.pattern)
    }
}

impl fmt::Display for DeletedVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "version {} of key {} (deletion {})", self.version, self.key, self.deletion)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_that_can_match_no_name_is_refused() {
        let glob = |pattern: &str| {
            KeyRule { pattern: pattern.into(), rotate_every: None, protect: true }.glob()
        };
        for sound in ["*", "minio-default", "minio-*", "{a,b}-[!x]?"] {
            glob(sound).unwrap();
        }
        for hollow in [
            "",
            "/v1/key/delete/a",
            "a, b",
            "a,b",
            "{a, b}",
            "{a",
            "a}",
            "a.*",
            "-a",
            "{a,b-}",
            "é*",
            "{name}",
        ] {
            assert!(glob(hollow).is_err(), "{hollow}");
        }
    }

    #[test]
    fn a_period_needs_its_unit() {
        assert_eq!(Period::try_from("90d".to_owned()).unwrap().duration().as_secs(), 7_776_000);
        for text in ["90", "0d", "-1d", "1.5d", "3M", "d", "1h30m", "9999999999d"] {
            assert!(Period::try_from(text.to_owned()).is_err(), "{text}");
        }
    }
}
