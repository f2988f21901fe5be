//! Edits to the configuration file that change who is served.

use std::fs;

use kesbox_harness::{Pki, Signal, SmallDisk, eventually};

use super::*;

/// The details of each configuration that took effect.
fn configurations(node: &Node) -> Vec<Value> {
    let records = show(node, &["--changes"]);
    let is_done = |id: &Value| records.iter().any(|r| r["id"] == *id && r["outcome"] == "done");
    let changes = records.iter().filter(|r| r["event"] == "change" && is_done(&r["id"]));
    changes.filter(|r| r["action"] == "configuration").map(|r| r["details"].clone()).collect()
}

#[test]
fn each_change_of_access_is_logged_once_and_nothing_else_is() {
    let (mut node, app) = node_with_app();
    fs::copy(node.pki.ca_file(), node.path("ca.crt")).unwrap();
    node.set("tls.ca", "ca.crt").set("tls.password", "a password").init().start();
    let authority = |node: &Node| json!([node.command(&["identity", "of", "ca.crt"]).succeeds()]);
    let policy = json!({"allow": ["/v1/key/*/app-*"], "deny": [], "identities": [app.identity]});
    let mut expected = vec![json!({
        "root": node.root.identity,
        "authorities": authority(&node),
        "open_routes": [],
        "fleet": null,
        "policies": {"app": policy},
    })];
    assert_eq!(configurations(&node), expected);

    let renewed = node.pki.server();
    node.stop()
        .set("tls.key", renewed.key_file.to_str())
        .set("tls.cert", renewed.cert_file.to_str());
    node.start().set("log.error", "debug").signal(Signal::SIGHUP);
    node.wait_for_line("configuration reloaded");
    assert_eq!(configurations(&node), expected);

    let mut expect = |node: &Node, field: &str, value: Value| {
        let mut next = expected.last().unwrap().clone();
        next[field] = value;
        expected.push(next);
        node.signal(Signal::SIGHUP);
        eventually("the change is logged", || configurations(node).len() >= expected.len());
        assert_eq!(configurations(node), expected);
    };
    expect(node.set("policy", Value::Null), "policies", json!({}));
    expect(node.set("admin.identity", app.identity.to_uppercase()), "root", json!(app.identity));
    let open = json!({"/v1/ready": {"skip_auth": true}});
    expect(node.set("api", open), "open_routes", json!(["/v1/ready"]));
    fs::copy(Pki::create().ca_file(), node.path("ca.crt")).unwrap();
    expect(&node, "authorities", authority(&node));
    expect(node.set("tls.auth", "off"), "authorities", Value::Null);
    // Neither an edit while the server is down nor a flag gets round it.
    expect(node.stop().start_with(&["--root", "disabled"]), "root", Value::Null);
    assert_eq!(verify(node.stop()), 0);
}

#[test]
fn a_change_that_cannot_be_logged_waits_for_the_disk() {
    let (mut node, app) = node_with_app();
    let disk = SmallDisk::attach(&mut node, 4);
    node.set("state", "disk/state").init().start();
    let client = node.client(&app);
    // Too long for the room that is left in the file's last page.
    let rules = Vec::from_iter(
        (0..1000).map(|_| format!("/v1/key/create/{}", hex::encode(rand::random::<[u8; 20]>()))),
    );
    disk.fill(0);
    node.set("policy.app.allow", rules.clone());
    let refusal = node.wait_for_line("keeping the old settings");
    assert!(refusal.contains("cannot write the audit log"), "{refusal}");
    assert_eq!(configurations(&node).len(), 1);

    disk.clear();
    eventually("the new rules hold", || client.get("/v1/key/describe/app-1").status == 403);
    eventually("they are logged", || configurations(&node).len() == 2);
    assert_eq!(configurations(&node)[1]["policies"]["app"]["allow"], json!(rules));

    node.stop().set("tls.auth", "off");
    disk.fill(0);
    let error = node.local(&["server"]).fails();
    assert!(error.contains("cannot write the audit log"), "{error}");
}
