//! `kesbox backup` and `kesbox store restore`

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use kesbox_harness::{Etcd, Fault, FaultyHsm, Load};

use super::*;

#[test]
fn status_counts_the_versions_that_are_in_no_backup() {
    let node = Node::running();
    let client = node.root_client();
    let expect = |count: u64| {
        eventually("the count is right", || {
            status(&node)["store"]["versions_in_no_backup"] == count
        });
    };
    client.create_key("a");
    client.create_key("b");
    change(&client, "rotate", "a").ok();
    delete(&client, "b").ok();
    expect(3);
    assert_eq!(status(&node)["store"]["last_backup"], Value::Null);

    // A backup that was not written does not count, and none replaces a file.
    node.local(&["backup", "no-such-folder/first"]).fails();
    assert!(node.local(&["backup", "keys.db"]).fails().contains("exists already"));
    client.create_key("c");
    expect(4);

    assert!(node.local(&["backup", "first"]).succeeds().contains("3 keys with 4 versions"));
    expect(0);
    assert!(status(&node)["store"]["last_backup"].is_string());
    change(&client, "rotate", "c").ok();
    expect(1);
}

#[test]
fn a_store_moves_from_sqlite_to_etcd_and_back() {
    let (mut node, etcd) = (Node::running(), Etcd::cluster(3));
    let client = node.root_client();
    let mut samples = vec![Sample::of_new_key(&client, "a"), Sample::of_new_key(&client, "gone")];
    change(&client, "rotate", "a").ok();
    delete(&client, "gone").ok();
    node.local(&["backup", "from-sqlite"]).succeeds();

    // The node recognises its own history in the other store, so there is nothing to accept.
    etcd.attach(node.stop()).local(&["store", "restore", "from-sqlite"]).succeeds();
    let client = node.start().root_client();
    change(&client, "restore", "gone").ok();
    samples.extend([Sample::of(&client, "a"), Sample::of_new_key(&client, "b")]);
    all_open(&node, &samples);
    assert!(node.local(&["store", "restore", "from-sqlite"]).fails().contains("is not empty"));
    node.local(&["backup", "from-etcd"]).succeeds();

    let mut fresh = node.sibling();
    fresh.local(&["store", "restore"]).arg(node.path("from-etcd")).succeeds();
    all_open(fresh.start(), &samples);
    assert!(node.local(&["backup", "again"]).succeeds().contains("3 keys with 4 versions"));
}

#[test]
fn a_backup_taken_during_writes_is_one_moment_of_the_store() {
    let node = Node::running();
    let (client, count) = (node.root_client(), AtomicUsize::new(0));
    let load = Load::start(move || {
        client.create_key(&format!("key-{:06}", count.fetch_add(1, Relaxed)));
        Ok(())
    });
    load.wait_for_rounds(10);
    node.local(&["backup", "busy"]).succeeds();
    load.finish().assert_no_failures();

    let mut fresh = node.sibling();
    fresh.local(&["store", "restore"]).arg(node.path("busy")).succeeds();
    let client = fresh.start().root_client();
    let names = client.get("/v1/key/list/").json()["names"].take();
    let count = Rows::of(&fresh).paths("journal/").len() - 1;
    assert_eq!(names, json!(Vec::from_iter((0..count).map(|n| format!("key-{n:06}")))));
    assert!(count > 10);
    Sample::of(&client, &format!("key-{:06}", count - 1)).opens(&client);
}

#[test]
fn a_damaged_backup_restores_nothing_and_an_hsm_outage_still_leaves_a_copy() {
    let mut node = Node::configured();
    let hsm = FaultyHsm::attach(&mut node);
    let sample = Sample::of_new_key(&node.init().start().root_client(), "key");
    hsm.fail(Fault::Code(0x30));
    assert!(node.local(&["backup", "copy"]).fails().contains("written, but is not checked"));

    let (mut fresh, whole) = (node.sibling(), fs::read(node.path("copy")).unwrap());
    let mut altered = whole.clone();
    altered[whole.len() - 40] ^= 1;
    let database = fs::read(node.path("keys.db")).unwrap();
    for (content, reason) in [
        (&whole[..whole.len() - 1], "cut short"),
        (&altered, "is damaged"),
        (&database, "not a file made by `kesbox backup`"),
    ] {
        fs::write(fresh.path("bad"), content).unwrap();
        assert!(fresh.local(&["store", "restore", "bad"]).fails().contains(reason), "{reason}");
        assert!(!fresh.path("keys.db").exists());
    }
    fresh.local(&["store", "restore"]).arg(node.path("copy")).succeeds();
    all_open(fresh.start(), [&sample]);
}
