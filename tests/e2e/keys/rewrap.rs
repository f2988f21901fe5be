//! `kesbox hsm rewrap`

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use kesbox_harness::{Daemon, Etcd, FaultyHsm, Load, Signal};

use super::*;

const REWRAP: &[&str] = &["hsm", "rewrap"];

/// Reloads a node, and waits until it has as many HSM workers as the configuration asks for.
pub(super) fn reload(node: &Node, workers: usize) {
    node.signal(Signal::SIGHUP);
    eventually("the node has its workers", || node.worker_pids().len() == workers);
}

/// Creates keys and rotates one, and collects a sample of each version.
pub(super) fn keep_creating(node: &Node, samples: &Arc<Mutex<Vec<Sample>>>) -> Load {
    let (client, samples, count) = (node.root_client(), samples.clone(), AtomicUsize::new(0));
    client.create_key("rotating");
    Load::start(move || {
        let count = count.fetch_add(1, Relaxed);
        if count < 300 {
            change(&client, "rotate", "rotating").ok();
        }
        let made =
            [Sample::of_new_key(&client, &format!("new-{count}")), Sample::of(&client, "rotating")];
        samples.lock().unwrap().extend(made);
        Ok(())
    })
}

pub(super) fn migrated(node: &Node, count: usize) -> Vec<Sample> {
    let kes = Kes::empty();
    let samples = (0..count).map(|n| Sample::of_kes_key(&kes, &format!("old-{n}"))).collect();
    kes.migrate_to(node).succeeds();
    samples
}

#[test]
fn it_moves_a_serving_store_to_another_token_and_mechanism() {
    let (mut node, next) = (Node::running(), Token::create());
    let client = node.root_client();
    let old = migrated(&node, 150);
    delete(&client, "old-7").ok();
    assert!(node.local(REWRAP).fails().contains("`hsm.next`"));

    let (env, key) = (json!({"SOFTHSM2_CONF": next.conf()}), Token::uri("elsewhere"));
    node.set("hsm.next", json!({"key": key, "env": env, "mechanism": "rsa-oaep-sha1"}));
    assert!(node.local(REWRAP).fails().contains("--prepare"));
    node.local(&["hsm", "rewrap", "--prepare"]).succeeds();
    reload(&node, 2);

    let new = Arc::default();
    let loads = [Load::round_trips(client.clone(), "old-0"), keep_creating(&node, &new)];
    assert!(node.local(REWRAP).succeeds().contains("now need only"));
    node.set("hsm", json!({"module": Token::MODULE, "pin_file": next.pin_file(), "key": key, "env": env, "mechanism": "rsa-oaep-sha1"}));
    reload(&node, 1);
    loads.map(Load::finish).iter().for_each(|tally| tally.assert_no_failures());

    fs::remove_dir_all(node.stop().token.objects()).unwrap();
    change(&node.start().root_client(), "restore", "old-7").ok();
    all_open(&node, old.iter().chain(new.lock().unwrap().iter()));
}

#[test]
fn it_can_be_killed_resumed_and_reversed() {
    let mut node = Node::configured();
    let hsm = FaultyHsm::attach(&mut node);
    let samples = migrated(node.init(), 240);
    prepare_rewrap(&mut node, "wrap-2");
    let kill_after_writes = |node: &Node, writes: usize| {
        let rows = Rows::of(node);
        let goal = rows.paths("journal/").len() + writes;
        hsm.change(|faults| faults.latency = Duration::from_millis(15));
        let mut rewrap = Daemon::start(&mut node.local(REWRAP));
        rewrap.wait_for("it writes", |_| (rows.paths("journal/").len() >= goal).then_some(()));
        rewrap.end(Signal::SIGKILL);
        hsm.change(|faults| faults.latency = Duration::ZERO);
    };

    // The header, and then one batch.
    kill_after_writes(&node, 2);
    assert_eq!(status(node.start())["hsm"]["rewrapping"], true);
    all_open(&node, &samples);
    node.stop();

    // With half of the keys at hand, neither end may claim success or lose anything.
    node.set("hsm.next", Value::Null);
    assert_eq!(status(node.start())["hsm"]["rewrapping"], true);
    change(&node.root_client(), "create", "refused").is_error(502, "failed to create key");
    node.stop().set("hsm.key", Token::uri("wrap-2"));
    prepare_rewrap(&mut node, "wrap-3");
    assert!(node.local(REWRAP).fails().contains("rewrap to another key is unfinished"));

    node.set("hsm.next.key", Token::uri("wrap-1"));
    kill_after_writes(&node, 1);
    node.set("hsm.key", Token::uri("wrap-1")).set("hsm.next.key", Token::uri("wrap-2"));
    kill_after_writes(&node, 2);
    node.local(REWRAP).succeeds();
    assert!(node.local(REWRAP).succeeds().starts_with("Moved 0 versions. All 240 keys"));

    node.set("hsm.next", Value::Null);
    assert!(node.local(&["server"]).fails().contains("does not hold this store's wrapping key"));
    adopt_next(&mut node, "wrap-2");
    assert_eq!(status(node.start())["hsm"]["rewrapping"], false);
    all_open(&node, &samples);
}

#[test]
fn it_reports_no_success_while_one_record_needs_the_old_key() {
    let mut node = Node::running();
    let samples = ["a", "b", "c"].map(|name| Sample::of_new_key(&node.root_client(), name));
    node.stop().local(&["backup", "good.backup"]).succeeds();
    Rows::of(&node).edit("key/live/b", |record| record["last_number"] = json!(9));
    prepare_rewrap(&mut node, "wrap-2");
    let error = node.local(REWRAP).fails();
    assert!(error.contains("1 of 3 keys could not be moved") && error.contains("/b"), "{error}");

    node.local(&["store", "mend", "good.backup"]).succeeds();
    assert!(node.local(REWRAP).succeeds().starts_with("Moved 1 versions"));
    adopt_next(&mut node, "wrap-2");
    all_open(node.start(), &samples);
}

#[test]
fn on_etcd_it_misses_nothing_that_another_node_creates_meanwhile() {
    let (etcd, mut node) = (Etcd::cluster(1), Node::configured());
    let old = migrated(etcd.attach(&mut node).init(), 300);
    prepare_rewrap(&mut node, "wrap-2");
    let mut other = node.sibling();
    etcd.attach(&mut other).set("hsm.next.key", Token::uri("wrap-2"));
    other.local(&["init", "--join"]).succeeds();

    let new = Arc::default();
    let load = keep_creating(other.start(), &new);
    node.local(REWRAP).succeeds();
    load.finish().assert_no_failures();

    adopt_next(&mut node, "wrap-2");
    all_open(node.start(), old.iter().chain(new.lock().unwrap().iter()));
}

#[test]
fn a_missing_record_holds_it_up_and_one_under_the_retired_key_can_be_mended() {
    let mut node = Node::running();
    let sample = Sample::of_new_key(&node.root_client(), "key");
    let rows = Rows::of(node.stop());
    let under_old_key = rows.get("key/live/key");
    rows.set("key/live/key", None);
    prepare_rewrap(&mut node, "wrap-2");
    assert!(node.local(REWRAP).fails().contains("1 of 1 keys could not be moved"));

    rows.set("key/live/key", under_old_key.clone());
    node.local(REWRAP).succeeds();
    adopt_next(&mut node, "wrap-2");
    node.local(&["backup", "new.backup"]).succeeds();
    rows.set("key/live/key", under_old_key);
    node.local(&["store", "mend", "new.backup"]).succeeds();
    all_open(node.start(), [&sample]);
}
