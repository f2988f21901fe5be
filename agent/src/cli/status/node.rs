//! A node's report at a glance, and where the nodes of a fleet differ.

use std::collections::BTreeMap;
use std::time::Duration;

use indicatif::HumanBytes;
use jiff::Timestamp;

use crate::cli::output::{Inert, cost_of_a_dead_disk, date};
use crate::wire::{BundleStatus, ClientsStatus, KeysStatus, LoadedBundle, NodeStatus};

pub(super) fn rows(node: &NodeStatus) -> Vec<(&'static str, String)> {
    let NodeStatus { hsm, store, audit, .. } = node;
    let since = |time: Option<Timestamp>| time.map_or("never".into(), date);
    let lease = humantime::format_duration(Duration::from_secs(hsm.lease_seconds));
    let rewrap = if hsm.rewrapping { ", rewrap unfinished" } else { "" };
    let (used, budget) = (HumanBytes(audit.used_bytes), HumanBytes(audit.budget_bytes));
    let mut rows = vec![
        ("Ready", node.not_ready.as_ref().map_or("yes".into(), |why| format!("NO: {why}"))),
        (
            "HSM",
            format!(
                "{}, {} keys cached with {lease} of lease{rewrap}",
                if hsm.fault.is_some() { "DOWN" } else { "up" },
                hsm.cached_keys
            ),
        ),
        (
            "Backup",
            format!(
                "{}; {} key versions since",
                since(store.last_backup),
                store.versions_in_no_backup
            ),
        ),
        ("Recovery", store.recovery_key.clone().unwrap_or("no recovery key".into())),
        ("Bundle", bundle(node)),
    ];
    let several = hsm.configured.iter().filter(|_| hsm.configured.len() > 1).map(|it| {
        let state = match (&it.fault, &it.wrapping_key) {
            (Some(_), _) => "NOT IN USE",
            (None, Some(_)) => "up",
            (None, None) => "idle",
        };
        ("", format!("{}: {state} ({})", it.setting, it.key))
    });
    rows.splice(2..2, several);
    rows.extend(copy(node).map(|copy| ("Copy", copy)));
    rows.extend(active(node).map(|_| ("Signers", signers(node))));
    rows.extend(blocks(node).map(|identity| ("Blocked", identity)));
    let (changes, signed) = (HumanBytes(audit.changes_bytes), since(audit.last_checkpoint));
    rows.push(("Audit", format!("{used} of {budget}, and {changes} of changes; signed {signed}")));
    rows.extend(
        audit.oldest_request.map(|time| ("", format!("full records since {}", date(time)))),
    );
    rows.extend(audit.syslog.iter().map(|it| ("Syslog", format!("{}s behind", it.lag_seconds))));
    let expiry = node.certificate_expiry;
    let days = Timestamp::now().duration_until(expiry).as_hours() / 24;
    rows.push(("Certificate", format!("expires {} ({days} days)", date(expiry))));
    rows.extend(expiring(&node.clients).map(|client| ("Expiring", client)));
    let upgrade = "format 1; once every node runs this release, run `kesbox store upgrade`";
    rows.extend((store.format == Some(1)).then(|| ("Store", upgrade.into())));
    let keys = &node.keys;
    rows.extend(keys.reused.iter().map(|(name, old)| ("Reused", KeysStatus::reuse(name, old))));
    let unlisted = keys.reused_count.saturating_sub(keys.reused.len() as u64);
    rows.extend((unlisted > 0).then(|| ("Reused", format!("and {unlisted} more names"))));
    rows.extend(faults(node).into_iter().map(|fault| ("FAULT", fault)));
    rows
}

/// Why `status` must not exit with 0.
pub(super) fn trouble(node: &NodeStatus) -> Option<String> {
    let not_ready = node.not_ready.as_ref().map(|why| format!("not ready: {why}"));
    not_ready.or_else(|| faults(node).into_iter().next())
}

fn expiring(clients: &ClientsStatus) -> impl Iterator<Item = String> {
    let listed = clients.expiring.iter().map(|client| {
        let label = client.label.as_ref().map(|label| format!(" ({label})")).unwrap_or_default();
        let what = if client.is_of_issuer { "the bundle's issuer" } else { "the certificate" };
        let ends = if client.expiry < Timestamp::now() { "ended" } else { "ends" };
        format!("{what} of {}{label} {ends} {}", client.identity, date(client.expiry))
    });
    let unlisted = clients.expiring_count.saturating_sub(clients.expiring.len() as u64);
    listed.chain((unlisted > 0).then(|| format!("and {unlisted} more clients")))
}

