//! A running node and its trust file.

use std::fs;

use kesbox_harness::{Fleet, Load, Run, Signer, eventually};
use serde_json::json;

use super::site::*;

fn primary_version(site: &Site) -> serde_json::Value {
    site.status(&site.node)["active"]["signatures"][0]["key_version"].take()
}

#[test]
fn a_new_trust_file_makes_the_node_fetch_the_re_signed_bundle() {
    let mut site = Site::configured();
    let first = site.release(1, "a");
    // Only a change of trust can cause another poll.
    site.node.set("bundles.poll", "1h").start();
    let load = Load::round_trips(site.node.client(&site.app), "a");

    site.fleet.rotate(&site.fleet.primary).succeeds();
    eventually("both versions are trusted", || site.metric("kesbox_trust_changes_total") == 1.0);
    site.fleet.resign(&site.fleet.primary).succeeds();
    site.fleet.retire(&site.fleet.primary).succeeds();
    eventually("the old version is untrusted", || site.metric("kesbox_trust_changes_total") == 2.0);
    load.finish().assert_no_failures();
    assert_eq!(primary_version(&site), "v2");
    assert_eq!(site.status(&site.node)["active"]["digest"], *first.digest);

    let is_trust_change =
        |record: &&serde_json::Value| record["event"] == "change" && record["action"] == "trust";
    assert_eq!(site.audit().iter().filter(is_trust_change).count(), 3);
    // The key store has the new signature too, so a new node needs no artifact store.
    assert_eq!(usable(&site.join().start().client(&site.app)), ["a"]);
}

#[test]
fn a_stale_copy_does_not_undo_re_signing() {
    let (site, first) = Site::running();
    site.fleet.rotate(&site.fleet.primary).succeeds();
    site.fleet.resign(&site.fleet.primary).succeeds();
    eventually("the new signature is loaded", || primary_version(&site) == "v2");
    site.push(&site.operator, &first).succeeds();
    assert_eq!(primary_version(&site), "v2");
}

#[test]
fn switching_between_two_signed_copies_loads_each_once() {
    let (site, by_ann) = Site::running();
    let carol = Signer::with_token("carol-primary", "carol", "p256");
    site.fleet.trust(&carol).succeeds();
    eventually("the new signer is trusted", || site.metric("kesbox_trust_changes_total") == 1.0);
    // ECDSA signs differently each time, so these two differ in bytes alone.
    let by_carol = [(); 2].map(|()| {
        let bundle = site.signed(1, "a");
        site.fleet.sign(&carol, &bundle).succeeds();
        bundle
    });
    for bundle in [&by_carol[0], &by_carol[1], &by_ann, &by_carol[0]] {
        site.push(&site.operator, bundle).succeeds();
    }
    assert_eq!(site.metric("kesbox_bundle_loads_total"), 2.0);
    assert_eq!(site.status(&site.node)["active"]["signatures"][0]["signer"], "carol-primary");
}

#[test]
fn a_trust_file_that_would_leave_no_bundle_is_refused_loudly() {
    let (mut site, _) = Site::running();
    let (file, other) = (site.fleet.trust_file(), Fleet::create());
    let good = fs::read_to_string(&file).unwrap();
    let single_control = good.replace("\"require_both\": true", "\"require_both\": false");
    for (content, reason) in [
        (good[..40].to_owned(), "EOF while parsing"),
        (single_control, "require_both cannot be false"),
        (
            fs::read_to_string(other.trust_file()).unwrap(),
            "would leave this node with no valid bundle",
        ),
    ] {
        fs::write(&file, content).unwrap();
        site.wait_for_fault("trust_fault", reason);
        assert_eq!(site.metric("kesbox_bundle_fault{source=\"trust_file\"}"), 1.0);
        assert_eq!(usable(&site.node.client(&site.app)), ["a"]);
        site.node.root_client().get("/v1/ready").ok();
    }
    assert_eq!(site.metric("kesbox_trust_changes_total"), 0.0);

    // As the message says, a node that starts with that file has no bundle.
    site.join().start().root_client().get("/v1/status").is_error(503, NO_RULES);

    // A bundle that the waiting file verifies brings it into force.
    site.push(&site.operator, &other.signed(&site.manifest(2), site.policies("b"))).succeeds();
    assert_eq!(site.status(&site.node)["trust_fault"], json!(null));
    assert_eq!(usable(&site.node.restart().client(&site.app)), ["b"]);
}

#[test]
fn saving_the_trust_file_another_way_changes_nothing() {
    let (mut site, _) = Site::running();
    let (file, before) = (site.fleet.trust_file(), site.status(&site.node)["trust"].take());
    fs::write(
        &file,
        format!("\u{feff}{}", fs::read_to_string(&file).unwrap().replace('\n', "\r\n")),
    )
    .unwrap();
    site.node.restart();
    assert_eq!(site.status(&site.node)["trust"], before);
}
