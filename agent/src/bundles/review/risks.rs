//! What deserves a second look: the few changes that do the most harm if they are wrong.

use std::collections::{BTreeMap, BTreeSet};

use kesbox_policy::{Identity, Issuer, KeyRule, Operation, Purge, Quoted, Rules, access_gained};
use serde::Serialize;
use unicode_security::skeleton;

use super::changes::{AccessChange, operation_name};
use super::{Review, Sides, Who, counted};

/// A version that rises by more than this, and by more than a tenth, is a jump. The second
/// condition lets a fleet use dates and times as versions.
const USUAL_STEP: u64 = 1000;
/// How many identities one sentence names.
const NAMED: usize = 3;

#[derive(Serialize)]
pub struct Risk {
    pub kind: Kind,
    pub text: String,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    AllKeys,
    TrustsIssuer,
    LabelMoved,
    TrafficRefused,
    NewRoot,
    Purge,
    ProtectionDropped,
    VersionJump,
    DeleteWithoutRestore,
    NobodyLeft,
}

impl Kind {
    pub(super) fn title(self) -> &'static str {
        match self {
            Self::AllKeys => "All keys",
            Self::TrustsIssuer => "Trusts a CA",
            Self::LabelMoved => "Label moved",
            Self::TrafficRefused => "Live traffic",
            Self::NewRoot => "New root",
            Self::Purge => "Purge",
            Self::ProtectionDropped => "Unprotected",
            Self::VersionJump => "Version jump",
            Self::DeleteWithoutRestore => "No restore",
            Self::NobodyLeft => "Nobody left",
        }
    }

    /// With no bundle to compare with, these would show in a fleet's every bundle. Neither does
    /// lasting harm alone: root must be in the nodes' configuration too, and a later bundle can
    /// allow a restore.
    pub(super) fn matters_only_as_a_change(self) -> bool {
        matches!(self, Self::NewRoot | Self::DeleteWithoutRestore)
    }
}

pub(super) fn find(review: &Review, sides: &Sides) -> Vec<Risk> {
    let found = [
        (
            Kind::AllKeys,
            review.access.iter().filter_map(|change| all_keys(change, sides)).collect(),
        ),
        (Kind::TrustsIssuer, trusted_issuers(review, sides)),
        (Kind::TrustsIssuer, Vec::from_iter(forgotten_blocks(review, sides))),
        (Kind::LabelMoved, moved_labels(sides)),
        (Kind::TrafficRefused, Vec::from_iter(refused_traffic(review))),
        (Kind::NewRoot, Vec::from_iter(new_root(review))),
        (Kind::Purge, purges(review)),
        (Kind::ProtectionDropped, dropped_protections(review)),
        (Kind::VersionJump, Vec::from_iter(version_jump(review))),
        (Kind::DeleteWithoutRestore, deletes_without_restore(sides)),
        (Kind::NobodyLeft, nobody_left(sides)),
    ];
    let risks = |(kind, texts): (_, Vec<_>)| texts.into_iter().map(move |text| Risk { kind, text });
    found.into_iter().flat_map(risks).collect()
}

/// Also when the gain is small in itself, such as the end of the one deny rule under a `*`.
fn all_keys(change: &AccessChange, sides: &Sides) -> Option<String> {
    let policy = change.after.policy(&sides.after).filter(|_| !change.gains.is_empty())?;
    let wide = access_gained(None, Some(policy)).into_iter().filter(|one| one.is_on_every_name());
    let wide = wide.flat_map(|access| access.operations).filter(|&operation| uses_a_key(operation));
    let wide = BTreeSet::from_iter(wide.map(operation_name));
    let gained = change.gains.iter().flat_map(|access| &access.operations);
    let gained = BTreeSet::from_iter(gained.copied().filter(|name| wide.contains(name)));
    (!gained.is_empty()).then(|| {
        let (who, operations) = (named(&change.who), Vec::from_iter(gained).join(", "));
        format!("Policy {} gives {operations} on keys of any name to {who}", policy.name())
    })
}

fn uses_a_key(operation: Operation) -> bool {
    use Operation::*;
    operation.path().starts_with("/v1/key/")
        && !operation.is_listing()
        && !matches!(operation, KeyCreate | KeyDescribe | KeyVersions)
}

/// Whenever a CA's reach grows, since from then on it needs no signer to let a key in.
fn trusted_issuers(review: &Review, sides: &Sides) -> Vec<String> {
    let gaining = review.access.iter().filter(|change| !change.gains.is_empty());
    let gaining = BTreeSet::from_iter(gaining.flat_map(|it| &it.who).map(|who| who.identity));
    let mut names = BTreeMap::<_, BTreeSet<_>>::new();
    for policy in sides.after.policies() {
        for (identity, client) in policy.issued() {
            let before = sides.before.issued_client(identity);
            if gaining.contains(identity) || before.is_none_or(|it| it.issuer != client.issuer) {
                names
                    .entry((&client.issuer, policy.name()))
                    .or_default()
                    .insert(client.name.as_str());
            }
        }
    }
    let text = |((issuer, policy), names): ((&Issuer, _), BTreeSet<_>)| {
        let names = named(&Vec::from_iter(names));
        format!(
            "Whoever runs {issuer}, or can get its certificate for {names}, has policy {policy} \
             with no signer, until {}",
            issuer.expiry
        )
    };
    names.into_iter().map(text).collect()
}

