//! What must always hold, judged from the calls' times and outcomes, and each node's status.

use std::rc::Rc;
use std::time::Duration;

use kesbox_keystore::Moment;
use kesbox_keystore::simulation::Condition::{Down, Full, Hung, ReadOnly};
use kesbox_keystore::simulation::{Cable, Hardware};
use kesbox_policy::Purge;

use super::calls::{Answer, Ask, Event};
use super::signers::Signed;
use super::{ADMIN, LEASE, SECOND};
use crate::Node;
use crate::gate::{Failure, KeyError};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Breach {
    StaleRules,
    StaleBlock,
    StaleKey,
    /// A version encrypted after another had taken its place.
    Superseded,
    /// `key does not exist` of a live key, upon which MinIO would make another.
    FalseAbsence,
    LostData,
    /// Access, a bundle or a purge that two people had not signed for.
    OnePerson,
    Starved,
    FalseStatus,
}

pub type Findings = Vec<(Breach, String)>;

pub fn judge(events: &[Rc<Event>]) -> Findings {
    let mut findings = Findings::new();
    for event in events {
        let mut report = |breach, cause: Option<&Event>| {
            findings.extend(cause.map(|cause| (breach, format!("{event:?}\n  after {cause:?}"))));
        };
        let (who, key) = (event.who, event.ask.key());
        let on_key = |other: &Event| key.is_some() && other.ask.key() == key;
        let makes_live = |other: &Event| {
            on_key(other) && matches!(other.ask, Ask::Create(_) | Ask::Import(_) | Ask::Restore(_))
        };
        let deletes = |other: &Event| on_key(other) && matches!(other.ask, Ask::Delete(_));
        let names_caller = |other: &Event| match &other.ask {
            Ask::Push(release) if release.signed != Signed::ByOne => {
                Some(release.apps.contains(&who))
            }
            _ => None,
        };

        if let Some(Failure::Key(KeyError::NotFound)) = event.failure() {
            report(
                Breach::FalseAbsence,
                standing(events, event, Duration::ZERO, makes_live, deletes),
            );
        }
        let Some(answer) = event.answer() else { continue };
        // A change is checked against the store as it commits, so it has no lease's grace.
        let is_use = matches!(event.ask, Ask::Generate(_) | Ask::Decrypt(..) | Ask::Rewrap(..));
        let grace = if is_use { LEASE } else { Duration::ZERO };
        if is_use {
            report(Breach::StaleKey, standing(events, event, LEASE, deletes, makes_live));
        }
        if let Answer::DataKey(made) = answer {
            let supersedes = |other: &Event| {
                on_key(other)
                    && matches!(other.answer(), Some(Answer::Current(it)) if *it > made.version)
            };
            let grace = if matches!(event.ask, Ask::Rewrap(..)) { Duration::ZERO } else { LEASE };
            report(Breach::Superseded, standing(events, event, grace, supersedes, |_| false));
        }
        if key.is_some() && who != ADMIN {
            let [revokes, grants] = [false, true]
                .map(|is_named| move |other: &Event| names_caller(other) == Some(is_named));
            report(Breach::StaleRules, standing(events, event, grace, revokes, grants));
            let blocks = |other: &Event| matches!(other.ask, Ask::Block(blocked) if blocked == who);
            let unblocks = |other: &Event| {
                matches!(&other.ask, Ask::Push(release)
                    if release.manifest.unblock.iter().any(|entry| entry.identity == who))
            };
            report(Breach::StaleBlock, standing(events, event, grace, blocks, unblocks));
            report(Breach::OnePerson, (!events.iter().any(|other| grants(other))).then_some(event));
        }
        let is_unsigned = match &event.ask {
            Ask::Push(release) => release.signed == Signed::ByOne,
            Ask::Purge(name, ids) => {
                !ids.iter().all(|id| events.iter().any(|push| signs_for(push, name, id)))
            }
            _ => false,
        };
        report(Breach::OnePerson, is_unsigned.then_some(event));
        if let (Ask::Decrypt(_, key), Answer::Plaintext(plaintext)) = (&event.ask, answer) {
            report(Breach::LostData, (*plaintext != key.plaintext).then_some(event));
        }
    }
    findings
}

/// What a node's status gets wrong about parts that have been as they are for a while.
pub fn false_claims(node: &Node, hardware: &Hardware) -> impl Iterator<Item = String> + use<> {
    let (is_unready, status) = (node.known_fault().is_some(), node.status(None));
    let [store, disk, hsm] =
        [&hardware.store.cable, &hardware.disk.cable, &hardware.hsm].map(Cable::condition);
    let (has, is_silent) = (|name| status.faults.contains_key(name), matches!(store, Down | Hung));
    // A node that started without its HSM cannot open the store, and says only that.
    let sees_writes = status.store.id.is_some() && !is_silent;
    let claims = [
        ("a silent store", !is_silent || is_unready),
        ("the store", !sees_writes || status.store.fault.is_none()),
        ("a full store", !sees_writes || has("store_full") == (store == Full)),
        ("a read-only store", !sees_writes || has("store_read_only") == (store == ReadOnly)),
        ("its memory", !sees_writes || has("memory_unwritable") == (disk == Full)),
        ("the HSM", hsm != Down || is_unready),
        ("the lease", node.rule_source.lease.end().elapsed() < SECOND || is_unready),
    ];
    let lies = claims.into_iter().filter(|(_, is_true)| !is_true);
    lies.map(move |(what, _)| {
        format!("{what}, with the store {store:?}, disk {disk:?} and HSM {hsm:?}")
    })
}

/// Whether a purge may have destroyed the version that sealed what `generated` returned.
pub fn may_be_purged(events: &[Rc<Event>], generated: &Event) -> bool {
    events.iter().any(|purge| {
        matches!(purge.ask, Ask::Purge(..))
            && purge.ask.key() == generated.ask.key()
            && !matches!(purge.failure(), Some(Failure::Forbidden(_) | Failure::Mismatch(_)))
            && end_of(purge) + LEASE > generated.start
    })
}

/// A call that `does` something and had succeeded `grace` before `event` began, and that no call
/// which `undoes` it can have followed. A call that failed may have taken effect all the same.
fn standing<'a>(
    events: &'a [Rc<Event>],
    event: &Event,
    grace: Duration,
    does: impl Fn(&Event) -> bool,
    undoes: impl Fn(&Event) -> bool,
) -> Option<&'a Event> {
    let undoings = events.iter().filter(|other| undoes(other) && other.start < end_of(event));
    let last_undoing = undoings.map(|other| end_of(other)).max();
    let done = events.iter().filter(|other| does(other) && other.answer().is_some());
    let mut done = done.filter(|other| last_undoing < Some(other.start));
    // The node that made a change needs no grace.
    let grace_after = |other: &Event| if other.node == event.node { Duration::ZERO } else { grace };
    done.find(|other| end_of(other) + grace_after(other) < event.start).map(|other| &**other)
}

fn signs_for(push: &Event, key: &str, number: &str) -> bool {
    let names_it = |entry: &Purge| matches!(entry, Purge::Version(it) if it.key == key && it.version.to_string() == number);
    matches!(&push.ask, Ask::Push(release)
        if release.signed != Signed::ByOne && release.manifest.purge.iter().any(names_it))
}

fn end_of(event: &Event) -> Moment {
    event.end.get().unwrap_or(Moment(u64::MAX))
}
