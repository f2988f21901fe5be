//! Replaying recorded requests against a candidate, in memory that does not grow with the log.

use std::cmp::Reverse;

use anyhow::Result;
use foldhash::HashMap;
use kesbox_policy::{DeletedVersion, Digest, Identity, Operation, Purge, Request, Rules};
use serde::Serialize;

use super::{Sides, Who, counted, decide};
use crate::audit::{Entry, Reader};

/// The most different requests listed for each direction. The totals count every one.
const MAX_FLIPS: usize = 1000;

#[derive(Default, Serialize)]
pub(super) struct Replay {
    pub replayed: u64,
    /// Requests that no rule decides, and refusals that the log holds only as counts.
    pub skipped: u64,
    pub first: Option<String>,
    pub last: Option<String>,
    /// The bundle that decided the last of them.
    pub last_bundle: Option<Digest>,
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
    let mut replay = Replay::default();
    for purge in purges {
        if let Purge::Version(DeletedVersion { key, version, .. }) = purge {
            replay.uses.entry(key.clone()).or_default().push((*version, String::new()));
        }
    }
    let mut last_bundle = String::new();
    while let Some(entry) = reader.next_entry()? {
        if !entry.is_request() {
            replay.skip(entry.count.unwrap_or(0));
            continue;
        }
        let was_judged =
            !matches!(&*entry.rule, "" | Rules::OPEN_ROUTE) && entry.path_length.is_none();
        let identity = entry.identity.filter(|_| was_judged).and_then(|text| text.parse().ok());
        let Some((identity, request)) = identity.zip(Request::parse(&entry.path)) else {
            replay.skip(1);
            continue;
        };
        replay.note_time(entry.time);
        if replay.last.as_deref() == Some(entry.time) {
            last_bundle.clear();
            last_bundle.extend(entry.policy_bundle_sha256);
        }
        replay.note_use(&entry, &request);
        let (is_allowed, rule_after) = decide(&sides.after, &identity, &request);
        let (was_allowed, rule_before) = match has_active {
            true => decide(&sides.before, &identity, &request),
            false => (entry.status != Some(403), &*entry.rule),
        };
        if was_allowed != is_allowed {
            let flips =
                if is_allowed { &mut replay.newly_allowed } else { &mut replay.newly_refused };
            flips.count(identity, request.path(), entry.time, || Flip {
                who: sides.who(identity),
                path: request.path().to_owned(),
                requests: 0,
                last_seen: String::new(),
                rule_before: rule_before.to_owned(),
                rule_after: rule_after.to_owned(),
            });
        }
    }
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
        format!(
            "{}{} replayed and {} skipped: {} would now be allowed, {} would now be refused.",
            counted(self.replayed, "request", "requests"),
            period.unwrap_or_default(),
            self.skipped,
            self.newly_allowed.requests,
            self.newly_refused.requests,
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
        if !is_use || entry.status != Some(200) {
            return;
        }
        let named = || entry.key_version.iter().chain(&entry.opened_versions);
        for (version, time) in self.uses.get_mut(request.argument()).into_iter().flatten() {
            if named().next().is_none() || named().any(|used| used == version) {
                keep_later(time, entry.time);
            }
        }
    }

    fn skip(&mut self, requests: u64) {
        self.skipped = self.skipped.saturating_add(requests);
    }

    fn note_time(&mut self, time: &str) {
        self.replayed += 1;
        if self.first.as_deref().is_none_or(|first| time < first) {
            self.first = Some(time.to_owned());
        }
        keep_later(self.last.get_or_insert_default(), time);
    }
}

impl Flips {
    fn count(&mut self, identity: Identity, path: &str, time: &str, first: impl FnOnce() -> Flip) {
        self.requests += 1;
        let flip = match self.positions.get(&identity).and_then(|paths| paths.get(path)) {
            Some(&position) => &mut self.list[position],
            None if self.list.len() == MAX_FLIPS => return self.unlisted += 1,
            None => {
                self.positions.entry(identity).or_default().insert(path.into(), self.list.len());
                self.list.push_mut(first())
            }
        };
        flip.requests += 1;
        keep_later(&mut flip.last_seen, time);
    }
}

/// The log's times are of one length and in UTC, so they sort as text.
fn keep_later(latest: &mut String, time: &str) {
    if time > latest.as_str() {
        time.clone_into(latest);
    }
}