/// No policy names such a client's key, so none can leave it out.
fn forgotten_blocks(review: &Review, sides: &Sides) -> Option<String> {
    let names =
        BTreeSet::from_iter(sides.after.issued_clients().map(|client| client.name.as_str()));
    review.newly_resumed().filter(|_| !names.is_empty())?;
    Some(format!(
        "A key of {} that was blocked after the copy was made gets in again. If there is one, \
         resume without that client, block the key, and then put the client back",
        named(&Vec::from_iter(names))
    ))
}

/// A signer reads the label and skips the hash, so a known label vouches for whoever gets it.
fn moved_labels(sides: &Sides) -> Vec<String> {
    let by_look = |rules: &Rules| {
        let mut holders = BTreeMap::<String, (String, BTreeSet<Identity>)>::new();
        for (label, identities) in rules.labels() {
            holders
                .entry(look_of(label))
                .or_insert((label.into(), BTreeSet::new()))
                .1
                .extend(identities);
        }
        holders
    };
    let hashes = |identities: Vec<&Identity>| {
        named(&Vec::from_iter(
            identities.into_iter().map(|&identity| Who { identity, label: None }),
        ))
    };
    let before = by_look(&sides.before);
    let moved = by_look(&sides.after).into_iter().filter_map(|(look, (label, now))| {
        let (_, earlier) = before.get(&look)?;
        let [to, from] = [now.difference(earlier), earlier.difference(&now)].map(Vec::from_iter);
        let label = Quoted(&label);
        (!to.is_empty()).then(|| match from.is_empty() {
            true => format!("The label {label} is now also on {}", hashes(to)),
            false => format!("The label {label} moves from {} to {}", hashes(from), hashes(to)),
        })
    });
    moved.collect()
}

/// The same for labels that a reader would take for the same. A capital I looks like an l, so
/// with letter case gone an i must too.
fn look_of(label: &str) -> String {
    let lower = String::from_iter(skeleton(label)).to_lowercase().replace('i', "l");
    skeleton(&lower).filter(|c| c.is_alphanumeric()).collect()
}

fn refused_traffic(review: &Review) -> Option<String> {
    let replay = review.traffic.as_ref()?;
    let (refused, busiest) = (replay.newly_refused.requests, replay.newly_refused.list.first()?);
    Some(format!(
        "{refused} of {} would now be refused, most often {} by {}",
        counted(replay.replayed, "recorded request", "recorded requests"),
        busiest.path,
        busiest.who
    ))
}

fn new_root(review: &Review) -> Option<String> {
    let root = review.root.as_ref()?.to.as_ref()?;
    Some(format!("{root} becomes root, and may do everything"))
}

fn purges(review: &Review) -> Vec<String> {
    let purge = |entry: &Purge| {
        let Purge::Version(version) = entry else { return None };
        let last_use = match review.traffic.as_ref().map(|replay| replay.last_use(version)) {
            None => "its last use is unknown without --audit".to_owned(),
            Some(None) => "the recorded traffic shows no use of it".to_owned(),
            Some(Some(time)) => format!("it was last used at {time}"),
        };
        Some(format!("Whatever is under {version} can be lost for good; {last_use}"))
    };
    review.purge.added.iter().filter_map(purge).collect()
}

fn dropped_protections(review: &Review) -> Vec<String> {
    let is_kept = |old: &KeyRule| {
        let covers = |new: &KeyRule| new.pattern == old.pattern || new.pattern == "*";
        review.candidate.manifest.keys.iter().any(|new| new.protect && covers(new))
    };
    let dropped = review.keys.removed.iter().filter(|old| old.protect && !is_kept(old));
    let text =
        |old: &KeyRule| format!("The protection of {} against delete and retire ends", old.pattern);
    dropped.map(text).collect()
}

fn version_jump(review: &Review) -> Option<String> {
    let (from, to) = (review.active.as_ref()?.manifest.version, review.candidate.manifest.version);
    (to.saturating_sub(from) > USUAL_STEP.max(from / 10))
        .then(|| format!("The version jumps from {from} to {to}, and can never come down"))
}

fn deletes_without_restore(sides: &Sides) -> Vec<String> {
    let before = sides.before.deletes_without_restore();
    let new = sides.after.deletes_without_restore().into_iter();
    let text = |(names, policy)| {
        format!("Policy {policy} may delete {names}, and no policy may restore that")
    };
    new.filter(|(names, _)| !before.contains_key(names)).map(text).collect()
}

/// Root is a weaker fallback than a policy: it works only where a node's configuration names it.
fn nobody_left(sides: &Sides) -> Vec<String> {
    let duties =
        [(Operation::IdentityBlock, "block an identity"), (Operation::BundlePush, "push a bundle")];
    let lost = duties.into_iter().filter_map(|(operation, duty)| {
        let [before, after] = [&sides.before, &sides.after]
            .map(|rules| (rules.some_policy_grants(operation), rules.root().is_some()));
        match after {
            (false, true) if before.0 => Some(format!("Nobody but root is left who may {duty}")),
            (false, false) if before != after => Some(format!("Nobody is left who may {duty}")),
            _ => None,
        }
    });
    lost.collect()
}

fn named(all: &[impl ToString]) -> String {
    let mut names = Vec::from_iter(all.iter().take(NAMED).map(ToString::to_string));
    names.extend((all.len() > NAMED).then(|| format!("and {} more", all.len() - NAMED)));
    names.join(", ")
}
