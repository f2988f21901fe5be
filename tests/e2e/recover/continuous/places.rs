//! Where the copy may be: one place for all nodes, which holds no other history and does not depend
//! on the store.

use kesbox_harness::Minio;

use super::super::back_up;
use super::*;

fn in_bucket<'a>(node: &'a mut Node, minio: &Minio) -> &'a mut Node {
    let (access_key, secret_key) = (Minio::ACCESS_KEY, Minio::SECRET_KEY);
    let s3 = json!({"endpoint": minio.url(), "access_key": access_key, "secret_key": secret_key});
    node.set("backup", json!({"to": "s3://safe/kesbox", "s3": s3}))
}

#[test]
fn every_node_must_write_to_the_one_copy_until_it_is_moved_or_ended() {
    let (mut first, people, copy) = with_a_copy();
    let mut second = first.sibling();
    second.set("keystore.sqlite.path", first.path("keys.db").to_str());
    second.local(&["init", "--join"]).succeeds();
    expect_refusal(second.start(), "this node has no `backup.to`");
    fs::create_dir(second.path("own")).unwrap();
    expect_refusal(second.stop().set("backup.to", "own").start(), "is not in");
    follows(second.set("backup.to", copy.to_str()));
    sample_after(&second, "create", "a");

    let moved = first.path("moved");
    first.stop().set("backup.to", "moved");
    sample_after(first.start(), "create", "b");
    expect_refusal(&second, "is not in");
    follows(second.set("backup.to", moved.to_str()));
    sample_after(&second, "create", "c");
    assert_mentions(&people.rehearse(&moved, &[1, 2]).succeeds(), &["3 keys"]);

    second.stop();
    sample_after(first.stop().set("backup", Value::Null).start(), "create", "d");
    assert!(status(&first)["copy"].is_null());
}

#[test]
fn an_empty_mount_point_is_not_taken_for_the_copy() {
    let (node, _, copy) = with_a_copy();
    fs::rename(&copy, node.path("away")).unwrap();
    fs::create_dir(&copy).unwrap();
    expect_refusal(&node, "check that it is mounted");
    change(&node, "create", "again").is_error(503, NOT_COPIED);
}

#[test]
fn a_newer_copy_and_another_stores_are_left_alone() {
    let (mut node, _, copy) = with_a_copy();
    let backup = back_up(&node, "backup");
    sample_after(&node, "create", "only-in-the-copy");
    let (mut older, mut other) = (node.stop().sibling(), Node::configured());
    let before = files(&copy);
    older.local(&["store", "restore"]).arg(backup).succeeds();
    for node in [&mut older, other.init()] {
        expect_refusal(
            node.set("backup.to", copy.to_str()).start(),
            "writes that this store lacks",
        );
    }
    assert_eq!(files(&copy), before);
}

#[test]
fn a_store_that_went_back_does_not_write_over_its_copy() {
    let (mut node, _, copy) = with_a_copy();
    fs::copy(node.stop().path("keys.db"), node.path("snapshot.db")).unwrap();
    node.start();
    let samples = ["a", "b", "c"].map(|name| sample_after(&node, "create", name));
    follows(&node);
    // No write may be half done while the file is swapped.
    let lock = database(&node);
    lock.busy_timeout(kesbox_harness::PATIENCE).unwrap();
    lock.execute_batch("BEGIN EXCLUSIVE").unwrap();
    fs::rename(node.path("snapshot.db"), node.path("keys.db")).unwrap();
    drop(lock);
    let shown = node.local(&["store", "accept"]).fails();
    node.local(&["store", "accept", "--confirm", shown.split_whitespace().last().unwrap()])
        .succeeds();
    eventually("it has accepted", || status(&node)["store"]["went_back"] == false);
    eventually("it is ready", || node.root_client().get("/v1/ready").status == 200);
    expect_refusal(&node, "writes that this store lacks");

    let mut fresh = node.sibling();
    fresh.local(&["store", "restore"]).arg(copy).succeeds();
    all_open(fresh.start(), &samples);
}

#[test]
fn a_store_of_format_1_must_be_upgraded_first() {
    let mut node = Node::configured();
    node.use_first_release(true).init().use_first_release(false);
    expect_refusal(node.set("backup.to", "copy").start(), "kesbox store upgrade");
    node.local(&["store", "upgrade"]).succeeds();
    follows(&node);
    sample_after(&node, "create", "key");
}

#[test]
#[ignore = "needs conda-forge"]
fn a_bucket_on_minio_holds_the_copy_through_an_outage() {
    let (mut minio, mut old) = (Minio::running(), Node::configured());
    minio.make_bucket("safe");
    let people = Custodians::of(in_bucket(&mut old, &minio));
    follows(old.start());
    let mut samples = vec![sample_after(&old, "create", "key")];
    minio.stop();
    expect_refusal(&old, "s3://safe/kesbox");
    all_open(&old, &samples);
    minio.start();
    follows(&old);
    samples.push(sample_after(&old, "rotate", "key"));

    let (mut new, address) = (lose_the_token(&mut old), Path::new("s3://safe/kesbox"));
    let mut rehearsal = people.rehearse(address, &[1, 2]);
    rehearsal.env("AWS_ENDPOINT_URL", minio.url()).env("AWS_ACCESS_KEY_ID", Minio::ACCESS_KEY);
    rehearsal.env("AWS_SECRET_ACCESS_KEY", Minio::SECRET_KEY).succeeds();
    people.recover(address, in_bucket(&mut new, &minio)).succeeds();
    let listing = || minio.mc(&["ls", "local/safe/kesbox/"]).succeeds();
    let earlier = listing().split_whitespace().find(|it| it.contains(".full.")).unwrap().to_owned();
    all_open(new.start(), &samples);
    eventually("the recovered store has renewed the copy", || !listing().contains(&earlier));
}

#[test]
#[ignore = "needs conda-forge"]
fn a_minio_that_takes_its_keys_from_this_server_is_refused() {
    let (mut minio, mut node) = (Minio::configured(), Node::running());
    node.root_client().create_key("minio-key");
    minio.use_kms(&[&node], &node.root, "minio-key").start().make_bucket("safe");
    expect_refusal(in_bucket(node.stop(), &minio).start(), "does not depend on this server");
    assert_mentions(&node.local(&["doctor"]).run().stdout, &["\"minio-key\"", "does not depend"]);
    assert!(!minio.mc(&["ls", "--recursive", "local/safe"]).succeeds().contains("kesbox-copy"));
}
