//! Past its lease, a node that may have missed a change allows nothing.

use std::fs;

use kesbox_harness::{Node, Run, Signal, assert_mentions, eventually};
use serde_json::json;

use super::site::*;

fn with_short_lease(site: &Site) -> Node {
    let mut node = site.join();
    node.set("cache.expiry.any", "1s");
    node
}

fn expect_refusal(site: &Site, node: &Node) {
    let app = node.client(&site.app);
    eventually("the lease ends", || generate(&app, "a") != 200);
    app.post("/v1/key/generate/a", json!({})).is_error(503, NO_RULES);
    node.root_client().get("/v1/ready").is_error(503, NO_RULES);
    assert_eq!(node.metric("kesbox_policy_valid"), 0.0);
    assert_mentions(&node.cli(&["status"]).fails(), &["not ready", "no valid bundle"]);
}

#[test]
fn a_node_whose_trust_file_lacks_the_latest_bundles_signer_stops_until_it_has_it() {
    let (site, _) = Site::running();
    let mut behind = with_short_lease(&site);
    fs::copy(site.fleet.trust_file(), behind.path("trust.json")).unwrap();
    behind.set("bundles.trust", "trust.json").start();
    assert_eq!(usable(&behind.client(&site.app)), ["a"]);

    site.fleet.rotate(&site.fleet.primary).succeeds();
    site.wait_for(&site.node, &site.release(2, "b"));
    expect_refusal(&site, &behind);

    fs::copy(site.fleet.trust_file(), behind.path("trust.json")).unwrap();
    eventually("it serves the new rules", || usable(&behind.client(&site.app)) == ["b"]);
}

#[test]
fn a_node_that_cannot_read_the_latest_blocks_stops() {
    let (site, _) = Site::running();
    let mut behind = with_short_lease(&site);
    assert_eq!(usable(&behind.start().client(&site.app)), ["a"]);

    // Each part of a document is spoilt as it is written, and only its writer knows what it held.
    let spoil = "CREATE TRIGGER spoil AFTER INSERT ON entries WHEN new.path LIKE 'part/%'
                 BEGIN UPDATE entries SET value = x'00' WHERE path = new.path; END";
    rusqlite::Connection::open(site.node.path("keys.db")).unwrap().execute_batch(spoil).unwrap();
    site.node.cli_as(&site.operator, &["identity", "block", &site.app.identity]).run();
    assert_eq!(generate(&site.node.client(&site.app), "a"), 403);
    expect_refusal(&site, &behind);
}

#[test]
fn requests_that_waited_for_a_paused_node_meet_the_changes_that_it_missed() {
    let (site, _) = Site::running();
    let mut paused = with_short_lease(&site);
    let (app, root) = (paused.start().client(&site.app), paused.root_client());
    assert_eq!([generate(&app, "a"), generate(&root, "b")], [200, 200]);

    // A node that is stopped within a read would keep SQLite's lock, so hold it meanwhile.
    let store = rusqlite::Connection::open(site.node.path("keys.db")).unwrap();
    store.execute_batch("BEGIN EXCLUSIVE").unwrap();
    paused.signal(Signal::SIGSTOP);
    eventually("every thread has stopped", || {
        let threads = fs::read_dir(format!("/proc/{}/task", paused.pid())).unwrap().flatten();
        let mut states =
            threads.flat_map(|thread| fs::read_to_string(thread.path().join("status")));
        states.all(|status| status.contains("T (stopped)"))
    });
    drop(store);
    site.node.root_client().delete("/v1/key/delete/b").ok();
    site.node.cli_as(&site.operator, &["identity", "block", &site.app.identity]).succeeds();

    let statuses = std::thread::scope(|scope| {
        let waiting = [(&app, "a"), (&root, "b")]
            .map(|(client, key)| [(); 8].map(|()| scope.spawn(move || generate(client, key))));
        std::thread::sleep(std::time::Duration::from_millis(1500));
        paused.signal(Signal::SIGCONT);
        waiting.map(|calls| calls.map(|call| call.join().unwrap()))
    });
    assert_eq!(statuses, [[403; 8], [404; 8]]);
}
