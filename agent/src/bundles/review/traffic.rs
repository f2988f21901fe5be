//! Replaying recorded requests against a candidate, in memory that does not grow with the log.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use anyhow::Result;
use foldhash::HashMap;
use kesbox_policy::{DeletedVersion, Digest, Identity, Operation, Purge, Request, Rules};
use serde::Serialize;

use super::{Sides, Who, counted, decide};
use crate::audit::{Chain, Entry, Gap, Reader};

/// The most different requests listed for each direction. The totals count every one.
const MAX_FLIPS: usize = 1000;

#[derive(Default, Serialize)]
pub(super) struct Replay {
    pub replayed: u64,
    /// Requests that no rule decides, and those that the log has counted without their path.
    pub skipped: u64,
    pub first: Option<String>,
    pub last: Option<String>,
    /// The bundle that decided the last of them.
    pub last_bundle: Option<Digest>,
    /// The nodes that served them.
    pub nodes: BTreeSet<String>,
    /// Where the logs have only counts, which are replayed too, or nothing.
    pub gaps: Vec<Gap>,
    pub newly_allowed: Flips,
    pub newly_refused: Flips,
    /// When each version that may be purged was last used; empty if never.
    #[serde(skip)]
    uses: HashMap<String, Vec<(u32, String)>>,
}

#[derive(Default, Serialize)]
pub(super) struct Flips {
    pub requests: u64,
    /// Requests past the limit of the list.
    pub unlisted: u64,
    /// The most frequent first.
    pub list: Vec<Flip>,
    #[serde(skip)]
    positions: HashMap<Identity, HashMap<String, usize>>,
}

#[derive(Serialize)]
pub(super) struct Flip {
    #[serde(flatten)]
    pub who: Who,
    pub path: String,
    pub requests: u64,
    pub last_seen: String,
    /// The node that saw it last.
    pub node: String,
    pub rule_before: String,
    pub rule_after: String,
}

/// With no active bundle, as when leaving inline policies, the recorded decisions stand for it.
pub(super) fn replay(
    mut reader: Reader,
    sides: &Sides,
    has_active: bool,
    purges: &[Purge],
) -> Result<Replay> {
    let mut replay = Replay { gaps: reader.gaps().to_vec(), ..Replay::default() };
    for purge in purges {
        if let Purge::Version(DeletedVersion { key, version, .. }) = purge {
            replay.uses.entry(key.clone()).or_default().push((*version, String::new()));
        }
    }
    let mut last_bundle = String::new();
    while let Some(entry) = reader.next_entry()? {
        if entry.is_gap() {
            replay.gaps.push(serde_json::from_str(entry.line)?);
        }
        let was_judged =
            !matches!(&*entry.rule, "" | Rules::OPEN_ROUTE) && entry.path_length.is_none();
        let identity = entry.identity.filter(|_| was_judged).and_then(|text| text.parse().ok());
        let Some((identity, request)) = identity.zip(Request::parse(&entry.path)) else {
            replay.skip(entry.requests());
            continue;
        };
        replay.note(&entry);
        if replay.last.as_deref() == Some(entry.last_time()) {
            last_bundle.clear();
            last_bundle.extend(entry.policy_bundle_sha256);
        }
        replay.note_use(&entry, &request);
        // Either bundle may name by its hash the key of a client that was known by its name.
        let key = entry.client_key.and_then(|key| key.parse().ok());
        let decide_under = |rules| {
            let caller = key.map_or(identity, |key| Rules::identify(rules, key, &[identity]));
            decide(rules, &caller, &request)
        };
        let (is_allowed, rule_after) = decide_under(&sides.after);
        let (was_allowed, rule_before) = match has_active {
            true => decide_under(&sides.before),
            false => (entry.status != Some(403), &*entry.rule),
        };
        if was_allowed != is_allowed {
            let flips =
                if is_allowed { &mut replay.newly_allowed } else { &mut replay.newly_refused };
            flips.count(identity, request.path(), &entry, || Flip {
                who: sides.who(identity),
                path: request.path().to_owned(),
                requests: 0,
                last_seen: String::new(),
                node: String::new(),
                rule_before: rule_before.to_owned(),
                rule_after: rule_after.to_owned(),
            });
        }
    }
    replay.gaps.retain(|gap| gap.chain != Chain::Changes);
    replay.last_bundle = last_bundle.parse().ok();
    for flips in [&mut replay.newly_allowed, &mut replay.newly_refused] {
        flips.list.sort_by_key(|flip| Reverse(flip.requests));
    }
    Ok(replay)
}

