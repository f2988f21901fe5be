//! Getting everything back on a new token.

use std::fs;

use kesbox_harness::{Etcd, Fleet, Node, Run, Token, eventually, kesbox, repository};
use serde_json::json;

use super::{Custodians, back_up, lose_the_token};
use crate::migrate::{Kes, assert_serves_the_vectors};

#[test]
fn released_shares_rebuild_every_key_after_the_token_is_destroyed() {
    let mut old = Node::configured();
    let people = Custodians::of(&old);
    Kes::with_vectors().migrate_to(&old).succeeds();
    let client = old.start().root_client();
    let mut sealed = Vec::new();
    for name in ["rotated", "deleted"] {
        client.create_key(name);
        sealed.push((name, client.generate(name, b"context")));
    }
    client.post("/v1/key/rotate/rotated", json!({})).ok();
    sealed.push(("rotated", client.generate("rotated", b"context")));
    client.delete("/v1/key/delete/deleted").ok();
    let versions = client.get("/v1/key/versions/rotated").ok().json();
    let backup = back_up(&old, "backup");
    let mut new = lose_the_token(&mut old);

    // No custodian's private key comes to the new machine.
    let to = new.command(&["recover", "new-key", "once.key"]).succeeds();
    for number in [1, 2] {
        let mut release = kesbox();
        release.args(["recover", "release", "--to", &to, "--identity"]).arg(people.key(number));
        let released = release.arg(people.share(number)).succeeds();
        fs::write(new.path(format!("{number}.age")), released.replace('\n', "\r\n")).unwrap();
    }
    let mut recover =
        new.local(&["recover", "--share", "1.age", "2.age", "--identity", "once.key"]);
    assert!(recover.arg("--backup").arg(&backup).succeeds().contains("14 keys with 15 versions"));

    new.local(&["store", "check"]).succeeds();
    let client = new.start().root_client();
    assert_serves_the_vectors(&client);
    assert_eq!(client.get("/v1/key/versions/rotated").ok().json(), versions);
    client.get("/v1/key/describe/deleted").is_error(404, "key does not exist");
    new.cli(&["key", "restore", "deleted"]).succeeds();
    for (name, key) in &sealed {
        assert_eq!(
            client.decrypt(name, &key.ciphertext, b"context").bytes("plaintext"),
            key.plaintext
        );
    }
    assert!(new.local(&["audit", "show", "--json"]).succeeds().contains("\"recover\""));

    // The same shares cover what the rebuilt store goes on to make.
    client.create_key("later");
    assert!(people.rehearse(&back_up(&new, "backup"), &[2, 3]).succeeds().contains("15 keys"));
}

#[test]
fn the_store_itself_serves_as_the_copy_on_the_same_node() {
    let mut node = Node::configured();
    let people = Custodians::of(&node);
    let client = node.start().root_client();
    client.create_key("key");
    let key = client.generate("key", b"");
    let blank = lose_the_token(&mut node);
    fs::copy(node.config_file(), node.path("old.yml")).unwrap();
    node.env("SOFTHSM2_CONF", blank.token.conf())
        .set("hsm.pin_file", json!(blank.token.pin_file()));

    let recover = |node: &Node| {
        people.present(&mut node.local(&["recover", "--store", "old.yml"]), &[2, 3]).run()
    };
    assert!(recover(&node).failure().contains("overwrites nothing"));
    recover(node.set("keystore.sqlite.path", "recovered.db")).success();
    let client = node.start().root_client();
    assert_eq!(client.decrypt("key", &key.ciphertext, b"").bytes("plaintext"), key.plaintext);
    client.create_key("later");
}

#[test]
fn a_node_notices_what_an_older_backup_lacked() {
    let mut node = Node::configured();
    let people = Custodians::of(&node);
    let backup = back_up(&node, "backup");
    node.start().root_client().create_key("after-the-backup");
    node.stop().set("keystore.sqlite.path", "recovered.db").set("hsm.key", Token::uri("wrap-2"));

    people.recover(&backup, &node).succeeds();
    assert!(node.local(&["store", "check"]).run().stdout.contains("after-the-backup"));
    assert_eq!(node.start().root_client().get("/v1/key/describe/after-the-backup").status, 502);
}

#[test]
fn recovery_is_no_way_round_dual_control() {
    let (fleet, mut old) = (Fleet::create(), Node::configured());
    let [app, leaked, officer] = [(); 3].map(|()| old.pki.client());
    let policies = json!({
        "app": {"allow": ["/v1/key/list/*"], "identities": [app.identity, leaked.identity]},
        "officer": {"allow": ["/v1/identity/block/*"], "identities": [officer.identity]},
    });
    let first = fleet.release(
        1,
        "disabled",
        json!({"app": {"allow": ["*"], "identities": [app.identity]}}),
    );
    fleet.release(2, "disabled", policies.clone());
    let people = Custodians::of(fleet.attach(&mut old));
    old.start();
    eventually("the bundle is active", || old.client(&app).get("/v1/key/list/").status == 200);
    old.client(&officer).post(&format!("/v1/identity/block/{}", leaked.identity), json!({})).ok();
    let backup = back_up(&old, "backup");
    let mut new = lose_the_token(&mut old);

    let printed = people.recover(&backup, &new).succeeds();
    new.policy("all", &["*"], &[], &[&app]);
    assert!(new.local(&["server"]).fails().contains("bundle"));

    fs::write(fleet.path("artifacts/fleets/prod"), &first.digest).unwrap();
    fleet.attach(new.set("policy", json!(null))).start();
    assert_eq!(new.client(&app).post("/v1/key/create/key", json!({})).status, 503);
    fleet.resume(&printed, 3, "disabled", policies);
    eventually("the bundle is active", || new.client(&app).get("/v1/key/list/").status == 200);
    assert_eq!(new.client(&app).post("/v1/key/create/key", json!({})).status, 403);
    assert_eq!(new.client(&leaked).get("/v1/key/list/").status, 403);
}

#[test]
fn a_rehearsal_needs_no_token_and_changes_nothing() {
    let mut node = Node::configured();
    let people = Custodians::of(&node);
    Kes::with_vectors().migrate_to(&node).succeeds();
    let backup = back_up(node.start(), "backup");
    lose_the_token(&mut node);
    let contents = || [backup.clone(), node.path("keys.db")].map(|file| fs::read(file).unwrap());
    let before = contents();

    assert!(people.rehearse(&backup, &[1, 2]).succeeds().contains("12 keys with 12 versions"));
    let mut on_the_store = node.command(&["recover", "rehearse", "--store", "config.yml"]);
    assert!(people.present(&mut on_the_store, &[1, 2, 3]).succeeds().contains("12 keys"));
    assert!(contents() == before);

    let shown = node.command(&["recover", "show", "--backup", "backup"]).succeeds();
    assert!(shown.contains("2 of 3") && shown.contains("ssh-ed25519 "), "{shown}");
}

/// The files are never regenerated: they stand for the ones in people's safes. The backup holds
/// the keys of the KES vectors, so the private key beside it protects nothing.
#[test]
fn a_backup_and_shares_from_release_0_1_still_recover_even_into_etcd() {
    let (etcd, mut node) = (Etcd::cluster(1), Node::configured());
    etcd.attach(&mut node);
    let files =
        ["--backup", "keys.backup", "--share", "1.age", "2.age", "--identity", "test-only.key"];
    let mut recover = node.local(&["recover"]);
    recover.args(files).current_dir(repository().join("tests/e2e/recover/release-0.1")).succeeds();
    assert_serves_the_vectors(&node.start().root_client());
}
