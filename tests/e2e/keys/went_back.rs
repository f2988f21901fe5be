//! A store that was put back to an older snapshot.

use kesbox_harness::Etcd;

use super::*;

/// Keys as they are at the snapshot.
fn before_the_snapshot(node: &Node) -> [Sample; 3] {
    ["kept", "rotated", "deleted"].map(|name| Sample::of_new_key(&node.root_client(), name))
}

fn after_the_snapshot(node: &Node) -> Sample {
    let client = node.root_client();
    change(&client, "rotate", "rotated").ok();
    delete(&client, "deleted").ok();
    Sample::of_new_key(&client, "lost")
}

fn expect_guard(node: &Node, kept: &Sample) {
    eventually("the node notices", || status(node)["store"]["went_back"] == true);
    let client = node.root_client();
    kept.opens(&client);
    for name in ["lost", "rotated", "deleted", "never"] {
        generate(&client, name).is_error(502, UNREADABLE);
        describe(&client, name).is_error(502, UNREADABLE);
    }
    change(&client, "create", "lost").is_error(502, "failed to create key");
    change(&client, "rotate", "kept").is_error(502, "failed to rotate key");
    delete(&client, "kept").is_error(502, "failed to delete key");
    assert_eq!(client.get("/v1/ready").status, 502);
}

fn accept_and_go_on(node: &Node, old: &[Sample]) {
    let wrong = node.local(&["store", "accept", "--confirm", "00000000"]).fails();
    assert!(wrong.contains("nothing has been changed"), "{wrong}");
    let shown = accept_loss(node);
    let line = |name: &str| shown.lines().find(|line| line.contains(&format!("key \"{name}\"")));
    for (name, seen) in [("lost", "created"), ("rotated", "rotated"), ("deleted", "deleted")] {
        assert!(line(name).unwrap().contains(&format!("this node saw it {seen} at")), "{shown}");
    }
    assert_eq!(line("kept"), None);

    wait_until_ready(node);
    all_open(node, old);
    describe(&node.root_client(), "never").is_error(404, ABSENT);
    node.root_client().create_key("never");
    node.local(&["store", "check"]).succeeds();
}

#[test]
fn sqlite_is_guarded_across_restarts_until_the_loss_is_shown_and_accepted() {
    let mut node = Node::running();
    let old = before_the_snapshot(&node);
    put_file(&node, "keys.db", "old.db");
    let lost = after_the_snapshot(&node);
    put_file(&node, "keys.db", "new.db");

    put_file(&node, "old.db", "keys.db");
    describe(&node.root_client(), "never").is_error(502, UNREADABLE);
    expect_guard(&node, &old[0]);

    // The right store is taken back without any ceremony.
    put_file(&node, "new.db", "keys.db");
    wait_until_ready(&node);
    all_open(&node, [&lost]);

    put_file(node.kill(), "old.db", "keys.db");
    expect_guard(node.start(), &old[0]);
    accept_and_go_on(&node, &old);
}

#[test]
fn new_writes_do_not_hide_that_etcd_went_back() {
    let (mut etcd, mut node) = (Etcd::cluster(3), Node::configured());
    let old = before_the_snapshot(etcd.attach(&mut node).init().start());
    let snapshot = etcd.snapshot("old");
    let lost = after_the_snapshot(&node);
    node.stop();
    etcd.restore(&snapshot);

    // A node that knows no better carries the store past where it was, and reuses a name.
    let mut newcomer = node.sibling();
    etcd.attach(&mut newcomer).local(&["init", "--join"]).succeeds();
    let client = newcomer.start().root_client();
    (0..10).for_each(|n| client.create_key(&format!("later-{n}")));
    let namesake = Sample::of_new_key(&client, "lost");

    expect_guard(node.start(), &old[0]);
    accept_and_go_on(&node, &old);
    all_open(&node, [&namesake]);
    assert_eq!(lost.decrypt(&node.root_client()).status, 400);
}

#[test]
fn a_running_node_notices_a_restored_etcd() {
    let (mut etcd, mut node) = (Etcd::cluster(1), Node::configured());
    let old = before_the_snapshot(etcd.attach(&mut node).init().start());
    let snapshot = etcd.snapshot("old");
    after_the_snapshot(&node);
    etcd.restore(&snapshot);
    expect_guard(&node, &old[0]);
    accept_and_go_on(&node, &old);
}

#[test]
fn a_single_lost_record_or_a_broken_journal_can_be_accepted() {
    let node = Node::running();
    let (client, rows) = (node.root_client(), Rows::of(&node));
    let kept = Sample::of_new_key(&client, "kept");
    client.create_key("lost");
    rows.set("key/live/lost", None);
    describe(&client, "lost").is_error(502, UNREADABLE);
    assert!(accept_loss(&node).contains("key \"lost\" is missing"));
    describe(&client, "lost").is_error(404, ABSENT);

    rows.edit(rows.paths("journal/").last().unwrap(), |entry| entry["changes"] = json!([]));
    change(&client, "create", "lost").is_error(502, "failed to create key");
    assert!(accept_loss(&node).contains("The store has gone back"));
    wait_until_ready(&node);
    client.create_key("lost");
    kept.opens(&client);
}
