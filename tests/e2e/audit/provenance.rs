//! From a past request to the people who allowed it.

use std::fs;

use kesbox_harness::{Fleet, eventually, kesbox};

use super::*;
use crate::signing::office::Office;

#[test]
fn a_request_leads_to_its_bundle_and_signers_after_a_rotation() {
    let (fleet, mut node) = (Fleet::create(), Node::configured());
    let app = node.pki.client();
    let policies = |allow| json!({"app": {"allow": [allow], "identities": [app.identity]}});
    let first = fleet.release(1, &node.root.identity, policies("/v1/key/*/app-*"));
    let old_trust = fs::read(fleet.trust_file()).unwrap();
    let client = fleet.attach(&mut node).init().start().client(&app);
    eventually("the bundle is active", || {
        client.post("/v1/key/create/app-1", json!({})).status == 200
    });
    let provenance = |digest: &str| {
        json_lines(&node.local(&["audit", "bundle", digest, "--json"]).succeeds()).remove(0)
    };

    fleet.rotate(&fleet.primary).succeeds();
    fleet.resign(&fleet.primary).succeeds();
    eventually("the new signature is logged", || {
        !provenance(&first.digest)["signings"][2].is_null()
    });
    fleet.retire(&fleet.primary).succeeds();
    let second = fleet.release(2, &node.root.identity, policies("/v1/status"));
    eventually("access ends", || client.post("/v1/key/generate/app-1", json!({})).status == 403);
    let signings = provenance(&first.digest)["signings"].clone();
    let signings = signings.as_array().unwrap().iter();
    let signings: Vec<_> = signings.map(|s| json!([s["holder"], s["key_version"]])).collect();
    assert_eq!(json!(signings), json!([["ann", "v1"], ["bob", "v1"], ["ann", "v2"]]));

    // From here on there is only an export: no node, artifact store or old key.
    let export = fleet.path("audit.zst");
    assert_eq!(verify(node.stop()), 0);
    assert_eq!(
        show(&node, &["--status", "403"]).last().unwrap()["policy_bundle_sha256"],
        second.digest
    );
    assert!(show(&node, &["--changes"]).iter().any(|change| change["action"] == "trust"));
    node.local(&["audit", "export"]).arg("-o").arg(&export).succeeds();
    drop(node);
    fs::remove_dir_all(&fleet.store).unwrap();

    let audit = |args: &[&str]| kesbox().arg("audit").args(args).arg(&export).succeeds();
    let shown = audit(&["show", "--key", "app-1", "--status", "200"]);
    let (primary, secondary) = (Fleet::PRIMARY, Fleet::SECONDARY);
    for text in
        [&first.digest, "SEC-1", &format!("{primary} v1 (ann)"), &format!("{secondary} v1 (bob)")]
    {
        assert!(shown.contains(text), "{text} is not in\n{shown}");
    }
    assert!(!shown.contains("SEC-2"), "{shown}");

    let saved = fleet.path("saved.tar.gz");
    audit(&["bundle", &first.digest, "--output", saved.to_str().unwrap()]);
    fs::write(fleet.trust_file(), old_trust).unwrap();
    assert!(fleet.command(&["bundle", "verify"]).arg(saved).succeeds().contains(&first.digest));
}

#[test]
#[ignore = "needs conda-forge"]
fn the_signed_input_finds_the_signing_events_in_vault() {
    let (office, mut node) = (Office::open(), Node::configured());
    let vault_log = office.fleet.path("vault-audit.log");
    office
        .vault
        .post("sys/audit/file", json!({"type": "file", "options": {"file_path": vault_log}}));
    office
        .vault
        .cli(&["secrets", "tune", "-audit-non-hmac-request-keys=input", "transit"])
        .succeeds();
    office.release(1);
    let bundle = office.release(2);
    office.fleet.attach(&mut node).init().start();
    show_when(&node, &["--bundle", &bundle.digest], 2);

    let shown = node.local(&["audit", "bundle", &bundle.digest]).succeeds();
    let input = shown.lines().find_map(|line| line.strip_prefix("Signed input")).unwrap().trim();
    let events = json_lines(&fs::read_to_string(vault_log).unwrap());
    let signers: Vec<_> = (events.iter())
        .filter(|event| event["type"] == "response" && event["request"]["data"]["input"] == input)
        .map(|event| json!([event["request"]["path"], event["auth"]["entity_id"]]))
        .collect();
    let expected = json!([
        [format!("transit/sign/{}", Fleet::PRIMARY), office.ann.entity],
        [format!("transit/sign/{}", Fleet::SECONDARY), office.bob.entity],
    ]);
    assert_eq!(json!(signers), expected);
}
