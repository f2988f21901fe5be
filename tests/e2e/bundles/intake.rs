//! What a node asks of new content, and what it still loads because an earlier release took it.

use std::fs;

use ed25519_dalek::pkcs8::EncodePublicKey;
use ed25519_dalek::{Signer as _, SigningKey};
use kesbox::bundles::read_bundle;
use kesbox_harness::{Bundle, Node, Run, Signer, assert_mentions, b64, eventually};
use kesbox_policy::{Candidate, KeyVersion, Manifest, Role, Signature, UnverifiedBundle};
use serde_json::{Value, json};

use super::site::*;

const WEAK: &str = "/v1/key/{delete,improt}/*";
const LAST_EXACT: u64 = (1 << 53) - 1;

fn key_of(role: Role) -> SigningKey {
    SigningKey::from_bytes(&[role as u8; 32])
}

fn edit_trust(site: &Site, edit: impl FnOnce(&mut Vec<Value>)) {
    let file = site.fleet.trust_file();
    let mut trust: Value = serde_json::from_slice(&fs::read(&file).unwrap()).unwrap();
    edit(trust["trusted_signers"].as_array_mut().unwrap());
    fs::write(site.fleet.path("next-trust"), trust.to_string()).unwrap();
    fs::rename(site.fleet.path("next-trust"), file).unwrap();
}

/// A site that also trusts two signers whose tools check nothing.
fn with_careless_signers() -> Site {
    let site = Site::configured();
    for folder in ["artifacts/bundles", "artifacts/fleets"] {
        fs::create_dir(site.fleet.path(folder)).unwrap();
    }
    edit_trust(&site, |signers| {
        signers.extend(Role::BOTH.map(|role| {
            let key = b64(key_of(role).verifying_key().to_public_key_der().unwrap());
            json!({"name": format!("old-{role}"), "holder": role, "key_versions": {"v1": key}})
        }));
    });
    site
}

fn carelessly_signed(site: &Site, version: u64, author: &str, deny: &[&str]) -> Bundle {
    let (created_at, root) =
        ("2027-01-02T00:00:00Z".parse().unwrap(), site.node.root.identity.parse().ok());
    let manifest = Manifest::new("prod", version, created_at, author, "SEC-1", root);
    let mut policies = site.policies("a");
    policies["app"]["deny"] = json!(deny);
    let candidate = Candidate::build(&manifest, serde_json::from_value(policies).unwrap()).unwrap();
    let bundle = Role::BOTH.into_iter().fold(UnverifiedBundle::from(candidate), |bundle, role| {
        let signature = key_of(role).sign(bundle.digest().as_bytes()).to_bytes();
        let signer = format!("old-{role}");
        bundle.with_signature(role, Signature { signer, key_version: KeyVersion(1), signature })
    });
    let digest = bundle.digest().to_string();
    let file = site.fleet.path(&digest);
    fs::write(&file, bundle.to_archive()).unwrap();
    Bundle { file, digest }
}

#[test]
fn new_content_is_refused_for_a_weak_denial_a_leap_or_a_false_author() {
    let mut site = with_careless_signers();
    site.node.start();
    let too_high = carelessly_signed(&site, 100_000_000_000_001, "primary", &[]);
    assert_mentions(&site.fleet.publish(&too_high).fails(), &["rises too far"]);
    site.plant(&too_high);
    site.node.wait_for_line("rises too far");
    fs::remove_file(site.fleet.path("artifacts/fleets/prod")).unwrap();
    site.wait_for(&site.node, &site.release(1, "a"));

    for (version, author, deny, reason) in [
        (2, "primary", &[WEAK][..], "/v1/key/improt/*"),
        (100_000_000_000_002, "primary", &[], "at most 100000000000001"),
        (2, "zed", &[], "the author signs first"),
    ] {
        let bundle = carelessly_signed(&site, version, author, deny);
        assert_mentions(&site.push(&site.operator, &bundle).fails(), &[reason]);
        assert_mentions(&site.fleet.publish(&bundle).fails(), &[reason]);
    }
    // Damage to the bundle before it excuses only the comparison of versions.
    let pointer = fs::read_to_string(site.fleet.path("artifacts/fleets/prod")).unwrap();
    let published = Bundle { digest: pointer.trim().into(), file: "".into() };
    fs::write(site.fleet.stored(&published), "damaged").unwrap();
    for (author, deny, reason) in [("primary", &[WEAK][..], "improt"), ("zed", &[], "signs first")]
    {
        let bundle = carelessly_signed(&site, 2, author, deny);
        assert_mentions(&site.fleet.publish(&bundle).fails(), &[reason]);
    }
    site.push(&site.operator, &too_high).succeeds();
}

#[test]
fn neither_signer_signs_a_weak_denial() {
    let site = with_careless_signers();
    let bundle = carelessly_signed(&site, 1, "primary", &[WEAK]);
    let signed = read_bundle(&bundle.file).unwrap();
    let primary = signed.signature(Role::Primary).unwrap().clone();
    let half =
        UnverifiedBundle::from(signed.candidate().clone()).with_signature(Role::Primary, primary);
    fs::write(&bundle.file, half.to_archive()).unwrap();
    for signer in [&site.fleet.primary, &site.fleet.secondary] {
        assert_mentions(&site.fleet.sign(signer, &bundle).fails(), &["/v1/key/improt/*"]);
    }
}

