//! What a manifest says about keys: purges, protection and scheduled rotation.

use kesbox_harness::{Method, Node, Run, assert_mentions, eventually};
use serde_json::{Value, json};

use super::site::Site;

fn sign(site: &Site, version: u64, field: &str, value: Value) {
    let mut manifest = site.manifest(version);
    manifest[field] = value;
    site.push(&site.operator, &site.fleet.signed(&manifest, site.policies("a"))).succeeds();
}

fn versions(node: &Node, name: &str) -> Vec<Value> {
    let reply = node.root_client().get(&format!("/v1/key/versions/{name}")).json();
    reply["versions"].as_array().unwrap().clone()
}

#[test]
fn a_purge_needs_the_active_bundle_to_name_the_key_the_version_and_the_deletion() {
    let (site, _) = Site::running();
    let node = &site.node;
    let delete = |name| -> Value {
        let printed = node.cli(&["key", "rm", name]).succeeds();
        serde_json::from_str(printed.split_once("  - ").unwrap().1).unwrap()
    };
    let purge = |name| node.cli(&["key", "purge", name, "1"]).run();
    let (first, mut misnamed) = (delete("a"), delete("b"));
    misnamed["key"] = "other".into();
    assert_mentions(&purge("a").failure(), &["does not name version 1 of key a"]);

    sign(&site, 2, "purge", json!([first, misnamed, versions(node, "b")[0]["id"]]));
    purge("b").failure();
    node.cli(&["key", "restore", "a"]).succeeds();
    let second = delete("a");
    purge("a").failure();

    sign(&site, 3, "purge", json!([second]));
    purge("a").success();
    assert_eq!(node.cli(&["key", "ls", "--deleted"]).succeeds(), "b\n");
}

#[test]
fn not_even_root_deletes_or_retires_a_protected_key() {
    let (site, _) = Site::running();
    let node = &site.node;
    sign(&site, 2, "keys", json!([{"match": "[b-z]*", "protect": true}]));
    node.cli(&["key", "rotate", "b"]).succeeds();
    for command in
        [&["rm", "b"][..], &["rm", "a", "b"], &["retire", "b", "1"], &["rotate", "--hmac", "b"]]
    {
        assert_mentions(&node.cli(&["key"]).args(command).fails(), &["bundle protects"]);
    }
    assert_eq!(node.root_client().delete("/v1/key/delete/b").status, 403);
    assert_mentions(&node.cli(&["key", "info", "b"]).succeeds(), &["Protected"]);
    node.cli(&["key", "rm", "a"]).succeeds();
}

#[test]
fn a_restore_does_not_change_a_protected_keys_hmacs() {
    let (site, _) = Site::running();
    let key =
        |words: &str| site.node.cli(&Vec::from_iter(["key"].into_iter().chain(words.split(' '))));
    let reused = |name| ["rm", "create"].map(|verb| format!("{verb} {name}"));
    let rejoined = ["restore c 1", "retire c 2", "retire c 1"].map(str::to_owned);
    let others = ["rotate a", "retire a 1", "create c"].map(str::to_owned);
    for step in others.into_iter().chain(reused("b")).chain(reused("c")).chain(rejoined) {
        key(&step).succeeds();
    }
    sign(&site, 2, "keys", json!([{"match": "*", "protect": true}]));
    for restore in ["restore b", "restore b 1", "restore c 2"] {
        assert_mentions(&key(restore).fails(), &["bundle protects", "HMAC"]);
    }
    key("restore a").succeeds();
    key("restore c 1").succeeds();
}

#[test]
fn one_node_makes_up_for_missed_rotations_once() {
    let (mut site, _) = Site::running();
    let mut other = site.join();
    site.node.root_client().send(Method::POST, "/v1/key/rotate/b", "").ok();
    let period = std::time::Duration::from_secs(2);
    sign(&site, 2, "keys", json!([{"match": "a", "rotate_every": "2s"}]));
    site.node.stop();
    std::thread::sleep(2 * period);
    site.node.start();
    other.start();

    eventually("it has rotated", || versions(&site.node, "a").len() >= 4);
    let made = |version: &Value| version["created_at"].as_str().unwrap().parse().unwrap();
    let dates: Vec<jiff::Timestamp> = versions(&other, "a").iter().map(made).collect();
    assert!(dates.windows(2).all(|pair| pair[0] + period <= pair[1]), "{dates:?}");
    assert_eq!(versions(&other, "b").len(), 2);
}

#[test]
fn a_key_that_cannot_rotate_shows_as_overdue() {
    let (site, _) = Site::running();
    let store = rusqlite::Connection::open(site.node.path("keys.db")).unwrap();
    store.execute("UPDATE entries SET value = x'01' WHERE path = 'key/live/b'", []).unwrap();
    assert_eq!(site.metric("kesbox_keys_overdue"), 0.0);
    sign(&site, 2, "keys", json!([{"match": "*", "rotate_every": "90d"}]));
    eventually("it is overdue", || site.metric("kesbox_keys_overdue") == 1.0);
    assert_mentions(&site.node.cli(&["status"]).fails(), &["overdue for rotation: b"]);
}

#[test]
fn while_the_first_release_may_be_serving_no_bundle_is_pushed_that_it_cannot_read() {
    let mut site = Site::uninitialised();
    site.node.use_first_release(true).init().use_first_release(false);
    let first = site.release(1, "a");
    site.node.start();
    site.wait_for(&site.node, &first);
    let with = |manifest_keys: Value, field: &str, of_policy: Value| {
        let (mut manifest, mut policies) = (site.manifest(2), site.policies("a"));
        (manifest["keys"], policies["app"][field]) = (manifest_keys, of_policy);
        site.push(&site.operator, &site.fleet.signed(&manifest, policies)).run()
    };
    let protecting = || with(json!([{"match": "a", "protect": true}]), "deny", json!([]));
    for refused in [
        protecting(),
        with(json!([]), "rate", json!({"requests": "5/s"})),
        with(json!([]), "deny", json!(["/v1/key/retire/*"])),
    ] {
        assert_mentions(&refused.failure(), &["store upgrade"]);
    }
    site.node.local(&["store", "upgrade"]).succeeds();
    protecting().success();
}
