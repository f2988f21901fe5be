//! `kesbox store upgrade`, from stores that the first release's own binary made and is serving.

use kesbox_harness::{Etcd, Load, assert_mentions, b64};

use super::*;

const UPGRADE: &[&str] = &["store", "upgrade"];

fn first_release() -> Node {
    let mut node = Node::configured();
    node.use_first_release(true);
    node
}

fn formats(rows: &Rows) -> Vec<u8> {
    let paths = ["header".to_owned()].into_iter().chain(rows.paths("key/"));
    paths.map(|path| rows.get(&path).unwrap()[0]).collect()
}

#[test]
fn a_store_can_go_back_to_the_first_release_until_it_is_upgraded_and_then_shuts_it_out() {
    let mut node = first_release();
    let client = node.init().start().root_client();
    let (old, mac) = (Sample::of_new_key(&client, "key"), hmac(&client, "key"));
    let deleted = Sample::of_new_key(&client, "deleted");
    delete(&client, "deleted").ok();
    node.local(&["backup", "old.backup"]).succeeds();

    // As in an appliance's trial: the new release works, and then the old one again.
    let client = node.use_first_release(false).restart().root_client();
    change(&client, "rotate", "key").ok();
    let samples = [Sample::of(&client, "key"), Sample::of_new_key(&client, "new")];
    node.cli(&["key", "retire", "key", "1"]).succeeds();
    assert_mentions(&node.cli(&["key", "rotate", "--hmac", "key"]).fails(), &["store upgrade"]);
    prepare_rewrap(&mut node, "wrap-2");
    assert_mentions(&node.local(&["hsm", "rewrap"]).fails(), &["store upgrade"]);
    assert_mentions(&node.cli(&["status"]).succeeds(), &["format 1"]);
    let client = node.use_first_release(true).restart().root_client();
    change(&client, "restore", "key").ok();
    all_open(&node, samples.iter().chain([&old]));
    node.local(&["store", "check"]).succeeds();

    // This server is still the old one.
    let deletion = |node: &Node| versions(&node.root_client(), "deleted", "deletion");
    node.use_first_release(false).local(UPGRADE).succeeds();
    let rows = Rows::of(&node);
    let everything = || Vec::from_iter(rows.paths("").iter().map(|path| rows.get(path)));
    let converted = everything();
    assert_eq!(formats(&rows), [2; 4]);
    assert_eq!([change(&client, "rotate", "key").status, delete(&client, "new").status], [502; 2]);
    node.stop().use_first_release(true);
    for command in [&["server"][..], &["store", "mend", "old.backup"], &["store", "accept"]] {
        node.local(command).fails();
    }
    assert_mentions(&node.use_first_release(false).local(UPGRADE).succeeds(), &["already"]);
    assert_eq!(everything(), converted);

    // A backup of format 1 still mends.
    let before = deletion(node.start());
    rows.set("key/deleted/deleted", None);
    node.local(&["store", "mend", "old.backup"]).succeeds();
    assert_eq!(deletion(&node), before);
    change(&node.root_client(), "restore", "deleted").ok();
    all_open(&node, samples.iter().chain([&old, &deleted]));
    assert_eq!(hmac(&node.root_client(), "key"), mac);
}

