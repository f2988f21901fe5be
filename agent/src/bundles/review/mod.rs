//! The reviewer's dry run: what a candidate would change, found without touching a node.

mod cases;
mod changes;
mod html;
mod risks;
mod text;
mod traffic;

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use kesbox_policy::{Candidate, Digest, Identity, Manifest, Request, Rules};
use kesbox_policy::{KeyRule, Purge};
use serde::Serialize;

pub use cases::Cases;

use crate::audit::Reader;

/// What a candidate is held against. Each part is optional, and the review says which it lacked.
#[derive(Default)]
pub struct Evidence {
    pub active: Option<Active>,
    pub cases: Option<Cases>,
    pub traffic: Option<Reader>,
}

pub struct Active {
    pub content: Candidate,
    pub is_verified: bool,
}

/// The findings. Serialised, this is what `bundle review --json` prints.
#[derive(Serialize)]
pub struct Review {
    pub passed: bool,
    /// Why it did not pass.
    pub failures: Vec<String>,
    /// What deserves a second look, whether or not it passes.
    risks: Vec<risks::Risk>,
    candidate: Summary,
    active: Option<Summary>,
    active_verified: bool,
    root: Option<changes::RootChange>,
    keys: changes::ListChange<KeyRule>,
    purge: changes::ListChange<Purge>,
    unblock: Vec<changes::Unblocked>,
    access: Vec<changes::AccessChange>,
    policies: Vec<changes::PolicyChange>,
    cases: Option<Vec<cases::Outcome>>,
    traffic: Option<traffic::Replay>,
    warnings: Vec<String>,
}

#[derive(Serialize)]
struct Summary {
    digest: Digest,
    #[serde(flatten)]
    manifest: Manifest,
}

/// An identity, with its label. The hash is always shown too: a label is only the author's word.
#[derive(Clone, Serialize)]
struct Who {
    identity: Identity,
    label: Option<String>,
}

/// The rules in force, and the ones proposed.
struct Sides {
    before: Rules,
    after: Rules,
}

impl Review {
    pub fn of(candidate: &Candidate, evidence: Evidence) -> Result<Self> {
        let active = evidence.active.as_ref().map(|active| &active.content);
        let before = match active {
            Some(active) => active.preview().context("the active bundle")?,
            None => Rules::new(None, BTreeMap::new())?,
        };
        let sides = Sides { before, after: candidate.preview()? };
        let cases = evidence.cases.map(|cases| cases.judge(&sides));

        let mut failures = Vec::from_iter(active.and_then(|active| misfit(candidate, active)));
        if active.is_none_or(|active| active.digest() != candidate.digest()) {
            failures.extend(sides.after.check_denials().err().map(|error| error.to_string()));
        }
        let broken = cases.iter().flatten().filter(|case| !case.passed).count();
        if broken > 0 {
            failures.push(format!("{} broken", counted(broken as u64, "case is", "cases are")));
        }
        let manifest = candidate.manifest();
        let keys_before = active.iter().flat_map(|active| &active.manifest().keys);
        let purged_before = active.iter().flat_map(|active| &active.manifest().purge);
        let purge = changes::ListChange::between(purged_before, &manifest.purge);
        let replay = |reader| traffic::replay(reader, &sides, active.is_some(), &purge.added);
        let traffic = evidence.traffic.map(replay).transpose()?;
        let review = Self {
            risks: Vec::new(),
            passed: failures.is_empty(),
            failures,
            candidate: Summary::of(candidate),
            active: active.map(Summary::of),
            active_verified: evidence.active.as_ref().is_some_and(|active| active.is_verified),
            root: changes::root(&sides),
            keys: changes::ListChange::between(keys_before, &manifest.keys),
            purge,
            unblock: changes::unblocked(&sides, manifest),
            access: changes::access(&sides),
            policies: changes::policies(&sides),
            cases,
            traffic,
            warnings: sides.after.warnings().chain(changes::fallback(&sides)).collect(),
        };
        Ok(Self { risks: risks::find(&review, &sides), ..review })
    }

    /// Whether a signer must accept its risks in so many words.
    pub fn is_risky(&self) -> bool {
        self.risks.iter().any(|risk| self.active.is_some() || !risk.kind.matters_only_as_a_change())
    }

    pub fn compared_version(&self) -> Option<u64> {
        self.active.as_ref().map(|active| active.manifest.version)
    }

    /// The ID of a rebuilt store that the candidate lets serve.
    fn newly_resumed(&self) -> Option<&String> {
        let before = self.active.as_ref().and_then(|active| active.manifest.resumes.as_ref());
        self.candidate.manifest.resumes.as_ref().filter(|id| Some(*id) != before)
    }

    fn verdict(&self) -> String {
        let looks = counted(self.risks.len() as u64, "thing deserves", "things deserve");
        match (self.passed, self.risks.is_empty()) {
            (true, true) => "The review passes.".to_owned(),
            (true, false) => format!("{looks} a second look."),
            (false, _) => format!("The review fails: {}.", self.failures.join("; ")),
        }
    }

