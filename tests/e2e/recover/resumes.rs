//! A store that is made from a copy does not serve that copy's rules by itself.

use kesbox_harness::{Bundle, Credentials, Etcd, Fleet, Node, Run, assert_mentions, eventually};
use serde_json::{Value, json};

use super::{Custodians, back_up, lose_the_token};

fn listers(who: &[&Credentials]) -> Value {
    let identities = Vec::from_iter(who.iter().map(|it| &it.identity));
    json!({"app": {"allow": ["/v1/key/list/*"], "identities": identities}})
}

fn listing(node: &Node, who: &Credentials) -> u16 {
    node.client(who).get("/v1/key/list/").status
}

fn push(node: &Node, bundle: &Bundle) {
    node.cli(&["bundle", "push"]).arg(&bundle.file).succeeds();
}

#[test]
fn a_recovered_store_serves_only_after_a_bundle_that_resumes_it() {
    let (fleet, mut old) = (Fleet::create(), Node::configured());
    let ([app, early, late], root) =
        ([(); 3].map(|()| old.pki.client()), old.root.identity.clone());
    let first = fleet.release(1, &root, listers(&[&app, &early, &late]));
    let people = Custodians::of(fleet.attach(&mut old));
    old.start();
    eventually("the bundle is active", || listing(&old, &app) == 200);
    old.root_client().post(&format!("/v1/identity/block/{}", early.identity), json!({})).ok();
    let backup = back_up(&old, "backup");
    old.root_client().post(&format!("/v1/identity/block/{}", late.identity), json!({})).ok();
    let mut new = lose_the_token(&mut old);

    let elsewhere = people.recover(&backup, &new.sibling()).succeeds();
    let printed = people.recover(&backup, &new).succeeds();
    assert_mentions(&printed, &["in the copy of 2", "version 1", &first.digest, &early.identity]);
    fleet.attach(&mut new).set("bundles.store", Value::Null).start();
    let manifest = Fleet::resuming(&printed, 4, &root);
    let expect_held = |node: &Node| {
        assert_eq!([listing(node, &app), listing(node, &late)], [503; 2]);
        assert_mentions(&node.cli(&["status"]).fails(), &[manifest["resumes"].as_str().unwrap()]);
    };
    expect_held(&new);
    push(&new, &fleet.signed(&Fleet::manifest(2, &root), listers(&[&app, &late])));
    push(&new, &fleet.signed(&Fleet::resuming(&elsewhere, 3, &root), listers(&[&app, &late])));
    expect_held(new.restart());

    let resuming = fleet.build(&manifest, listers(&[&app, &early]));
    assert_mentions(&fleet.sign(&fleet.primary, &resuming).succeeds(), &["resumes service"]);
    fleet.sign(&fleet.secondary, &resuming).succeeds();
    push(&new, &resuming);
    eventually("it serves", || listing(&new, &app) == 200);
    assert_eq!([listing(&new, &early), listing(&new, &late)], [403; 2]);

    push(&new, &fleet.signed(&Fleet::manifest(5, &root), listers(&[&app])));
    new.restart();
    eventually("later bundles need not name it", || listing(&new, &app) == 200);
}

#[test]
fn a_restore_waits_too_unless_it_only_moves_the_store() {
    let (fleet, mut node) = (Fleet::create(), Node::configured());
    let (app, root) = (node.pki.client(), node.root.identity.clone());
    fleet.release(1, &root, listers(&[&app]));
    fleet.attach(&mut node).init().start();
    eventually("the bundle is active", || listing(&node, &app) == 200);
    let backup = back_up(node.stop(), "backup");

    node.set("keystore.sqlite.path", "moved.db");
    assert!(!node.local(&["store", "restore", "backup"]).succeeds().contains("resumes"));
    node.start();
    eventually("the moved store serves", || listing(&node, &app) == 200);

    let mut fresh = node.sibling();
    let printed = fresh.local(&["store", "restore"]).arg(backup).succeeds();
    assert_eq!(listing(fleet.attach(&mut fresh).start(), &app), 503);
    fleet.resume(&printed, 2, &root, listers(&[&app]));
    eventually("the restored store serves", || listing(&fresh, &app) == 200);
}

#[test]
fn a_node_that_has_missed_a_block_cannot_pass_a_restore_off_as_a_move() {
    let (fleet, mut node) = (Fleet::create(), Node::configured());
    let (app, root) = (node.pki.client(), node.root.identity.clone());
    fleet.release(1, &root, listers(&[&app]));
    fleet.attach(&mut node).init().start();
    eventually("the bundle is active", || listing(&node, &app) == 200);
    let (backup, mut stale) = (back_up(node.stop(), "backup"), node.sibling());
    stale.set("keystore.sqlite.path", node.path("keys.db").to_str());
    stale.local(&["init", "--join"]).succeeds();
    stale.local(&["store", "check"]).succeeds();
    node.start();
    eventually("the bundle is active", || listing(&node, &app) == 200);
    node.root_client().post(&format!("/v1/identity/block/{}", app.identity), json!({})).ok();

    stale.set("keystore.sqlite.path", "restored.db");
    assert_mentions(&stale.local(&["store", "restore"]).arg(backup).succeeds(), &["resumes: "]);
}

#[test]
fn a_move_within_etcd_needs_no_bundle_while_the_old_store_answers() {
    let (fleet, mut etcd, mut node) = (Fleet::create(), Etcd::cluster(1), Node::configured());
    let backup = back_up(fleet.attach(etcd.attach(&mut node)).init(), "backup");
    let waits = |node: &Node| {
        node.local(&["store", "restore"]).arg(&backup).succeeds().contains("resumes: ")
    };
    assert!(!waits(node.set("keystore.etcd.prefix", "moved")));
    etcd.kill_all();
    assert!(waits(node.set("keystore", json!({"sqlite": {"path": "keys.db"}}))));
}
