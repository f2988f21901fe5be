//! `kesbox status` and `kesbox doctor`, and the words in which they put a library's errors.

use std::fs;

use kesbox_harness::{Etcd, Fleet, Node, Run, assert_mentions, eventually};
use serde_json::{Value, json};

#[test]
fn status_shows_each_node_and_flags_those_that_disagree() {
    let (mut first, fleet) = (Node::configured(), Fleet::create());
    let one = fleet.release(1, &first.root.identity, json!({}));
    fleet.attach(&mut first).init().start();
    let mut second = first.sibling();
    second.set("keystore.sqlite.path", first.path("keys.db").to_str());
    fleet.attach(&mut second).local(&["init", "--join"]).succeeds();
    let both = format!("{},{}", first.url(), second.start().url());
    let status = || first.cli(&["status", "--server", &both]).run();

    let shown = status().success();
    assert_eq!(shown.matches(&one.digest).count(), 2, "{shown}");
    for row in ["Ready", "HSM", "Key store", "Signers", "Audit", "Certificate"] {
        assert_eq!(shown.lines().filter(|line| line.starts_with(row)).count(), 2, "{row}: {shown}");
    }

    let trust = fs::read_to_string(fleet.trust_file()).unwrap();
    fs::write(second.path("trust.json"), trust.replace("bob", "cho")).unwrap();
    second.stop().set("bundles.trust", "trust.json");
    assert!(status().failure().contains(&second.address().to_string()));
    second.start();
    eventually("the difference shows", || status().stderr.contains("disagree on the trust file"));
}

#[test]
fn doctor_says_how_to_mend_each_fault() {
    let (mut node, fleet) = (Node::configured(), Fleet::create());
    fleet.attach(&mut node).set("tls.ca", "missing.crt").set("cache.expiry.offline", "2h");
    let report = node.local(&["doctor"]).run();
    assert_eq!(report.code, Some(1));
    for advice in ["missing.crt", "kesbox init", "kesbox bundle publish", "ride out 2h"] {
        assert!(report.stdout.contains(advice), "{advice}: {}", report.stdout);
    }
    assert!(!node.path("state").exists() && !node.path("keys.db").exists());

    let bundle = fleet.release(1, &node.root.identity, json!({}));
    let ca = node.pki.ca_file();
    let report = node.set("tls.ca", ca.to_str()).init().local(&["doctor"]).succeeds();
    assert!(report.contains(&bundle.digest) && report.contains("no recovery key"), "{report}");

    fs::write(node.path("wrong.pin"), "not the PIN").unwrap();
    let report = node.set("hsm.pin_file", "wrong.pin").local(&["doctor", "--json"]).run();
    let mut findings = report.stdout.lines().map(|line| line.parse::<Value>().unwrap());
    let fault = findings.find(|finding| finding["verdict"] == "fault").expect(&report.stdout);
    assert!(fault["message"].as_str().unwrap().contains("PIN"), "{fault}");
}

#[test]
fn an_api_key_given_as_root_is_pointed_out_and_not_repeated() {
    let mut node = Node::configured();
    let (api_key, app) = (node.root.api_key(), node.pki.client());
    node.set("admin.identity", &*api_key).policy("app", &["/v1/status"], &[], &[&app]);
    node.init().start().wait_for_line("nobody is root");
    let report = node.local(&["doctor"]).succeeds();
    assert!(report.contains("nobody is root"), "{report}");
    let audit = node.local(&["audit", "show"]).succeeds();
    assert!([report, audit, node.log()].iter().all(|text| !text.contains(&api_key[8..])));
}

#[test]
fn only_a_damaged_memory_is_to_be_removed_and_a_damaged_store_is_to_be_kept() {
    let mut node = Node::configured();
    let (memory, sound) = (node.init().path("state/store-seen.db"), node.path("sound.db"));
    let refusal = |node: &Node| node.local(&["store", "check"]).fails();
    fs::rename(&memory, &sound).unwrap();
    fs::create_dir(&memory).unwrap();
    assert_mentions(&refusal(&node), &["must be a file", "keep the file"]);
    fs::remove_dir(&memory).unwrap();
    fs::write(&memory, [7; 8192]).unwrap();
    assert_mentions(&refusal(&node), &["store-seen.db", "remove it"]);

    fs::rename(&sound, &memory).unwrap();
    fs::write(node.path("keys.db"), [7; 8192]).unwrap();
    assert_mentions(&refusal(&node), &["is damaged", "keys.db", "keep it"]);
    node.set("hsm.module", "libz.so.1");
    assert_mentions(&node.local(&["hsm", "check"]).fails(), &["a library of another kind"]);
}

#[test]
fn an_etcd_that_refuses_the_node_is_explained() {
    let (etcd, mut node) = (Etcd::cluster(1), Node::configured());
    etcd.attach(&mut node).init();
    for command in ["user add root:password", "user grant-role root root", "auth enable"] {
        etcd.ctl(&Vec::from_iter(command.split(' '))).succeeds();
    }
    let refusal = |node: &Node| node.local(&["store", "check"]).fails();
    assert_mentions(&refusal(&node), &["needs a role"]);
    node.set("keystore.etcd.tls", Value::Null);
    node.set("keystore.etcd.endpoints", json!([etcd.endpoints()[0].replace("https", "http")]));
    assert_mentions(&refusal(&node), &["http:// or https://"]);
}
