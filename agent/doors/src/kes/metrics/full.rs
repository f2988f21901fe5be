//! `/v1/node/metrics`: KES's metrics and all of our own.

use axum::response::Response;
use kesbox_node::status::Fault;
use kesbox_policy::Operation;

use super::exposition::Page;
use super::kes;
use kesbox_node::VERSION;
use kesbox_node::gate::Vitals;

pub(crate) fn in_full(node: &Vitals) -> Response {
    let mut page = Page::default();
    for add in [kes::add_to, requests, settings, cache, store, keys, faults, hsm, bundles, audit] {
        add(&mut page, node);
    }
    page.into_reply()
}

fn requests(page: &mut Page, node: &Vitals) {
    let routes = Operation::ALL.into_iter().map(Some).chain([None]);
    let used: Vec<_> = routes
        .map(|route| (route.map_or("none", Operation::path), node.requests.totals([route])))
        .filter(|(_, totals)| !totals.by_status.is_empty())
        .collect();
    let mut counts = page.counter("kesbox_requests_total", "Requests by route and status.");
    for (route, totals) in &used {
        for (status, count) in &totals.by_status {
            counts.series(&[("route", route), ("code", &status.to_string())], *count);
        }
    }
    let mut times = page.histogram("kesbox_request_duration_seconds", "Time to answer, by route.");
    for (route, totals) in &used {
        times.durations(&[("route", route)], totals, 0);
    }
    let refusals = used.iter().filter_map(|(_, totals)| totals.by_status.get(&403));
    page.counter("kesbox_refusals_total", "Requests refused by policy.").is(refusals.sum::<u64>());
    page.gauge("kesbox_connections", "Open connections.").is(node.requests.open_connections());
    page.counter("kesbox_failed_connections_total", "Handshakes that failed or were turned away.")
        .is(node.requests.failed_connections());
}

fn settings(page: &mut Page, node: &Vitals) {
    page.gauge("kesbox_build_info", "The version.").series(&[("version", VERSION)], true);
    page.gauge("kesbox_config_current", "Whether the latest reload succeeded.")
        .is(node.status.reload_fault.is_none());
    page.gauge("kesbox_certificate_expiry_timestamp_seconds", "When a certificate expires.")
        .series(&[("certificate", "server")], node.status.certificate_expiry)
        .series(&[("certificate", "client_ca")], node.status.ca_expiry);
    page.gauge("kesbox_client_certificates_expiring", "Known clients whose certificates are due.")
        .is(node.status.clients.expiring_count);
}

fn cache(page: &mut Page, node: &Vitals) {
    let (status, counters) = (&node.keys, node.counters);
    page.gauge("kesbox_cache_keys", "Keys in the cache.").is(status.cached_keys);
    page.gauge("kesbox_cache_lease_seconds", "How long cached keys last without a renewal.")
        .is(node.lease_left);
    page.counter("kesbox_cache_loads_total", "Keys read from the store.").is(counters.loads);
    page.counter("kesbox_cache_unwraps_total", "Key versions unwrapped.").is(counters.unwraps);
    page.counter("kesbox_cache_evictions_total", "Keys dropped.").is(counters.evictions);
    page.gauge("kesbox_unlocked_key_bytes", "Key memory past the limit on locked memory.")
        .is(node.unlocked_key_bytes);
}

fn store(page: &mut Page, node: &Vitals) {
    let (status, counters) = (&node.keys, node.counters);
    page.gauge("kesbox_store_up", "Whether the store's last check passed.")
        .is(status.store.is_ok());
    page.gauge("kesbox_store_latency_seconds", "How long that check took.")
        .is(status.store.clone().ok());
    page.gauge("kesbox_store_went_back", "Whether the store is older than this node has seen.")
        .is(status.went_back);
    page.gauge("kesbox_store_format", "The store's format.").is(status.format.map(u64::from));
    page.gauge("kesbox_store_accepts_earlier_key", "Whether its key is only half replaced.")
        .is(status.accepts_earlier_key);
    page.counter("kesbox_store_calls_total", "Calls to the store.")
        .series(&[("call", "read")], counters.store_reads)
        .series(&[("call", "write")], counters.store_writes);
    page.gauge("kesbox_versions_in_no_backup", "Key versions made since the last backup.")
        .is(status.versions_in_no_backup);
    page.gauge("kesbox_last_backup_timestamp_seconds", "When the last backup was taken.")
        .is(status.last_backup);
    let copy = node.status.copy.as_ref();
    page.gauge("kesbox_copy_writes_behind", "Writes that the continuous copy has yet to get.")
        .is(copy.and_then(|copy| copy.writes_behind));
    page.gauge("kesbox_copy_check_timestamp_seconds", "When the copy last passed its check.")
        .is(copy.and_then(|copy| copy.checked_at));
    page.counter("kesbox_copy_repairs_total", "Times that it was found damaged, and rewritten.")
        .is(copy.map_or(0, |copy| copy.repairs));
}

fn keys(page: &mut Page, node: &Vitals) {
    page.gauge("kesbox_keys_overdue", "Keys that have missed their scheduled rotation.")
        .is(node.status.keys.overdue_count);
    page.gauge("kesbox_key_names_reused", "Names whose earlier key is deleted and restorable.")
        .is(node.status.keys.reused_count);
}

