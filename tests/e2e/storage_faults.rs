//! Each fault of the store or a disk shows under its own name, before any write has met it.

use kesbox_harness::{Etcd, Node, Run, Signal, SmallDisk, assert_mentions, eventually};
use serde_json::json;

fn has_fault(node: &Node, name: &str) -> bool {
    node.metric(&format!("kesbox_fault{{fault=\"{name}\"}}")) == 1.0
}

/// Waits for the metric, and expects the same name from `status` and `doctor`.
fn expect_fault(node: &Node, name: &str) -> String {
    eventually(name, || has_fault(node, name));
    let (status, doctor) = (node.cli(&["status"]).run(), node.local(&["doctor"]).run());
    assert_eq!([status.code, doctor.code], [Some(1); 2], "{status:?}\n{doctor:?}");
    assert_mentions(&status.stdout, &[name]);
    assert_mentions(&doctor.stdout, &[name]);
    status.stdout
}

fn expect_recovery(node: &Node) {
    eventually("status exits with 0", || node.cli(&["status"]).run().code == Some(0));
    node.root_client().create_key("afterwards");
}

fn on_small_disk(setting: &str, path: &str, mebibytes: usize) -> (Node, SmallDisk) {
    let mut node = Node::configured();
    let disk = SmallDisk::attach(&mut node, mebibytes);
    node.set(setting, path).init().start().root_client().create_key("key");
    (node, disk)
}

#[test]
fn a_disk_that_fills_up_and_then_turns_read_only() {
    let (node, disk) = on_small_disk("keystore.sqlite.path", "disk/keys.db", 8);
    disk.fill(500 << 10);
    expect_fault(&node, "disk_nearly_full");
    assert!(!has_fault(&node, "store_full"));
    assert_eq!(node.metric(r#"kesbox_disk_free_bytes{holds="store"}"#), 512_000.0);

    disk.fill(0);
    expect_fault(&node, "store_full");
    disk.clear();
    disk.remount("ro");
    expect_fault(&node, "store_read_only");
    node.root_client().generate("key", b"");
    node.root_client().get("/v1/ready").ok();
    disk.remount("rw");
    expect_recovery(&node);
}

#[test]
fn a_full_state_disk_brings_no_advice_to_remove_the_nodes_memory() {
    let (node, disk) = on_small_disk("state", "disk/state", 8);
    disk.fill(0);
    let shown = expect_fault(&node, "memory_unwritable");
    assert!(shown.contains("keep the file") && !shown.contains("remove it"), "{shown}");
    disk.clear();
    expect_recovery(&node);
}

#[test]
fn changes_stop_before_they_fill_the_disk_and_other_requests_go_on() {
    let (node, disk) = on_small_disk("state", "disk/state", 4);
    let client = node.root_client();
    disk.fill(128 << 10);
    let size = node.metric("kesbox_audit_changes_bytes");
    for _ in 0..50 {
        client.post("/v1/key/create/key", json!({})).is_error(400, "key already exists");
    }
    assert_eq!(node.metric("kesbox_audit_changes_bytes"), size);

    let replies = (0..400).map(|_| client.post("/v1/key/rotate/key", json!({})));
    let refusal = replies.into_iter().find(|reply| reply.status != 200).unwrap();
    refusal.is_error(503, "the disk is nearly full, so keys cannot be changed");
    assert!(has_fault(&node, "no_room_for_changes"));
    client.generate("key", b"");
    disk.clear();
    expect_recovery(&node);
}

#[test]
fn an_etcd_that_hangs_or_is_over_its_quota() {
    let (mut etcd, mut node) = (Etcd::cluster(1), Node::configured());
    etcd.attach(&mut node).init().start().root_client().create_key("key");
    etcd.signal(0, Signal::SIGSTOP);
    expect_fault(&node, "store_hung");
    assert_eq!(node.metric("kesbox_store_up"), 0.0);
    etcd.signal(0, Signal::SIGCONT);

    etcd.restart_with_quota(Some(4096));
    assert_mentions(&expect_fault(&node, "store_full"), &["alarm disarm"]);
    assert_mentions(&node.local(&["backup", "full"]).fails(), &["is a good backup", "quota"]);
    node.sibling().local(&["store", "restore"]).arg(node.path("full")).succeeds();
    node.root_client().generate("key", b"");
    etcd.restart_with_quota(None);
    eventually("the alarm is off", || etcd.ctl(&["alarm", "disarm"]).run().code == Some(0));
    expect_recovery(&node);
}

#[test]
fn a_key_that_is_no_longer_declared_is_not_created_when_the_store_is_back() {
    let (mut node, disk) = on_small_disk("keystore.sqlite.path", "disk/keys.db", 8);
    disk.remount("ro");
    for name in ["withdrawn", "wanted"] {
        node.set("keys", json!([{"name": name}])).signal(Signal::SIGHUP);
        node.wait_for_line(&format!("cannot create the declared key {name}"));
    }
    disk.remount("rw");
    let status_of = |name| node.root_client().get(&format!("/v1/key/describe/{name}")).status;
    eventually("the declared key is created", || status_of("wanted") == 200);
    // Longer than the pause between attempts.
    std::thread::sleep(std::time::Duration::from_secs(6));
    assert_eq!(status_of("withdrawn"), 404);
}
