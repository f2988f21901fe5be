//! `hsm.standby`, with NSS's soft token beside SoftHSM2.

use std::sync::Arc;

use kesbox_harness::{Call, Etcd, Fault, FaultyHsm, Load, NssToken, Signal, assert_mentions};

use super::rewrap::{keep_creating, migrated, reload};
use super::*;

const ADD: &[&str] = &["hsm", "add"];
const REMOVE: &[&str] = &["hsm", "remove"];
const MISSING: &str = "kesbox_versions_missing_a_copy";
const DEVICE_ERROR: Fault = Fault::Code(0x30);

fn section_of(token: &Token) -> Value {
    json!({
        "module": Token::MODULE,
        "key": Token::uri("spare"),
        "pin_file": token.pin_file(),
        "env": {"SOFTHSM2_CONF": token.conf()},
        "mechanism": "aes-gcm",
        "timeout": "30s",
    })
}

fn copies(node: &Node) -> usize {
    Rows::of(node).paths("copy/").len()
}

/// On a busy machine, a change may not have waited for an HSM that works.
#[track_caller]
fn fill(node: &Node) {
    assert!(node.local(ADD).succeeds().contains("Every key version is wrapped under each HSM"));
}

#[track_caller]
fn wait_until_whole(node: &Node) {
    eventually("each HSM serves, and has every version", || {
        let status = status(node);
        let mut hsms = status["hsm"]["configured"].as_array().unwrap().iter();
        let faults = &status["faults"];
        hsms.all(|hsm| hsm["wrapping_key"].is_string())
            && faults["hsm_missing"].is_null()
            && faults["copies_missing"].is_null()
    });
}