fn faults(page: &mut Page, node: &Vitals) {
    let mut faults = page.gauge("kesbox_fault", "Whether the node has this fault.");
    for name in Fault::ALL.map(Fault::name) {
        faults.series(&[("fault", name)], node.status.faults.contains_key(name));
    }
    let mut free = page.gauge("kesbox_disk_free_bytes", "The room on the disk that holds this.");
    for disk in &node.status.disks {
        free.series(&[("holds", &disk.holds)], disk.free_bytes);
    }
}

fn hsm(page: &mut Page, node: &Vitals) {
    page.gauge("kesbox_hsm_up", "Whether any HSM's last check passed.").is(node.keys.hsm.is_ok());
    let mut each = page.gauge("kesbox_hsm_serving", "Whether this HSM works and holds its key.");
    for hsm in &node.status.hsm.configured {
        each.series(&[("setting", &hsm.setting)], hsm.wrapping_key.is_some());
    }
    page.gauge("kesbox_versions_missing_a_copy", "Key versions that are not under every HSM.")
        .is(node.keys.missing_copies);
    let sum = |count: fn(&_) -> u64| node.hsms.iter().map(count).sum::<u64>();
    page.counter("kesbox_hsm_calls_total", "Calls to the HSM.")
        .series(&[("call", "wrap")], sum(|counters| counters.wraps))
        .series(&[("call", "unwrap")], sum(|counters| counters.unwraps))
        .series(&[("call", "check")], sum(|counters| counters.checks))
        .series(&[("call", "sign")], sum(|counters| counters.signatures));
    page.counter("kesbox_hsm_failures_total", "Calls that failed.")
        .is(sum(|counters| counters.failures));
    page.counter("kesbox_hsm_worker_starts_total", "Times that a worker was started.")
        .is(sum(|counters| counters.worker_starts));
}

fn bundles(page: &mut Page, node: &Vitals) {
    page.gauge("kesbox_policy_valid", "Whether the node has rules that it may serve.")
        .is(node.has_valid_rules);
    let Some(status) = &node.status.bundles else { return };
    if let Some(active) = &status.active {
        let labels = [("fleet", &*status.fleet), ("digest", &active.digest.to_string())];
        page.gauge("kesbox_bundle_info", "The active bundle.").series(&labels, true);
        page.gauge("kesbox_bundle_version", "Its version.").is(active.version);
    }
    page.gauge("kesbox_bundle_fault", "Whether a source of changes is failing or refused.")
        .series(&[("source", "artifact_store")], status.artifact_fault.is_some())
        .series(&[("source", "key_store")], status.record_fault.is_some())
        .series(&[("source", "trust_file")], status.trust_fault.is_some())
        .series(&[("source", "rules")], status.rule_fault.is_some());
    page.counter("kesbox_bundle_loads_total", "Bundles loaded, re-signed ones too.")
        .is(status.loads);
    page.counter("kesbox_bundle_poll_failures_total", "Polls that brought no acceptable bundle.")
        .is(status.failed_polls);
    page.gauge("kesbox_bundle_poll_timestamp_seconds", "When a poll last succeeded.")
        .is(status.last_good_poll);
    page.counter("kesbox_trust_changes_total", "Trust files taken up since the start.")
        .is(status.trust_changes);
    page.gauge("kesbox_blocked_identities", "Identities that are blocked.")
        .is(status.blocked.len());
}

fn audit(page: &mut Page, node: &Vitals) {
    let status = &node.status.audit;
    page.gauge("kesbox_audit_writable", "Whether the audit log can be written.")
        .is(status.fault.is_none());
    page.counter("kesbox_audit_requests_total", "Requests audited, as a line or as a count.")
        .series(&[("form", "line")], status.recorded)
        .series(&[("form", "count")], status.counted);
    page.gauge("kesbox_audit_used_bytes", "The size of the audit log's pruned chains.")
        .is(status.used_bytes);
    page.gauge("kesbox_audit_changes_bytes", "The size of its changes and counts, until archived.")
        .is(status.changes_bytes);
    page.gauge("kesbox_audit_budget_bytes", "The size that prunes it.").is(status.budget_bytes);
    page.counter("kesbox_audit_pruned_bytes_total", "Bytes pruned.").is(status.pruned_bytes);
    page.gauge("kesbox_audit_oldest_timestamp_seconds", "How far back full records reach.")
        .is(status.oldest_request);
    page.gauge("kesbox_audit_checkpoint_timestamp_seconds", "When the HSM last signed the log.")
        .is(status.last_checkpoint);
    page.gauge("kesbox_audit_checkpoint_ok", "Whether the latest attempt to sign succeeded.")
        .is(status.checkpoint_fault.is_none());
    page.gauge("kesbox_audit_pruning_ok", "Whether the log can be kept within its budget.")
        .is(status.pruning_fault.is_none());
    page.gauge("kesbox_audit_syslog_lag_seconds", "The age of the oldest record still to deliver.")
        .is(status.syslog.as_ref().map_or(0, |syslog| syslog.lag_seconds));
}
