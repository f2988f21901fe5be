//! The continuous copy: what reaches it, and what stops when it is away.

mod places;
mod upkeep;
mod vanishing;

use std::fs;
use std::path::{Path, PathBuf};

use kesbox_harness::{
    DataKey, Fleet, Node, Reply, Run, Token, assert_mentions, eventually, eventually_some,
};
use serde_json::{Value, json};

use super::{Custodians, database, destroy_the_token, lose_the_token};

const NOT_COPIED: &str = "the continuous copy (backup.to) cannot be written, so keys cannot be \
    created or rotated; `kesbox status` says why";

type Sample = (String, DataKey);

/// A running node, whose copy is in its folder `copy`.
fn with_a_copy() -> (Node, Custodians, PathBuf) {
    let mut node = Node::configured();
    let people = Custodians::of(node.set("backup.to", "copy"));
    follows(node.start());
    let copy = node.path("copy");
    (node, people, copy)
}

fn status(node: &Node) -> Value {
    node.root_client().get("/v1/node/status").json()
}

#[track_caller]
fn follows(node: &Node) {
    eventually("the copy is up to date", || {
        let status = status(node);
        status["copy"]["writes_behind"] == 0 && status["faults"]["copy_failing"].is_null()
    });
}

fn change(node: &Node, operation: &str, name: &str) -> Reply {
    node.root_client().post(&format!("/v1/key/{operation}/{name}"), json!({}))
}

#[track_caller]
fn sample_after(node: &Node, operation: &str, name: &str) -> Sample {
    // A slow machine may still be beginning or repairing the copy.
    let attempt = || Some(change(node, operation, name)).filter(|reply| reply.status != 503);
    eventually_some("the copy takes the change", attempt).ok();
    (name.into(), node.root_client().generate(name, b""))
}

#[track_caller]
fn all_open(node: &Node, samples: &[Sample]) {
    let client = node.root_client();
    for (name, key) in samples {
        let reply = client.decrypt(name, &key.ciphertext, b"");
        assert_eq!(reply.status, 200, "{name}: {}", reply.text);
        assert_eq!(reply.bytes("plaintext"), key.plaintext, "{name}");
    }
}

/// Creates are refused, and `status` gives this reason.
#[track_caller]
fn expect_refusal(node: &Node, reason: &str) {
    change(node, "create", "refused").is_error(503, NOT_COPIED);
    eventually(reason, || {
        status(node)["faults"]["copy_failing"].as_str().is_some_and(|why| why.contains(reason))
    });
}

fn files(folder: &Path) -> Vec<PathBuf> {
    let mut files = Vec::from_iter(fs::read_dir(folder).unwrap().map(|it| it.unwrap().path()));
    files.sort();
    files
}

fn is_full(file: &Path) -> bool {
    file.to_str().unwrap().contains(".full.")
}