#[test]
fn a_fleet_on_etcd_is_upgraded_a_node_at_a_time_and_fails_no_request() {
    let etcd = Etcd::cluster(1);
    let mut nodes = three_nodes(first_release(), |node| etcd.attach(node).use_first_release(true));
    let mut samples = vec![Sample::of_new_key(&nodes[0].root_client(), "busy")];
    let load_on = |node: &Node| Load::round_trips(node.root_client(), "busy");
    let mut loads = Vec::from_iter(nodes.iter().map(load_on));
    for index in 0..nodes.len() {
        loads.remove(0).finish().assert_no_failures();
        wait_until_ready(nodes[index].use_first_release(false).restart());
        loads.push(load_on(&nodes[index]));
        for (other, client) in nodes.iter().map(Node::root_client).enumerate() {
            change(&client, "rotate", "busy").ok();
            samples.push(Sample::of_new_key(&client, &format!("key-{index}-{other}")));
        }
    }

    let (client, mut count) = (nodes[1].root_client(), 0);
    loads.push(Load::start(move || {
        count += 1;
        Sample::of_new_key(&client, &format!("meanwhile-{count}")).opens(&client);
        Ok(())
    }));
    nodes[0].local(UPGRADE).succeeds();
    loads.into_iter().for_each(|load| load.finish().assert_no_failures());
    for node in &mut nodes {
        node.local(&["store", "check"]).succeeds();
        all_open(node.restart(), &samples);
        assert_eq!(status(node)["store"]["format"], 2);
    }
}

#[test]
fn an_upgrade_that_stops_at_any_write_serves_and_is_finished_by_the_next() {
    let (mut node, kes) = (first_release(), Kes::empty());
    let samples = Vec::from_iter((0..70).map(|n| Sample::of_kes_key(&kes, &format!("key-{n}"))));
    kes.migrate_to(node.init()).succeeds();
    node.use_first_release(false).start();
    delete(&node.root_client(), "key-0").ok();
    node.cli(&["key", "purge", "key-0", "1"]).succeeds();

    // The header, two batches of records, and the header again.
    let rows = Rows::of(&node);
    for writes in [0, 1, 1, 1] {
        let next = format!("journal/{:016}", rows.paths("journal/").len() + writes);
        let fault = format!(
            "CREATE TRIGGER fault BEFORE INSERT ON entries WHEN new.path = '{next}'
             BEGIN SELECT raise(FAIL, 'bad disk'); END"
        );
        rows.0.execute_batch(&fault).unwrap();
        node.local(UPGRADE).fails();
        rows.0.execute_batch("DROP TRIGGER fault").unwrap();
        all_open(node.restart(), &samples[1..]);
        assert_eq!(status(&node)["store"]["accepts_earlier_key"], writes > 0);
    }
    node.local(UPGRADE).succeeds();
    assert_eq!(formats(&rows), [2; 71]);
    // What was purged under the old store key is still known as purged.
    kes.migrate_to(&node).succeeds();
    describe(&node.root_client(), "key-0").is_error(404, ABSENT);
}

#[test]
fn a_key_that_the_first_release_let_be_planted_stops_encrypting_at_the_restore() {
    let mut node = first_release();
    let client = node.init().start().root_client();
    let (old, mac) = (Sample::of_new_key(&client, "key"), hmac(&client, "key"));
    delete(&client, "key").ok();
    client.post("/v1/key/import/key", json!({"key": b64([1; 32]), "cipher": "AES256"})).ok();

    let client = node.use_first_release(false).restart().root_client();
    change(&client, "restore", "key").ok();
    assert_eq!(generate(&client, "key").header("kesbox-key-version"), Some("3"));
    old.opens(&client);

    // Version 2 has another HMAC key, which must not take over.
    assert_mentions(&node.cli(&["key", "retire", "key", "1"]).fails(), &["store upgrade"]);
    node.local(UPGRADE).succeeds();
    node.cli(&["key", "retire", "key", "1"]).succeeds();
    assert_eq!(hmac(&client, "key"), mac);
}

#[test]
fn a_newer_format_is_called_newer_and_left_alone() {
    let mut node = Node::running();
    node.root_client().create_key("key");
    let rows = Rows::of(node.stop());
    node.local(&["backup", "good.backup"]).succeeds();
    for path in ["key/live/key", "header"] {
        let mut newer = rows.get(path);
        newer.as_mut().unwrap()[0] = 3;
        rows.set(path, newer.clone());
        for command in [&["store", "check"][..], &["store", "mend", "good.backup"]] {
            let said = node.local(command).fails();
            assert!(said.contains("newer release") && !said.contains("mend"), "{said}");
        }
        assert_eq!(rows.get(path), newer);
    }
}
