//! `identity block`, and `unblock` in a manifest.

use std::io::Read;

use kesbox_harness::{Bundle, Etcd, Method, Run, assert_mentions, eventually};
use serde_json::{Value, json};

use super::site::*;

/// Blocks an identity, and returns the manifest entry that would lift the block.
fn block(site: &Site, identity: &str) -> Value {
    let printed = site.node.cli_as(&site.operator, &["identity", "block", identity]).succeeds();
    let yaml = &printed[printed.find("unblock:").unwrap()..];
    serde_saphyr::from_str::<Value>(yaml).unwrap()["unblock"].take()
}

fn unblocking(site: &Site, version: u64, unblock: &Value) -> Bundle {
    let mut manifest = site.manifest(version);
    manifest["unblock"] = unblock.clone();
    site.fleet.signed(&manifest, site.policies("a"))
}

#[test]
fn a_block_cuts_off_open_connections_on_every_node_and_outlasts_restarts() {
    let (mut site, _) = Site::running();
    let mut joined = site.join();
    joined.start();
    let (here, there) = (site.node.client(&site.app), joined.client(&site.app));
    assert_eq!([usable(&here), usable(&there)], [["a"], ["a"]]);
    let mut stream = there.request(Method::GET, "/v1/log/audit").send().unwrap();
    assert_eq!(stream.status(), 200);

    block(&site, &site.app.identity.to_uppercase());
    here.post("/v1/key/generate/a", json!({})).is_error(403, PROHIBITED);
    eventually("the other node blocks it", || generate(&there, "a") == 403);
    stream.read_to_end(&mut Vec::new()).expect("the log stream ends");

    block(&site, &site.node.root.identity);
    assert_eq!(generate(&site.node.root_client(), "a"), 403);
    assert_eq!(site.metric("kesbox_blocked_identities"), 2.0);
    assert_eq!(
        site.audited(|record| record["action"] == "block")["identity"],
        *site.operator.identity
    );
    site.audited(|record| record["rule"] == "blocked");

    // Neither a restart, a new node nor a newer bundle lifts it.
    site.wait_for(&site.node, &site.release(2, "a"));
    let mut newest = site.join();
    for node in [&*site.node.kill().start(), newest.start()] {
        assert_eq!(
            [generate(&node.client(&site.app), "a"), generate(&node.root_client(), "a")],
            [403, 403]
        );
    }
}

#[test]
fn of_two_who_block_each_other_at_once_only_the_first_succeeds() {
    let (site, _) = Site::running();
    let pairs = [(&site.operator, &site.node.root), (&site.node.root, &site.operator)];
    let together = std::sync::Barrier::new(2);
    let mut statuses = std::thread::scope(|scope| {
        let threads = pairs.map(|(caller, other)| {
            let (client, together) = (site.node.client(caller), &together);
            scope.spawn(move || {
                client.get("/version").ok();
                together.wait();
                client.post(&format!("/v1/identity/block/{}", other.identity), json!({})).status
            })
        });
        threads.map(|thread| thread.join().unwrap())
    });
    statuses.sort_unstable();
    assert_eq!(statuses, [200, 403]);
}

#[test]
fn only_an_authorised_caller_blocks() {
    let (site, _) = Site::running();
    let refused =
        site.node.cli_as(&site.app, &["identity", "block", &site.operator.identity]).fails();
    assert_mentions(&refused, &[PROHIBITED]);
    let operator = site.node.client(&site.operator);
    for argument in ["", "disabled", &site.app.identity.to_uppercase()] {
        assert_eq!(operator.post(&format!("/v1/identity/block/{argument}"), json!({})).status, 400);
    }
    assert_eq!(site.status(&site.node)["blocked"], json!([]));
}