#[test]
#[ignore = "needs conda-forge"]
fn nothing_fails_while_the_first_hsm_hangs_crashes_or_errs_and_it_catches_up_afterwards() {
    let (mut node, nss) = (Node::configured(), NssToken::create());
    let hsm = FaultyHsm::attach(&mut node);
    node.set("hsm.standby", json!([nss.section()])).set("audit.checkpoint", "1s").init();
    let mut samples = migrated(&node, 3);
    fill(&node);
    assert_eq!(copies(&node), 3);
    let keys = node.local(&["audit", "key"]).succeeds();
    assert_eq!(keys.matches("BEGIN PUBLIC KEY").count(), 2);

    for (round, fault) in [Fault::Pause, Fault::Crash, DEVICE_ERROR].into_iter().enumerate() {
        wait_until_whole(node.start());
        let load = Load::round_trips(node.root_client(), "old-0");
        hsm.fail(fault);
        all_open(&node, &samples);
        let (client, name) = (node.root_client(), format!("new-{round}"));
        samples.push(Sample::of_new_key(&client, &name));
        change(&client, "rotate", &name).ok();
        samples.push(Sample::of(&client, &name));
        eventually("both versions are counted", || node.metric(MISSING) == 2.0);
        load.finish().assert_no_failures();

        if fault == DEVICE_ERROR {
            all_open(node.restart(), &samples);
            let signed = || status(&node)["audit"]["last_checkpoint"].clone();
            let before = signed();
            eventually("the standby signs", || signed() != before);
            eventually("status names both faults", || {
                let shown = node.cli(&["status"]).run();
                let says = |text| shown.stdout.contains(text);
                shown.code == Some(1) && says("hsm_missing: hsm: ") && says("2 key versions lack")
            });
            assert_eq!(node.metric(r#"kesbox_hsm_serving{setting="hsm"}"#), 0.0);
            assert_eq!(node.metric("kesbox_hsm_up"), 1.0);
            node.root_client().get("/v1/ready").ok();
            assert!(node.local(&["doctor"]).run().stdout.contains("hsm_missing: hsm: "));
            node.local(&["audit", "verify"]).succeeds();
        }
        hsm.recover();
        wait_until_whole(&node);
        node.stop();
    }

    // A copy that is damaged is made again.
    let rows = Rows::of(&node);
    let damaged = rows.paths("copy/");
    damaged.iter().for_each(|path| rows.set(path, Some(b"rubbish".into())));
    node.start();
    eventually("they are mended", || {
        damaged.iter().all(|path| rows.get(path).unwrap() != b"rubbish")
    });
    fs::remove_dir_all(nss.objects()).unwrap();
    all_open(node.restart(), &samples);
}

#[test]
#[ignore = "needs conda-forge"]
fn a_destroyed_hsm_is_replaced_under_load_and_backups_need_only_the_others() {
    let (mut node, nss, spare) = (Node::configured(), NssToken::create(), Token::create());
    let hsm = FaultyHsm::attach(&mut node);
    let old = migrated(node.init(), 70);
    node.set("hsm.standby", json!([nss.section()]));
    assert!(node.local(ADD).succeeds().contains("Added hsm.standby[0]"));
    assert_eq!(copies(&node), 70);
    let epoch = |node: &Node| {
        let header: Value =
            serde_json::from_slice(&Rows::of(node).get("header").unwrap()[33..]).unwrap();
        header["epoch"]["number"].as_u64().unwrap()
    };
    let (first_epoch, new) = (epoch(node.start()), Arc::default());
    let loads = [Load::round_trips(node.root_client(), "old-0"), keep_creating(&node, &new)];

    hsm.fail(DEVICE_ERROR);
    fs::remove_dir_all(node.token.objects()).unwrap();
    assert!(node.local(REMOVE).fails().contains("must answer"));
    node.set("hsm.standby", json!([nss.section(), section_of(&spare)]));
    assert_mentions(&node.local(ADD).succeeds(), &["Left hsm as it is", "Added hsm.standby[1]"]);

    node.set("hsm", nss.section()).set("hsm.standby", json!([section_of(&spare)]));
    node.signal(Signal::SIGHUP);
    eventually("status asks for the removal", || {
        status(&node)["faults"]["hsm_missing"]
            .as_str()
            .is_some_and(|why| why.contains("hsm remove"))
    });
    assert!(node.local(REMOVE).succeeds().starts_with("Removed 1 "));
    loads.map(Load::finish).iter().for_each(|tally| tally.assert_no_failures());
    wait_until_whole(&node);
    assert_eq!(epoch(&node), first_epoch + 1);
    assert_mentions(
        &node.local(&["audit", "show", "--json"]).succeeds(),
        &["hsm-add", "hsm-remove"],
    );

    fill(&node);
    fs::remove_dir_all(nss.objects()).unwrap();
    node.stop().local(&["backup", "keys.backup"]).succeeds();
    let mut restored = node.sibling();
    restored.set("hsm", section_of(&spare));
    restored.local(&["store", "restore"]).arg(node.path("keys.backup")).succeeds();
    all_open(restored.start(), old.iter().chain(new.lock().unwrap().iter()));

    restored.local(REMOVE).succeeds();
    let folders = Rows::of(&restored).paths("copy/").into_iter().map(|path| path[..37].to_owned());
    assert_eq!(folders.collect::<std::collections::BTreeSet<_>>().len(), 1);
}

#[test]
fn an_hsm_that_only_the_configuration_names_gets_no_key() {
    let (mut node, mut stranger) = (Node::running(), Node::configured());
    let faults = FaultyHsm::create();
    let (name, folder) = faults.variable();
    let mut section = section_of(&stranger.set("hsm.key", Token::uri("spare")).init().token);
    section["module"] = json!(FaultyHsm::module());
    section["env"][name] = json!(folder);
    node.root_client().create_key("before");
    reload(node.set("hsm.standby", json!([section])), 2);
    eventually("status says so", || {
        status(&node)["faults"]["hsm_missing"].as_str().is_some_and(|why| why.contains("hsm add"))
    });
    Sample::of_new_key(&node.root_client(), "after");
    assert!(faults.count(Call::Decrypt) > 0, "it was never asked");
    assert_eq!(node.metric(r#"kesbox_hsm_calls_total{call="wrap"}"#), 2.0);
    assert_eq!(copies(&node), 0);
}

#[test]
fn two_ways_to_one_key_stand_in_for_each_other_without_copies() {
    let mut node = Node::configured();
    let hsm = FaultyHsm::attach(&mut node);
    let samples = migrated(node.init(), 2);
    node.set("hsm.standby", json!([{"module": Token::MODULE, "key": Token::uri("wrap-1")}]));
    wait_until_whole(node.start());
    hsm.fail(DEVICE_ERROR);
    let new = Sample::of_new_key(&node.root_client(), "new");
    all_open(&node, samples.iter().chain([&new]));
    assert_eq!((copies(&node), node.metric(MISSING)), (0, 0.0));
}

#[test]
#[ignore = "needs conda-forge"]
fn on_etcd_three_hsms_take_many_versions_through_a_rewrap_and_a_purge() {
    let (etcd, mut node) = (Etcd::cluster(1), Node::configured());
    let (nss, spare) = (NssToken::create(), Token::create());
    etcd.attach(&mut node).set("hsm.standby", json!([nss.section(), section_of(&spare)]));
    let mut samples = migrated(node.init(), 60);
    let client = node.start().root_client();
    for _ in 0..45 {
        change(&client, "rotate", "old-0").ok();
    }
    let stored_copies = |node: &Node| {
        let file = tempfile::tempdir().unwrap();
        node.local(&["backup"]).arg(file.path().join("b")).succeeds();
        let bytes = fs::read(file.path().join("b")).unwrap();
        bytes.windows(9).filter(|field| field == b"\0\0\0\x46copy/").count()
    };
    fill(&node);
    assert_eq!(stored_copies(&node), 2 * 105);
    delete(&client, &samples.remove(0).name).ok();
    node.cli(&["key", "purge", "old-0"]).args((1..=46).map(|n| n.to_string())).succeeds();
    assert_eq!(stored_copies(&node), 2 * 59);

    node.stop();
    prepare_rewrap(&mut node, "wrap-2");
    node.set("hsm.standby", json!([nss.section()]));
    assert!(node.local(&["hsm", "rewrap"]).fails().contains("must name each"));
    node.set("hsm.standby", json!([nss.section(), section_of(&spare)]));
    node.local(&["hsm", "rewrap"]).succeeds();
    adopt_next(&mut node, "wrap-2");
    node.set("hsm.standby", Value::Null);
    all_open(node.start(), &samples);
    all_open(node.stop().set("hsm", nss.section()).start(), &samples);

    node.set("hsm.standby", json!([{"key": NssToken::uri("fourth")}]));
    assert!(node.local(ADD).fails().contains("3 wrapping keys, which is the most"));
}

#[test]
fn the_only_hsm_of_some_version_is_not_removed() {
    let (mut node, spare) = (Node::configured(), Token::create());
    node.set("hsm.standby", json!([section_of(&spare)])).init();
    let sample = migrated(node.set("hsm.standby", Value::Null), 1);
    let header = Rows::of(&node).get("header");
    let mut other = node.sibling();
    other.set("hsm", section_of(&spare)).set("keystore.sqlite.path", json!(node.path("keys.db")));
    other.local(&["init", "--join"]).succeeds();
    assert!(other.local(REMOVE).fails().contains("1 key versions could not be wrapped"));
    assert_eq!(Rows::of(&node).get("header"), header);

    node.set("hsm.standby", json!([section_of(&spare)])).local(ADD).succeeds();
    other.local(REMOVE).succeeds();
    all_open(other.start(), &sample);
}

#[test]
fn a_rewrap_replaces_a_dead_hsm_and_one_removal_drops_two() {
    let mut node = Node::configured();
    let [second, third, next] = [(); 3].map(|()| Token::create());
    node.set("hsm.standby", json!([section_of(&second), section_of(&third)]));
    let samples = migrated(node.init(), 3);
    fill(&node);
    fs::remove_dir_all(node.token.objects()).unwrap();
    node.set("hsm.next", section_of(&next)).local(&["hsm", "rewrap", "--prepare"]).succeeds();
    assert!(node.local(&["hsm", "rewrap"]).succeeds().starts_with("Moved 3 versions"));

    [next, second].iter().for_each(|token| fs::remove_dir_all(token.objects()).unwrap());
    assert!(node.set("hsm", section_of(&third)).local(REMOVE).succeeds().starts_with("Removed 2 "));
    assert!(node.local(REMOVE).succeeds().contains("none is removed"));
    wait_until_whole(node.start());
    all_open(&node, &samples);
    node.local(&["store", "check"]).succeeds();
}

#[test]
fn the_key_that_a_rewrap_has_retired_is_not_added_again() {
    let mut node = Node::configured();
    node.init();
    prepare_rewrap(&mut node, "wrap-2");
    node.local(&["hsm", "rewrap"]).succeeds();
    let header = Rows::of(&node).get("header");
    assert_mentions(&node.local(ADD).fails(), &["Make `hsm.next` the `hsm`"]);
    assert_eq!(Rows::of(&node).get("header"), header);
}

#[test]
fn doctor_and_a_check_count_the_missing_copies() {
    let mut node = Node::configured();
    node.set("hsm.standby", json!([{"key": Token::uri("standby")}])).init();
    migrated(&node, 3);
    fill(&node);
    node.local(&["doctor"]).succeeds();
    let rows = Rows::of(&node);
    rows.paths("copy/")[..2].iter().for_each(|path| rows.set(path, None));
    for command in [&["doctor"][..], &["store", "check"]] {
        assert_mentions(&node.local(command).run().stdout, &["2 key versions lack a copy"]);
    }
}

#[test]
fn standbys_that_cannot_serve_are_refused_with_nothing_made() {
    let mut node = Node::configured();
    let standby = |label| json!({"key": Token::uri(label)});
    for (standbys, why) in [
        (json!([standby("a"), standby("b"), standby("c")]), "at most 3 HSMs"),
        (json!([standby("wrap-1")]), "hsm.standby[0] repeats"),
        (json!([{"key": Token::uri("a"), "standby": []}]), "directly under `hsm`"),
        (json!([{"key": "pkcs11:token=absent;object=a"}]), "no token matches"),
    ] {
        let error = node.set("hsm.standby", standbys).local(&["init", "--no-recovery"]).fails();
        assert!(error.contains(why) && !node.path("keys.db").exists(), "{error}");
    }
    node.set("hsm.standby", Value::Null).use_first_release(true).init().use_first_release(false);
    assert!(
        node.set("hsm.standby", json!([standby("a")])).local(ADD).fails().contains("store upgrade")
    );
}
