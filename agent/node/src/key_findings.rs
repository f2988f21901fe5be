//! Which keys are scheduled to rotate, and which names have been reused.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use kesbox_keystore::{KeyError, KeyInfo, VersionInfo};
use kesbox_policy::Rules;

use crate::status::KeysStatus;

/// How late a rotation may be before its key counts as overdue.
const GRACE: SignedDuration = SignedDuration::from_secs(10);
const MOST_NAMES_SHOWN: usize = 20;

#[derive(Default)]
pub(crate) struct KeyFindings {
    /// When each scheduled key is to rotate next.
    due: BTreeMap<String, Timestamp>,
    /// For each reused name, the deleted versions of its earlier key.
    displaced: BTreeMap<String, Vec<u32>>,
}

impl KeyFindings {
    pub fn status(&self) -> KeysStatus {
        let (late, reused) =
            (Timestamp::now() - GRACE, self.displaced.iter().take(MOST_NAMES_SHOWN));
        KeysStatus {
            overdue_count: self.due_by(late).count() as u64,
            overdue: self.due_by(late).take(MOST_NAMES_SHOWN).cloned().collect(),
            reused_count: self.displaced.len() as u64,
            reused: reused.map(|(name, versions)| (name.clone(), versions.clone())).collect(),
        }
    }

    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.due.keys().chain(self.displaced.keys())
    }

    pub fn due_by(&self, time: Timestamp) -> impl Iterator<Item = &String> {
        self.due.iter().filter(move |(_, due)| **due <= time).map(|(name, _)| name)
    }

    pub fn note(&mut self, rules: &Rules, name: &str, key: Result<KeyInfo, KeyError>) {
        let (due, displaced) = match key {
            Ok(key) => (due_at(rules, name, &key.current), key.displaced),
            Err(KeyError::NotFound) => (None, Vec::new()),
            // A record that cannot be read cannot be shown to be on schedule.
            Err(_) => (rules.rotation_period(name).map(|_| Timestamp::UNIX_EPOCH), Vec::new()),
        };
        if !displaced.is_empty() && !self.displaced.contains_key(name) {
            tracing::warn!("{}", KeysStatus::reuse(name, &displaced));
        }
        set(&mut self.due, name, due);
        set(&mut self.displaced, name, Some(displaced).filter(|versions| !versions.is_empty()));
    }
}

/// A version with no date is from an old KES, and so is due at once.
pub(crate) fn due_at(rules: &Rules, name: &str, current: &VersionInfo) -> Option<Timestamp> {
    let period = rules.rotation_period(name)?;
    current.created_at.map_or(Some(Timestamp::UNIX_EPOCH), |made| made.checked_add(period).ok())
}

fn set<T>(map: &mut BTreeMap<String, T>, name: &str, value: Option<T>) {
    match value {
        Some(value) => map.insert(name.to_owned(), value),
        None => map.remove(name),
    };
}