#[test]
fn a_block_finds_whom_it_means_says_so_and_refuses_a_slip() {
    let (site, _) = Site::running();
    let [by_label, by_file, by_digits, guarded, twin, other_twin] =
        [(); 6].map(|()| site.node.pki.client());
    let mut policies = site.policies("a");
    policies["ops"]["deny"] = json!([format!("/v1/identity/block/{}", guarded.identity)]);
    let labelled = [
        (&by_label, "MinIO, production"),
        (&by_file, "config.yml"),
        (&by_digits, "Backup"),
        (&guarded, "Guarded"),
        (&twin, "Twin"),
        (&other_twin, "Twin"),
    ];
    policies["app"]["identities"] = labelled.iter().map(|(who, _)| &*who.identity).collect();
    policies["app"]["labels"] =
        labelled.iter().map(|&(who, label)| (&who.identity, label)).collect();
    site.push(&site.operator, &site.fleet.signed(&site.manifest(2), policies)).succeeds();
    let command = |who: &str| site.node.cli_as(&site.operator, &["identity", "block", who]);

    let wrong_digit = if by_label.identity.starts_with('0') { "1" } else { "0" };
    let mistyped = format!("{wrong_digit}{}", &by_label.identity[1..]);
    for (who, reason) in [
        (&*mistyped, "--force"),
        (&mistyped[..12], "nothing is blocked"),
        (&by_label.identity[..11], "nothing is blocked"),
        ("", "nothing is blocked"),
        ("MinIO", "nothing is blocked"),
        ("Twin", &other_twin.identity),
        ("Guarded", "may not call"),
        (&guarded.identity[..12], "may not call"),
        ("kes:v1:mistyped", "API key"),
    ] {
        assert_mentions(&command(who).fails(), &[reason]);
    }
    assert_eq!(site.status(&site.node)["blocked"], json!([]));

    for (who, (blocked, label)) in [
        ("MinIO, production", labelled[0]),
        (by_file.cert_file.to_str().unwrap(), labelled[1]),
        ("config.yml", labelled[1]),
        (&by_digits.identity[..12].to_uppercase(), labelled[2]),
    ] {
        let whose = format!("ends the access of {label}, under policy app");
        assert_mentions(&command(who).succeeds(), &[&blocked.identity, &whose]);
        assert_eq!(generate(&site.node.client(blocked), "a"), 403);
    }
    assert_mentions(&command(&mistyped).arg("--force").succeeds(), &["ends nobody's access"]);

    let info = |identity: &str| site.node.cli(&["identity", "info", identity]).succeeds();
    let by = format!("by {}", site.operator.identity);
    assert_mentions(
        &info(&by_label.identity),
        &["MinIO, production", &by, "version 2, dated 2026-05-27"],
    );
    assert_mentions(&info(&mistyped), &["BLOCKED"]);
    assert!(!info(&twin.identity).contains("BLOCKED"));
    for args in [&["key", "dek", "a"][..], &["identity", "info"], &["status"]] {
        assert_mentions(&site.node.cli_as(&by_label, args).fails(), &["is blocked"]);
    }
    assert!(!site.node.cli_as(&twin, &["key", "dek", "b"]).fails().contains("blocked"));
}

#[test]
fn a_bundle_lifts_the_block_it_names_and_no_later_one() {
    let (mut site, _) = Site::running();
    let mut away = site.join();
    away.start();
    let first_block = block(&site, &site.app.identity);
    eventually("the other node blocks it", || generate(&away.client(&site.app), "a") == 403);
    away.stop();

    site.push(&site.operator, &unblocking(&site, 2, &first_block)).succeeds();
    assert_eq!(generate(&site.node.client(&site.app), "a"), 200);
    site.audited(|record| record["action"] == "unblock");
    // A node that slept through that bundle does not bring the block back.
    site.push(&site.operator, &site.signed(3, "a")).succeeds();
    assert_eq!(generate(&away.start().client(&site.app), "a"), 200);

    // One bundle was signed before the second block, and one is built from stale sources after it.
    let signed_earlier = unblocking(&site, 4, &first_block);
    let second_block = block(&site, &site.app.identity);
    for bundle in [signed_earlier, unblocking(&site, 5, &first_block)] {
        site.push(&site.operator, &bundle).succeeds();
        assert_eq!(generate(&site.node.restart().client(&site.app), "a"), 403);
    }
    site.push(&site.operator, &unblocking(&site, 6, &second_block)).succeeds();
    eventually("the other node lifts it", || generate(&away.client(&site.app), "a") == 200);
}

#[test]
fn a_blocked_operator_can_push_only_the_bundle_that_lifts_the_block() {
    let (site, _) = Site::running();
    let own_block = block(&site, &site.operator.identity);
    assert_mentions(&site.push(&site.operator, &site.signed(2, "a")).fails(), &[PROHIBITED]);
    site.push(&site.operator, &unblocking(&site, 2, &own_block)).succeeds();
    assert_eq!(site.status(&site.node)["blocked"], json!([]));
}

#[test]
fn with_etcd_down_a_block_holds_on_its_node_and_spreads_later() {
    let (mut site, mut etcd) = (Site::uninitialised(), Etcd::cluster(1));
    etcd.attach(&mut site.node).init();
    let first = site.release(1, "a");
    site.node.start();
    let mut other = site.node.sibling();
    etcd.attach(site.fleet.attach(&mut other)).local(&["init", "--join"]).succeeds();
    site.wait_for(other.start(), &first);
    let (here, there) = (site.node.client(&site.app), other.client(&site.app));
    assert_eq!([generate(&here, "a"), generate(&there, "a")], [200, 200]);

    etcd.kill(0);
    let partial =
        site.node.cli_as(&site.operator, &["identity", "block", &site.app.identity]).fails();
    assert_mentions(&partial, &["blocked on this node alone"]);
    assert_eq!([generate(&here, "a"), generate(&there, "a")], [403, 200]);

    site.node.kill();
    etcd.start(0);
    site.node.start();
    eventually("the block has spread", || generate(&there, "a") == 403);
}