#[test]
fn keys_deletes_bundles_and_blocks_outlive_the_machine() {
    let (fleet, mut old) = (Fleet::create(), Node::configured());
    let (leaked, root) = (old.pki.client(), old.root.identity.clone());
    let policies = json!({"app": {"allow": ["/v1/key/list/*"], "identities": [leaked.identity]}});
    fleet.release(1, &root, policies.clone());
    let (people, copy) = (Custodians::of(fleet.attach(&mut old)), fleet.path("copy"));
    old.start();
    eventually("it serves", || old.root_client().get("/v1/ready").status == 200);
    let mut samples = vec![sample_after(&old, "create", "before-the-copy")];
    for said in [old.cli(&["status"]).succeeds(), old.local(&["doctor"]).succeeds()] {
        assert_mentions(&said, &["a dead disk would cost", "the 1 key versions"]);
    }

    follows(old.set("backup.to", copy.to_str()));
    assert_eq!(old.metric("kesbox_versions_in_no_backup"), 0.0);
    assert_mentions(&old.local(&["doctor"]).succeeds(), &["reads back whole", "own disk"]);
    samples.push(sample_after(&old, "create", "a-telling-name"));
    sample_after(&old, "create", "deleted");
    let latest = fleet.release(2, &root, policies.clone());
    eventually("it has the bundle", || status(&old)["bundles"]["active"]["version"] == 2);

    // While the place is away, only new versions are refused.
    fs::rename(&copy, fleet.path("away")).unwrap();
    expect_refusal(&old, "its folder must exist");
    change(&old, "rotate", "a-telling-name").is_error(503, NOT_COPIED);
    assert_mentions(&old.cli(&["status"]).fails(), &["copy_failing"]);
    let client = old.restart().root_client();
    eventually("it serves", || client.get("/v1/ready").status == 200);
    samples.push(("a-telling-name".into(), client.generate("a-telling-name", b"")));
    client.delete("/v1/key/delete/deleted").ok();
    client.post(&format!("/v1/identity/block/{}", leaked.identity), json!({})).ok();
    fs::rename(fleet.path("away"), &copy).unwrap();
    follows(&old);
    samples.push(sample_after(&old, "rotate", "a-telling-name"));
    old.kill();

    for file in files(&copy) {
        let text = String::from_utf8_lossy(&fs::read(file).unwrap()).into_owned();
        assert!(!["a-telling-name", "bundle/", &root].iter().any(|clear| text.contains(clear)));
    }
    let mut new = destroy_the_token(&old);
    assert_mentions(&people.rehearse(&copy, &[1, 2]).succeeds(), &["3 keys with 4 versions"]);
    let shown = new.command(&["recover", "show", "--backup"]).arg(&copy).succeeds();
    assert_mentions(&shown, &["2 of 3"]);
    new.command(&["recover", "pack", "--out", "packed", "--backup"]).arg(&copy).succeeds();
    let packed = people.rehearse(&new.path("packed"), &[1, 2]).succeeds();
    assert_mentions(&packed, &["3 keys with 4 versions", &leaked.identity]);
    let printed = people.recover(&copy, &new).succeeds();
    assert_mentions(&printed, &[&latest.digest, &leaked.identity]);
    new.local(&["store", "check"]).succeeds();
    fleet.resume(&printed, 3, &root, policies);
    let client = fleet.attach(&mut new).start().root_client();
    eventually("it serves", || client.get("/v1/ready").status == 200);
    all_open(&new, &samples);
    assert_eq!(client.get("/v1/key/describe/deleted").status, 404);
    assert_eq!(new.client(&leaked).get("/v1/key/list/").status, 403);
    client.create_key("without-a-copy");
}

#[test]
fn with_the_hsm_alone_the_copy_mends_and_restores() {
    let (mut node, _, copy) = with_a_copy();
    let samples = [sample_after(&node, "create", "key"), sample_after(&node, "rotate", "key")];
    node.stop();
    let damage = "UPDATE entries SET value = x'00' WHERE path = 'key/live/key'";
    database(&node).execute(damage, []).unwrap();
    assert_mentions(&node.local(&["store", "mend", "copy"]).succeeds(), &["Put back"]);
    all_open(node.start(), &samples);
    node.stop();

    let mut fresh = node.sibling();
    fresh.set("backup.to", copy.to_str()).local(&["store", "restore"]).arg(&copy).succeeds();
    all_open(fresh.start(), &samples);
    sample_after(&fresh, "rotate", "key");
    assert!(Node::configured().local(&["store", "restore"]).arg(&copy).run().code == Some(1));
}

#[test]
fn a_standby_alone_opens_what_was_made_at_the_last_moment() {
    let mut node = Node::configured();
    node.set("backup.to", "copy").set("hsm.standby", json!([{"key": Token::uri("standby")}]));
    follows(node.init().start());
    let samples = [sample_after(&node, "create", "key"), sample_after(&node, "rotate", "key")];
    let mut fresh = node.kill().sibling();
    fresh.set("hsm.key", Token::uri("standby"));
    fresh.local(&["store", "restore"]).arg(node.path("copy")).succeeds();
    all_open(fresh.start(), &samples);
}
