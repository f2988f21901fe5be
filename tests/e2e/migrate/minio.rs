//! The documented cut-over, under the real MinIO.
//!
//! A kesbox filled from the same KES store stands in for KES. The two nodes share no token or store.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use kesbox_harness::{Balancer, Minio, Node, Run, Token, eventually};

use super::Kes;

/// The store, the server that serves it, and a kesbox that is only configured.
fn sides() -> (Kes, Node, Node) {
    let (kes, mut old) = (Kes::with_vectors(), Node::configured());
    let new = Node::with(old.pki.clone(), Token::create().into(), old.root.clone());
    kes.migrate_to(old.init()).succeeds();
    old.start();
    (kes, old, new)
}

/// An object whose content is its name.
fn write(minio: &Minio, object: &str) {
    minio.mc(&["pipe", "--part-size", "5MiB", object]).run_with_input(object.as_bytes()).success();
    assert!(minio.mc(&["stat", object]).succeeds().contains("SSE-"));
}

#[test]
#[ignore = "needs conda-forge"]
fn a_distributed_minio_keeps_its_endpoint_and_works_on_while_what_is_behind_it_changes() {
    let (kes, mut old, mut new) = sides();
    let (endpoint, mut nodes) = (Balancer::before(old.address()), Minio::cluster::<4>());
    for node in &mut nodes {
        node.use_kms(&[&old], &old.root, "created");
        node.env("MINIO_KMS_KES_ENDPOINT", endpoint.url()).launch();
    }
    nodes.iter_mut().for_each(|node| _ = node.wait_until_it_serves());
    for node in &nodes {
        node.mc(&["ready", "local"]).succeeds();
    }
    nodes[0].make_bucket("moved");
    nodes[0].mc(&["encrypt", "set", "sse-s3", "local/moved"]).succeeds();

    let object = |number| format!("local/moved/{number}");
    let (written, last) = (AtomicUsize::new(0), AtomicUsize::new(500));
    std::thread::scope(|scope| {
        let load = scope.spawn(|| {
            for number in (0..).take_while(|&number| number < last.load(SeqCst)) {
                write(&nodes[number % 4], &object(number));
                let earlier = object(number / 2);
                assert_eq!(nodes[(number + 1) % 4].mc(&["cat", &earlier]).succeeds(), earlier);
                written.fetch_add(1, SeqCst);
            }
        });
        eventually("each node has written", || load.is_finished() || written.load(SeqCst) >= 4);
        kes.migrate_to(new.init()).succeeds();
        endpoint.point_at(new.start().address());
        old.stop();
        last.store(written.load(SeqCst) + 5, SeqCst);
    });

    // The others would wait for ever for a node whose variables differ from theirs.
    let restarted = nodes[3].stop().start();
    restarted.mc(&["ready", "local"]).succeeds();
    for object in (0..written.into_inner()).map(object) {
        assert_eq!(restarted.mc(&["cat", &object]).succeeds(), object);
    }
}

#[test]
#[ignore = "needs conda-forge"]
fn minio_keeps_reading_across_a_move_and_on_the_way_back() {
    let (kes, mut old, mut new) = sides();

    let mut minio = Minio::configured();
    minio.use_kms(&[&old], &old.root, "created").start();
    let buckets = [("default", "sse-s3"), ("legacy", "sse-kms legacy-xchacha")];
    for (bucket, encryption) in buckets {
        minio.make_bucket(bucket);
        let mut set = minio.mc(&["encrypt", "set"]);
        set.args(encryption.split(' ')).arg(format!("local/{bucket}")).succeeds();
    }

    // Each stage writes objects of its own, and reads those of every stage so far.
    let mut objects = Vec::new();
    let mut stage = |minio: &Minio, name: &str| {
        for (bucket, _) in buckets {
            let object = format!("local/{bucket}/{name}");
            write(minio, &object);
            objects.push(object);
        }
        for object in &objects {
            assert_eq!(&minio.mc(&["cat", object]).succeeds(), object);
        }
    };
    let point_at = |minio: &mut Minio, nodes: &[&Node]| {
        let endpoints = Vec::from_iter(nodes.iter().map(|node| node.url())).join(",");
        minio.stop().env("MINIO_KMS_KES_ENDPOINT", endpoints).start();
    };
    stage(&minio, "before");

    kes.migrate_to(new.init()).succeeds();
    point_at(&mut minio, &[&old, new.start()]);
    stage(&minio, "both");

    point_at(&mut minio, &[&new]);
    old.stop();
    stage(&minio, "after");

    point_at(&mut minio, &[old.start()]);
    new.stop();
    stage(&minio, "back");
}