fn faults(node: &NodeStatus) -> Vec<String> {
    let NodeStatus { hsm, store, audit, .. } = node;
    let of_bundles = node.bundles.iter().flat_map(|bundles| {
        [&bundles.artifact_fault, &bundles.record_fault, &bundles.trust_fault, &bundles.rule_fault]
    });
    let faults =
        [&hsm.fault, &store.fault, &audit.fault, &audit.checkpoint_fault, &node.reload_fault];
    let named = node.faults.iter().map(|(name, why)| format!("{name}: {why}"));
    let is_unnamed = |why: &&String| !node.faults.values().any(|named| named == *why);
    faults
        .into_iter()
        .chain([&audit.pruning_fault])
        .chain(audit.syslog.iter().map(|syslog| &syslog.fault))
        .chain(of_bundles)
        .flatten()
        .filter(is_unnamed)
        .cloned()
        .chain(named)
        .chain(node.clients.expiring.iter().filter(|it| it.is_of_issuer && it.expiry < Timestamp::now()).map(|client| {
            format!("the bundle's issuer of {} has expired; sign a bundle with its new certificate", client.identity)
        }))
        .chain(store.accepts_earlier_key.then(|| {
            "the store's earlier key still counts; if no command is replacing it now, `kesbox store upgrade` finishes that".into()
        }))
        .chain((node.keys.overdue_count > 0).then(|| {
            let (count, names) = (node.keys.overdue_count, node.keys.overdue.join(", "));
            format!("{count} keys are overdue for rotation: {names}")
        }))
        .collect()
}

/// A paragraph for each thing that should be the same on every node and is not.
pub(super) fn disagreements(nodes: &[(String, NodeStatus)]) -> Vec<String> {
    type Fact = fn(&NodeStatus) -> String;
    let facts: [(&str, Fact); 6] = [
        ("the version of kesbox", |node| node.version.clone()),
        ("the key store", |node| node.store.id.clone().unwrap_or("unknown".into())),
        ("the bundle", bundle),
        ("the bundle's signers", signers),
        ("the trust file", |node| node.bundles.iter().map(|b| b.trust.to_string()).collect()),
        ("blocked identities", |node| blocks(node).collect::<Vec<_>>().join(", ")),
    ];
    let differing = facts.into_iter().filter_map(|(what, fact)| {
        let mut sides = BTreeMap::<_, Vec<&str>>::new();
        nodes.iter().for_each(|(server, node)| sides.entry(fact(node)).or_default().push(server));
        let lines = sides.iter().map(|(value, servers)| {
            let value = if value.is_empty() { "none" } else { value };
            format!("\n  {}: {}", servers.join(", "), Inert(value))
        });
        (sides.len() > 1)
            .then(|| format!("the nodes disagree on {what}:{}", lines.collect::<String>()))
    });
    differing.collect()
}

fn copy(NodeStatus { copy, store, .. }: &NodeStatus) -> Option<String> {
    let Some(copy) = copy else {
        let cost = cost_of_a_dead_disk(store.versions_in_no_backup);
        return store.recovery_key.as_ref().map(|_| format!("none; {cost}"));
    };
    let state = match copy.writes_behind {
        None => "not confirmed".into(),
        Some(0) => "up to date".into(),
        Some(writes) => format!("{writes} writes behind"),
    };
    let checked = copy.checked_at.map_or("never".into(), date);
    Some(format!("{}, {state}; checked {checked}", copy.place.as_deref().unwrap_or("not set here")))
}

fn active(node: &NodeStatus) -> Option<&LoadedBundle> {
    node.bundles.as_ref()?.active.as_ref()
}

fn bundle(node: &NodeStatus) -> String {
    match &node.bundles {
        None => "none; the policies are inline".into(),
        Some(BundleStatus { active: None, .. }) => "NONE; every request is refused".into(),
        Some(BundleStatus { active: Some(bundle), fleet, .. }) => {
            format!("{} (fleet {fleet}, version {})", bundle.digest, bundle.version)
        }
    }
}

fn signers(node: &NodeStatus) -> String {
    let signers = active(node).into_iter().flat_map(|bundle| &bundle.signatures).map(|signed| {
        let holder = signed.holder.as_ref().map(|holder| format!(" ({holder})"));
        format!(
            "{} {}{}",
            signed.signature.signer,
            signed.signature.key_version,
            holder.unwrap_or_default()
        )
    });
    signers.collect::<Vec<_>>().join(", ")
}

fn blocks(node: &NodeStatus) -> impl Iterator<Item = String> {
    node.bundles.iter().flat_map(|bundles| &bundles.blocked).map(|block| block.identity.to_string())
}
