//! Three nodes on one store, of either kind.

use std::time::Instant;

use kesbox_harness::{Etcd, Signal};

use super::*;

fn expect_one_store(nodes: &[Node; 3]) {
    let clients = nodes.each_ref().map(Node::root_client);
    let statuses = at_once(9, |racer| change(&clients[racer % 3], "create", "key").status);
    assert_eq!(statuses.iter().filter(|&&status| status == 200).count(), 1, "{statuses:?}");
    assert!(statuses.iter().all(|status| [200, 400].contains(status)), "{statuses:?}");

    // No waiting: a new key and a new version work on the other nodes at once.
    let opens_everywhere = |sample: Sample| clients.iter().for_each(|client| sample.opens(client));
    at_once(6, |racer| {
        let (own, name) = (&clients[racer % 3], format!("k{racer}"));
        clients.iter().for_each(|client| generate(client, &name).is_error(404, ABSENT));
        opens_everywhere(Sample::of_new_key(own, &name));
        for name in [name.as_str(), "key"] {
            change(own, "rotate", name).ok();
            opens_everywhere(Sample::of(own, name));
        }
    });
    assert_eq!(versions(&clients[2], "key", "id").len(), 7);

    for own in &clients {
        delete(own, "key").ok();
        let deleted = Instant::now();
        let is_gone = |client| generate(client, "key").status == 404;
        eventually("the delete arrives", || clients.iter().all(is_gone));
        eprintln!("a delete reached every node in {:.0?}", deleted.elapsed());
        change(own, "restore", "key").ok();
        opens_everywhere(Sample::of(own, "key"));
    }
}

#[test]
fn they_share_an_sqlite_file() {
    let folder = tempfile::tempdir().unwrap();
    let path = json!(folder.path().join("shared.db"));
    expect_one_store(&three_nodes(Node::configured(), |node| {
        node.set("keystore.sqlite.path", path.clone())
    }));
}

#[test]
fn they_share_etcd_through_reconnection_and_compaction() {
    let mut etcd = Etcd::cluster(3);
    let mut nodes = three_nodes(Node::configured(), |node| etcd.attach(node));
    expect_one_store(&nodes);
    let [one, sleeper, _] = nodes.each_ref().map(Node::root_client);
    let warm = Sample::of(&sleeper, "k0");

    // What this node sleeps through will no longer be in etcd's history.
    nodes[1].signal(Signal::SIGSTOP);
    delete(&one, "key").ok();
    one.create_key("later");
    etcd.kill_all();
    etcd.start_all();
    etcd.compact();
    nodes[1].signal(Signal::SIGCONT);
    eventually("the delete arrives", || generate(&sleeper, "key").status == 404);

    // Without a quorum warm keys work, nothing is called absent, and a node can start.
    etcd.kill(0);
    etcd.kill(1);
    describe(&sleeper, "never").is_error(502, UNREADABLE);
    warm.opens(&sleeper);
    assert_eq!(nodes[0].restart().root_client().get("/v1/ready").status, 504);
    etcd.start_all();
    wait_until_ready(&nodes[0]);
    all_open(&nodes[0], [&warm]);
}

#[test]
fn a_node_that_is_cut_off_serves_a_deleted_key_only_until_its_lease_ends() {
    let mut etcd = Etcd::cluster(3);
    let mut node = Node::configured();
    let mut cut_off = node.sibling();
    etcd.attach(&mut node).init().start();
    let follower = (etcd.leader() + 1) % 3;
    (etcd.attach(&mut cut_off).set("cache.expiry.any", "1h"))
        .set("keystore.etcd.endpoints", json!([etcd.endpoints()[follower]]));
    cut_off.local(&["init", "--join"]).succeeds();
    let (client, far) = (node.root_client(), cut_off.start().root_client());
    let sample = Sample::of_new_key(&client, "key");
    sample.opens(&far);

    etcd.kill(follower);
    delete(&client, "key").ok();
    sample.opens(&far);
    cut_off.set("cache.expiry.any", "3s").signal(Signal::SIGHUP);
    eventually("the lease ends", || sample.decrypt(&far).status == 502);
    assert_eq!(cut_off.metric("kesbox_cache_keys"), 0.0);

    etcd.start_all();
    eventually("it catches up", || {
        let status = sample.decrypt(&far).status;
        assert_ne!(status, 200);
        status == 404
    });
}
