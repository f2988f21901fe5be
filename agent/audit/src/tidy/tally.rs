//! Counting requests by identity, operation, key, version, bundle, status and hour.
//!
//! Counts are never pruned, so what a client can add to them is bounded for each hour. Its first use
//! of a key always has a row. Names that it makes up, and rows that a long flood repeats from one
//! pruning to the next, are rationed; past that, its requests are counted by operation alone.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::hash::{BuildHasher, RandomState};

use anyhow::Result;
use kesbox_policy::Request;
use serde::Serialize;

use crate::format::event;
use crate::format::remnant::Digests;
use crate::read::entry::Entry;

/// For each identity and hour: rows that name something other than a key that was used.
const OTHER_NAMES: u32 = 100;
/// For each identity and hour: rows for a use that an earlier row has recorded.
const REPEATS: u32 = 20_000;
/// Beyond this many uses in an hour, every use is taken for a first one.
const REMEMBERED_USES: usize = 1 << 20;
/// Requests are logged as they end, so those of two hours mix where one follows the other.
const REMEMBERED_HOURS: usize = 3;
/// `2027-01-02T15`
const HOUR_LENGTH: usize = 13;

#[derive(Default)]
pub struct Tally {
    rows: HashMap<Vec<u8>, Row>,
    name: Vec<u8>,
    hours: BTreeMap<String, Hour>,
    hasher: RandomState,
}

#[derive(Default)]
struct Hour {
    uses: HashSet<u64>,
    spent: HashMap<Option<String>, Spent>,
}

#[derive(Default)]
struct Spent {
    other_names: u32,
    repeats: u32,
}

#[derive(Serialize)]
struct Row {
    time: String,
    event: &'static str,
    identity: Option<String>,
    #[serde(skip_serializing_if = "String::is_empty")]
    path: String,
    status: Option<u16>,
    #[serde(skip_serializing_if = "Option::is_none")]
    key_version: Option<u32>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    opened_versions: BTreeSet<u32>,
    #[serde(skip_serializing_if = "String::is_empty")]
    rule: String,
    policy_bundle_sha256: Option<String>,
    count: u64,
    until: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    carried_sha256: Option<String>,
}

impl Tally {
    pub fn rows(&self) -> usize {
        self.rows.len()
    }

    /// Counts a request, or a count of requests.
    pub fn add(&mut self, entry: &Entry) {
        let request = Request::parse(&entry.path).filter(|_| entry.path_length.is_none());
        let route = request.map_or("", |request| request.operation().path());
        let mut path = request.filter(Request::has_valid_argument).map_or(route, |it| it.path());
        self.name_row(entry, path);
        let is_new = !self.rows.contains_key(&self.name);
        if path != route && (is_new || !entry.opened_versions.is_empty()) {
            let may_name = self.ration(entry, is_new);
            if is_new && !may_name {
                path = route;
                self.name_row(entry, path);
            }
        }

        let is_whole = request.is_some_and(|request| request.path() == path);
        let row = match self.rows.get_mut(&self.name) {
            Some(row) => row,
            None => self.rows.entry(self.name.clone()).or_insert(Row {
                time: entry.time.to_owned(),
                event: "counted",
                identity: entry.identity.map(str::to_owned),
                path: path.to_owned(),
                status: entry.status,
                key_version: entry.key_version.filter(|_| is_whole),
                opened_versions: BTreeSet::new(),
                rule: if is_whole { entry.rule.to_string() } else { String::new() },
                policy_bundle_sha256: entry.policy_bundle_sha256.map(str::to_owned),
                count: 0,
                until: String::new(),
                carried_sha256: None,
            }),
        };
        row.count = row.count.saturating_add(entry.requests());
        row.opened_versions.extend(entry.opened_versions.iter().filter(|_| is_whole));
        if entry.time < &*row.time {
            entry.time.clone_into(&mut row.time);
        }
        if entry.last_time() > &*row.until {
            entry.last_time().clone_into(&mut row.until);
        }
    }

    /// Visits the rows as lines, in order of time, and forgets them. The rations stay spent.
    pub fn drain(
        &mut self,
        carried: &Digests,
        mut visit: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let mut rows = Vec::from_iter(std::mem::take(&mut self.rows).into_values());
        rows.sort_unstable_by(|a, b| a.time.cmp(&b.time));
        let mut line = Vec::new();
        rows.iter_mut().try_for_each(|row| {
            row.carried_sha256 = row.identity.as_ref().and_then(|it| carried.of(it.as_bytes()));
            line.clear();
            event::write_json(&mut line, row);
            visit(&line)
        })
    }

    fn name_row(&mut self, entry: &Entry, path: &str) {
        let (identity, bundle) = (entry.identity, entry.policy_bundle_sha256);
        let version = entry.key_version.filter(|_| !path.ends_with('/'));
        self.name.clear();
        self.name.extend(entry.status.unwrap_or(0).to_le_bytes());
        self.name.extend(version.map_or(-1, i64::from).to_le_bytes());
        for text in [hour_of(entry), identity.unwrap_or(""), bundle.unwrap_or(""), path] {
            self.name.extend_from_slice(text.as_bytes());
            self.name.push(0);
        }
    }

    /// Remembers a use, and says whether the request may have a new row with its name in it.
    fn ration(&mut self, entry: &Entry, is_new: bool) -> bool {
        if !self.hours.contains_key(hour_of(entry)) && self.hours.len() == REMEMBERED_HOURS {
            self.hours.pop_first();
        }
        let hour = self.hours.entry(hour_of(entry).to_owned()).or_default();
        let is_use = entry.has_succeeded() && entry.key().is_some();
        let mut is_first = false;
        for version in entry.opened_versions.iter().map(Some).chain([None]).filter(|_| is_use) {
            let used = self.hasher.hash_one((&self.name, version));
            is_first |= hour.uses.len() >= REMEMBERED_USES || hour.uses.insert(used);
        }
        if is_first || !is_new {
            return true;
        }
        let spent = hour.spent.entry(entry.identity.map(str::to_owned)).or_default();
        let (spent, limit) = match is_use {
            true => (&mut spent.repeats, REPEATS),
            false => (&mut spent.other_names, OTHER_NAMES),
        };
        *spent = spent.saturating_add(1);
        *spent <= limit
    }
}

fn hour_of<'a>(entry: &Entry<'a>) -> &'a str {
    entry.time.get(..HOUR_LENGTH).unwrap_or("")
}
