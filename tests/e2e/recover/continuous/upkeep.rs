//! Checking, repairing and compacting the copy.

use super::*;

/// Those of its steps that have a write which no step before them has, in their order.
fn advancing_steps(copy: &Path) -> Vec<PathBuf> {
    let span = |file: PathBuf| {
        let mut fields = file.file_name()?.to_str()?.split('.').skip(2);
        let (from, to): (u64, u64) = (fields.next()?.parse().ok()?, fields.next()?.parse().ok()?);
        (from < to).then_some((to, file))
    };
    let mut steps = Vec::from_iter(files(copy).into_iter().filter_map(span));
    steps.sort();
    steps.into_iter().map(|(_, file)| file).collect()
}

#[test]
fn damage_and_forgery_are_refused_by_a_reader_and_repaired_by_a_server() {
    let (mut node, people, copy) = with_a_copy();
    let samples = ["a", "b", "c"].map(|name| {
        let sample = sample_after(&node, "create", name);
        follows(&node);
        sample
    });
    node.stop();
    let steps = advancing_steps(&copy);
    let (step, whole) = (&steps[0], fs::read(&steps[0]).unwrap());
    let expect_fault = |fault: &str| {
        assert_mentions(&people.rehearse(&copy, &[1, 2]).run().stdout, &[fault]);
        let fresh = node.sibling();
        assert_mentions(&people.recover(&copy, &fresh).fails(), &["--accept-damage"]);
        assert_mentions(&fresh.local(&["store", "restore"]).arg(&copy).fails(), &[fault]);
    };
    fs::remove_file(step).unwrap();
    expect_fault("lacks a step");
    // It has a sound checksum, and was even written by this store.
    fs::copy(&steps[1], step).unwrap();
    expect_fault("damaged or forged");
    fs::write(step, &whole[..whole.len() - 1]).unwrap();
    expect_fault("damaged or forged");
    assert_mentions(&node.local(&["doctor"]).run().stdout, &["damaged or forged"]);

    node.start();
    eventually("it is repaired", || !step.exists());
    assert!(node.metric("kesbox_copy_repairs_total") >= 1.0);
    files(&copy).iter().filter(|it| is_full(it)).for_each(|it| drop(fs::remove_file(it)));
    let last = sample_after(&node, "create", "last");
    let mut new = lose_the_token(&mut node);
    people.recover(&copy, &new).succeeds();
    all_open(new.start(), &[&samples[..], &[last]].concat());
}

#[test]
fn compaction_keeps_every_version_and_what_the_store_has_lost() {
    let (mut node, people, copy) = with_a_copy();
    let (client, lost) = (node.root_client(), sample_after(&node, "create", "lost"));
    (0..100).for_each(|number| client.create_key(&format!("key-{number}")));
    let samples = [lost, sample_after(&node, "rotate", "key-7")];
    node.stop();
    database(&node).execute("DELETE FROM entries WHERE path = 'key/live/lost'", []).unwrap();
    node.start();
    eventually("it is compacted", || files(&copy).len() < 100);
    assert_mentions(&people.rehearse(&copy, &[1, 2]).succeeds(), &["101 keys with 102 versions"]);
    node.local(&["store", "mend", "copy"]).succeeds();
    all_open(&node, &samples);
}

#[test]
fn new_custodians_and_a_new_wrapping_key_reach_the_copy() {
    let (mut node, old, copy) = with_a_copy();
    let mut samples = vec![sample_after(&node, "create", "key")];
    node.stop().set("hsm.next.key", Token::uri("wrap-2"));
    node.local(&["hsm", "rewrap", "--prepare"]).succeeds();
    node.local(&["hsm", "rewrap"]).succeeds();
    node.set("hsm.key", Token::uri("wrap-2")).set("hsm.next", Value::Null);
    let new = Custodians::create();
    new.appoint(old.present(&mut node.local(&["recover", "custodians"]), &[1, 2])).succeeds();
    assert_mentions(&new.rehearse(&copy, &[1, 2]).succeeds(), &["1 keys"]);

    let earlier = files(&copy).into_iter().find(|it| is_full(it)).unwrap();
    samples.push(sample_after(node.start(), "rotate", "key"));
    eventually("what the earlier shares open is gone", || !earlier.exists());
    assert_mentions(&old.rehearse(&copy, &[1, 2]).fails(), &["belongs to recovery key"]);
    let mut fresh = node.stop().sibling();
    fresh.set("hsm.key", Token::uri("wrap-2")).local(&["store", "restore"]).arg(&copy).succeeds();
    all_open(fresh.start(), &samples);
}
