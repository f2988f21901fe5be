//! What a node refuses, while it keeps what it has.

use std::fs;
use std::path::Path;

use kesbox_harness::{Bundle, Fleet, Method, Node, Run, assert_mentions, eventually};
use serde_json::{Value, json};

use super::site::*;

/// Copies a SQLite store that no process has open.
fn copy_store(from: &Path, to: &Path) {
    for suffix in ["", "-wal", "-shm"] {
        let [from, to] = [from, to].map(|path| format!("{}{suffix}", path.display()));
        let _ = fs::remove_file(&to);
        if Path::new(&from).exists() {
            fs::copy(from, to).unwrap();
        }
    }
}

#[test]
fn a_bad_bundle_leaves_the_good_one_and_shows_in_status_metrics_and_log() {
    let (site, first) = Site::running();
    let fifth = site.release(5, "a");
    site.wait_for(&site.node, &fifth);

    let build = |version| site.fleet.build(&site.manifest(version), site.policies("b"));
    let (unsigned, half_signed) = (build(6), build(7));
    site.fleet.sign(&site.fleet.primary, &half_signed).succeeds();
    let mut staging = site.manifest(8);
    staging["fleet"] = json!("staging");
    let other_signers = Fleet::create();
    let foreign = other_signers.signed(&site.manifest(9), site.policies("b"));
    let truncated = site.signed(10, "b");
    fs::write(&truncated.file, &fs::read(&truncated.file).unwrap()[..300]).unwrap();
    for (bundle, reason) in [
        (unsigned, "is not signed"),
        (half_signed, "has no secondary signature"),
        (foreign, "did not sign this content"),
        (site.fleet.signed(&staging, site.policies("b")), "is for fleet \"staging\""),
        (first, "version 1 is older than version 5"),
        (site.signed(5, "b"), "already taken by a different bundle"),
        (truncated, "is damaged"),
    ] {
        let failures = site.metric("kesbox_bundle_poll_failures_total");
        site.plant(&bundle);
        site.wait_for_fault("artifact_fault", reason);
        assert!(site.metric("kesbox_bundle_poll_failures_total") > failures);
        assert_eq!(site.metric("kesbox_bundle_fault{source=\"artifact_store\"}"), 1.0);

        let operator = site.node.client(&site.operator);
        let reply = operator.send(Method::POST, "/v1/bundle/push", fs::read(&bundle.file).unwrap());
        assert_eq!(reply.status, 400);
        assert_mentions(&reply.text.replace('\\', ""), &[reason]);
        assert_eq!(usable(&site.node.client(&site.app)), ["a"]);
    }
    site.plant(&Bundle { digest: "f".repeat(64), ..site.signed(11, "b") });
    site.wait_for_fault("artifact_fault", "holds another bundle");
    site.node.root_client().get("/v1/ready").ok();
    assert_eq!(site.status(&site.node)["active"]["digest"], *fifth.digest);

    site.plant(&site.signed(12, "b"));
    eventually("the fault is over", || {
        site.metric("kesbox_bundle_fault{source=\"artifact_store\"}") == 0.0
    });
    assert_eq!(usable(&site.node.client(&site.app)), ["b"]);
}

#[test]
fn an_older_version_is_refused_after_a_restart_and_on_a_new_node() {
    let (mut site, first) = Site::running();
    site.wait_for(&site.node, &site.release(2, "b"));
    site.node.kill();
    site.plant(&first);
    let mut joined = site.join();
    joined.set("bundles.store", &*site.fleet.store).start();
    site.node.start();
    for node in [&site.node, &joined] {
        node.wait_for_line("version 1 is older than version 2");
        assert_eq!(usable(&node.client(&site.app)), ["b"]);
    }
}

#[test]
fn a_damaged_record_of_the_last_bundle_is_not_taken_for_none() {
    let (mut site, first) = Site::running();
    site.wait_for(&site.node, &site.release(2, "b"));
    site.node.stop();
    site.plant(&first);
    let mut joined = site.join();
    joined.set("bundles.store", &*site.fleet.store);

    for damage in ["UPDATE entries SET value = zeroblob(9)", "DELETE FROM entries"] {
        let store = rusqlite::Connection::open(site.node.path("keys.db")).unwrap();
        assert_eq!(store.execute(&format!("{damage} WHERE path LIKE 'part/%'"), []), Ok(1));
        let (app, root) = (site.app.clone(), site.node.root.clone());
        for node in [&mut site.node, &mut joined] {
            node.start().wait_for_line("cannot read the record of the last bundle");
            assert_eq!(
                [generate(&node.client(&app), "a"), generate(&node.client(&root), "b")],
                [503, 503]
            );
            assert_eq!(node.root_client().get("/v1/ready").status, 503);
            node.stop();
        }
    }

    fs::write(site.node.path("state/bundles/prod.tar.gz"), "").unwrap();
    assert_mentions(&site.node.local(&["server"]).fails(), &["prod.tar.gz is damaged"]);
}

#[test]
fn a_key_store_put_back_brings_back_no_old_bundle_and_lifts_no_block() {
    let (mut site, first) = Site::running();
    let (store, snapshot) = (site.node.stop().path("keys.db"), site.node.path("snapshot.db"));
    copy_store(&store, &snapshot);
    site.node.start();
    let second = site.release(2, "b");
    site.wait_for(&site.node, &second);
    site.node.cli_as(&site.operator, &["identity", "block", &site.node.root.identity]).succeeds();
    site.node.stop();

    copy_store(&snapshot, &store);
    site.plant(&first);
    site.node.start();
    assert_eq!(generate(&site.node.client(&site.app), "a"), 503);
    assert!(site.status(&site.node)["record_fault"].is_string());

    let shown = site.node.local(&["store", "accept"]).fails();
    let code = shown.split_whitespace().last().unwrap();
    site.node.local(&["store", "accept", "--confirm", code]).succeeds();
    eventually("the node has recorded what it knew", || {
        site.status(&site.node)["record_fault"].is_null()
    });
    let mut joined = site.join();
    for node in [&site.node, joined.start()] {
        assert_eq!(
            [usable(&node.client(&site.app)), usable(&node.root_client())],
            [vec!["b"], vec![]]
        );
    }
}

#[test]
fn inline_policies_end_with_the_first_bundle() {
    const REASON: &str = "inline policies and an unsigned root are never served again";
    let mut site = Site::configured();
    let inline = |node: &mut Node| {
        node.set("bundles", Value::Null).policy("app", &["/v1/key/*"], &[], &[&site.app]);
    };
    let mut left_behind = site.join();
    inline(&mut left_behind);
    inline(&mut site.node);
    site.node.start();
    left_behind.start();
    let stale = left_behind.client(&site.app);
    assert_eq!(usable(&stale), ["a", "b"]);
    let block = site.node.cli(&["identity", "block", &site.app.identity]).fails();
    assert_mentions(&block, &["serves inline policies"]);

    // A running node moves to bundles by a reload, and the other stops serving.
    let first = site.release(1, "a");
    site.fleet.attach(site.node.set("policy", Value::Null));
    site.wait_for(&site.node, &first);
    eventually("the inline node stops serving", || generate(&stale, "b") == 503);
    left_behind.wait_for_line(REASON);

    inline(&mut site.node);
    site.node.wait_for_line(REASON);
    assert_eq!(usable(&site.node.client(&site.app)), ["a"]);

    assert_mentions(&site.node.stop().local(&["server"]).fails(), &[REASON]);
    let mut only_root = site.join();
    assert_mentions(&only_root.set("bundles", Value::Null).local(&["server"]).fails(), &[REASON]);
}