#[test]
fn what_an_earlier_release_accepted_loads_shows_its_fault_and_can_be_succeeded() {
    let mut site = with_careless_signers();
    let old = carelessly_signed(&site, LAST_EXACT, "zed", &[WEAK]);
    fs::create_dir_all(site.node.path("state/bundles")).unwrap();
    fs::copy(&old.file, site.node.path("state/bundles/prod.tar.gz")).unwrap();
    site.plant(&old);
    site.node.start();
    site.wait_for_fault("rule_fault", "the active bundle needs mending");
    assert_eq!(site.metric("kesbox_bundle_fault{source=\"rules\"}"), 1.0);
    assert_mentions(&site.node.cli(&["status"]).fails(), &[WEAK]);
    let mut joined = site.join();
    for node in [&site.node, joined.start()] {
        assert_eq!(usable(&node.client(&site.app)), ["a"]);
        assert_eq!(node.client(&site.app).delete("/v1/key/delete/a").status, 403);
    }

    site.fleet.sign(&site.fleet.primary, &old).succeeds();
    site.fleet.publish(&old).succeeds();
    eventually("it is re-signed", || {
        site.status(&site.node)["active"]["signatures"][0]["holder"] == "ann"
    });

    let leap = site.signed(u64::MAX, "b");
    assert_mentions(&site.push(&site.operator, &leap).fails(), &["rises too far"]);
    site.wait_for(&joined, &site.release(LAST_EXACT + 1, "b"));
    assert_eq!(site.status(&joined)["rule_fault"], json!(null));
}

#[test]
fn a_removed_signer_brings_in_nothing_while_the_trust_file_waits_or_is_broken() {
    let (site, first) = Site::running();
    let by_ann = site.signed(2, "b");
    let carol = Signer::with_token("carol-primary", "carol", "ed25519");
    site.fleet.trust(&carol).succeeds();
    let mut behind = site.join();
    fs::copy(site.fleet.trust_file(), behind.path("trust.json")).unwrap();
    behind.set("bundles.trust", "trust.json").start();

    edit_trust(&site, |signers| signers.retain(|signer| signer["holder"] != "ann"));
    assert_mentions(&site.push(&site.operator, &by_ann).fails(), &["unknown signer"]);
    site.wait_for_fault("trust_fault", "would leave this node with no valid bundle");
    site.plant(&by_ann);
    site.wait_for_fault("artifact_fault", "unknown signer");

    let without_ann = fs::read(site.fleet.trust_file()).unwrap();
    fs::write(site.fleet.trust_file(), "{").unwrap();
    site.wait_for_fault("trust_fault", "EOF");
    assert_mentions(&site.push(&site.operator, &by_ann).fails(), &["trust file is mended"]);
    // Nor does it come by way of a node that still has the old file.
    behind.cli_as(&site.operator, &["bundle", "push"]).arg(&by_ann.file).succeeds();
    site.wait_for_fault("record_fault", "unknown signer");
    assert_eq!(site.status(&site.node)["active"]["digest"], *first.digest);

    fs::write(site.fleet.trust_file(), without_ann).unwrap();
    let mut manifest = site.manifest(3);
    manifest["author"] = json!("carol");
    let repair = site.fleet.build(&manifest, site.policies("a"));
    for signer in [&carol, &site.fleet.secondary] {
        site.fleet.sign(signer, &repair).succeeds();
    }
    site.plant(&repair);
    site.wait_for(&site.node, &repair);
}

#[test]
fn a_key_store_and_a_state_folder_belong_to_one_fleet() {
    let mut site = Site::configured();
    let mut early = site.join();
    early.set("bundles.fleet", "staging").start();
    let first = site.release(7, "a");
    site.node.start();
    site.wait_for(&site.node, &first);

    let mut manifest = site.manifest(1);
    manifest["fleet"] = json!("staging");
    let staging = site.fleet.signed(&manifest, site.policies("b"));
    early.cli_as(&site.operator, &["bundle", "push"]).arg(&staging.file).fails();
    early.wait_for_line("the key store belongs to fleet prod");
    assert_eq!(generate(&early.client(&site.app), "b"), 503);

    let refusal =
        |node: &mut Node| node.stop().set("bundles.fleet", "staging").local(&["server"]).fails();
    assert_mentions(&refusal(&mut early), &["the key store belongs to fleet prod"]);
    assert_mentions(&refusal(&mut site.node), &["state/bundles belongs to fleet prod"]);
}

#[test]
fn inline_policies_refuse_a_weak_denial_and_listings_obey_a_sound_one() {
    let mut node = Node::configured();
    let app = node.pki.client();
    node.set("keys", json!([{"name": "second"}, {"name": "secret-1"}])).init();
    node.policy("app", &["/v1/*"], &[WEAK], &[&app]);
    assert_mentions(&node.local(&["server"]).fails(), &["line", "/v1/key/improt/*"]);

    let hidden = format!("/v1/identity/list/{}", node.root.identity);
    node.policy("app", &["/v1/*"], &["/v1/*/list/secret*", &hidden], &[&app]);
    let client = node.policy("secret", &[], &[], &[]).start().client(&app);
    for prefix in ["", "*", "sec", "sec*"] {
        assert_eq!(
            client.get(&format!("/v1/key/list/{prefix}")).json()["names"],
            json!(["second"])
        );
    }
    assert_eq!(client.get("/v1/policy/list/").json()["names"], json!(["app"]));
    assert_eq!(client.get("/v1/identity/list/").json()["identities"], json!([app.identity]));
}