    /// What the verdict could not take into account.
    fn blind_spots(&self) -> impl Iterator<Item = &str> {
        let (active, replay) = (self.active.as_ref(), self.traffic.as_ref());
        let in_force = replay.and_then(|replay| replay.last_bundle);
        let spots = [
            (
                active.is_none(),
                "There is no bundle to compare with, so a moved label or a lost right cannot show. \
                 Give --store or --active, unless this is the fleet's first.",
            ),
            (
                active.zip(in_force).is_some_and(|(active, digest)| active.digest != digest),
                "The latest recorded request was not decided by the bundle compared with, so one \
                 of the two is out of date. `kesbox bundle download` fetches the one in force.",
            ),
            (
                replay.is_none_or(|replay| replay.replayed == 0),
                "No recorded traffic was replayed; --audit gives some.",
            ),
        ];
        spots.into_iter().filter_map(|(applies, text)| applies.then_some(text))
    }

    /// The rows that say what is being compared with what.
    fn facts(&self) -> Vec<(&'static str, String)> {
        let Summary { digest, manifest } = &self.candidate;
        // Signers see no files, so a new field must be shown here or among the alerts.
        let Manifest {
            format: _,
            kind: _,
            fleet,
            version,
            created_at,
            author,
            ticket,
            source_commit,
            framework_refs,
            root: _,
            keys: _,
            purge: _,
            unblock: _,
            resumes: _,
        } = manifest;
        let mut facts = vec![
            ("Candidate", format!("version {version} of fleet {fleet}")),
            ("Digest", digest.to_string()),
            ("Author", author.clone()),
            ("Ticket", ticket.clone()),
            ("Created", created_at.to_string()),
        ];
        facts.extend(source_commit.iter().map(|commit| ("Commit", commit.clone())));
        facts.extend(framework_refs.iter().map(|name| ("Framework", name.clone())));
        let active = self.active.as_ref().map(|Summary { digest, manifest }| {
            let proof = if self.active_verified { "verified" } else { "not verified" };
            format!("version {}, {digest}, signatures {proof}", manifest.version)
        });
        facts.push(("Active", active.unwrap_or("none, so all access shows as new".into())));
        facts
    }

    /// The changes that reach beyond any one policy.
    fn alerts(&self) -> Vec<String> {
        let root = self.root.iter().map(|change| {
            let [from, to] = [&change.from, &change.to]
                .map(|who| who.as_ref().map_or("nobody".to_owned(), Who::to_string));
            format!("Root, who may do everything, changes from {from} to {to}")
        });
        let ruled = self.keys.added.iter().map(|rule| format!("From now on, {rule}"));
        let freed = self.keys.removed.iter().map(|rule| format!("It no longer holds that {rule}"));
        let purge = self.purge.added.iter().map(|entry| match entry {
            Purge::Version(version) => format!("Deleted {version} may now be destroyed for good"),
            Purge::Bare(id) => format!("The purge entry {id} names no key, and permits nothing"),
        });
        let spared = self.purge.removed.iter().filter_map(|entry| match entry {
            Purge::Version(version) => {
                Some(format!("Deleted {version} may no longer be destroyed"))
            }
            Purge::Bare(_) => None,
        });
        let unblock = (self.unblock.iter())
            .map(|lifted| format!("Block {} of {} is lifted", lifted.block, lifted.who));
        let resumes = self.newly_resumed().map(|id| {
            format!(
                "The store that was rebuilt from a copy as {id} resumes service. It lacks the \
                 blocks and deletes made since that copy, so leave out whoever has been blocked"
            )
        });
        let of_keys = ruled.chain(freed).chain(purge).chain(spared);
        root.chain(of_keys).chain(unblock).chain(resumes).collect()
    }
}

/// Why no node would take the candidate after the active bundle.
fn misfit(candidate: &Candidate, active: &Candidate) -> Option<String> {
    let (fleet, active_fleet) = (&candidate.manifest().fleet, &active.manifest().fleet);
    if fleet != active_fleet {
        return Some(format!(
            "the candidate is for fleet {fleet}, the active one for {active_fleet}"
        ));
    }
    candidate.steps_from(Some(active)).err().map(|error| error.to_string())
}

/// Whether the rules allow a request, and which rule decides it.
pub fn decide<'a>(rules: &'a Rules, identity: &Identity, request: &Request<'a>) -> (bool, &'a str) {
    match rules.check(identity, request) {
        Ok(permit) => (true, permit.rule()),
        Err(refusal) => (false, refusal.rule()),
    }
}

fn counted(count: u64, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}

impl Summary {
    fn of(candidate: &Candidate) -> Self {
        Self { digest: *candidate.digest(), manifest: candidate.manifest().clone() }
    }
}

impl Sides {
    /// Prefers the label that two people have already signed.
    fn who(&self, identity: Identity) -> Who {
        let label = [&self.before, &self.after]
            .into_iter()
            .find_map(|rules| rules.policy_of(&identity)?.label(&identity));
        Who { identity, label: label.map(str::to_owned) }
    }
}

impl std::fmt::Display for Who {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.label {
            Some(label) => write!(f, "{label} ({})", self.identity),
            None => self.identity.fmt(f),
        }
    }
}