impl Replay {
    pub(super) fn summary(&self) -> String {
        let period = self.first.iter().zip(&self.last).next();
        let period = period.map(|(first, last)| format!(" from {first} to {last}"));
        let nodes = Vec::from_iter(self.nodes.iter().map(String::as_str)).join(", ");
        let nodes = (self.nodes.len() > 1).then(|| format!(" They were served by {nodes}."));
        let gaps = self.gaps.iter().map(|gap| format!(" {gap}"));
        format!(
            "{}{} replayed and {} skipped: {} would now be allowed, {} would now be refused.{}",
            counted(self.replayed, "request", "requests"),
            period.unwrap_or_default(),
            self.skipped,
            self.newly_allowed.requests,
            self.newly_refused.requests,
            String::from_iter(nodes.into_iter().chain(gaps)),
        )
    }

    /// Each direction with whether it is the newly allowed one.
    pub(super) fn directions(&self) -> [(bool, &Flips); 2] {
        [(true, &self.newly_allowed), (false, &self.newly_refused)]
    }

    pub(super) fn last_use(&self, of: &DeletedVersion) -> Option<&str> {
        let (_, time) =
            self.uses.get(&of.key)?.iter().find(|(version, _)| *version == of.version)?;
        Some(time.as_str()).filter(|time| !time.is_empty())
    }

    /// A record that names no version, as earlier releases wrote them, may be a use of any.
    fn note_use(&mut self, entry: &Entry, request: &Request) {
        use Operation::{KeyDecrypt, KeyEncrypt, KeyGenerate};
        let is_use =
            matches!(request.operation().judged_as()[0], KeyGenerate | KeyEncrypt | KeyDecrypt);
        if !is_use || !entry.has_succeeded() {
            return;
        }
        let named = || entry.key_version.iter().chain(&entry.opened_versions);
        for (version, time) in self.uses.get_mut(request.argument()).into_iter().flatten() {
            if named().next().is_none() || named().any(|used| used == version) {
                keep_later(time, entry.last_time());
            }
        }
    }

    fn skip(&mut self, requests: u64) {
        self.skipped = self.skipped.saturating_add(requests);
    }

    fn note(&mut self, entry: &Entry) {
        let time = entry.time;
        self.replayed = self.replayed.saturating_add(entry.requests());
        if !entry.node.is_empty() && !self.nodes.contains(&*entry.node) {
            self.nodes.insert(entry.node.to_string());
        }
        if self.first.as_deref().is_none_or(|first| time < first) {
            self.first = Some(time.to_owned());
        }
        keep_later(self.last.get_or_insert_default(), entry.last_time());
    }
}

impl Flips {
    fn count(
        &mut self,
        identity: Identity,
        path: &str,
        entry: &Entry,
        first: impl FnOnce() -> Flip,
    ) {
        let add = |count: &mut u64| *count = count.saturating_add(entry.requests());
        add(&mut self.requests);
        let flip = match self.positions.get(&identity).and_then(|paths| paths.get(path)) {
            Some(&position) => &mut self.list[position],
            None if self.list.len() == MAX_FLIPS => return add(&mut self.unlisted),
            None => {
                self.positions.entry(identity).or_default().insert(path.into(), self.list.len());
                self.list.push_mut(first())
            }
        };
        add(&mut flip.requests);
        if entry.last_time() > &*flip.last_seen {
            entry.last_time().clone_into(&mut flip.last_seen);
            (*entry.node).clone_into(&mut flip.node);
        }
    }
}

/// The log's times are of one length and in UTC, so they sort as text.
fn keep_later(latest: &mut String, time: &str) {
    if time > latest.as_str() {
        time.clone_into(latest);
    }
}
