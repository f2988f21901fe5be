//! `kesbox audit follow`, and syslog to Debian's rsyslog.

use std::collections::{BTreeMap, BTreeSet};

use kesbox_harness::{Daemon, Pki, Rsyslog, Signal, assert_mentions, eventually};

use super::*;

const LAG: &str = "kesbox_audit_syslog_lag_seconds";

fn lines_of(node: &Node) -> BTreeSet<String> {
    node.local(&["audit", "show", "--json"]).succeeds().lines().map(str::to_owned).collect()
}

/// The records, with those that came in parts put together.
fn records_at(receiver: &Rsyslog) -> BTreeSet<String> {
    let (mut records, mut parts) =
        (BTreeSet::new(), BTreeMap::<String, BTreeMap<u64, String>>::new());
    for (host, message) in receiver.received() {
        assert_eq!(host, "kms-1");
        let fields: Value = serde_json::from_str(&message).expect(&message);
        if let Some((number, text)) = fields["part"].as_u64().zip(fields["text"].as_str()) {
            parts.entry(fields["sha256"].to_string()).or_default().insert(number, text.into());
        } else if fields["parts"].is_null() {
            records.insert(message);
        }
    }
    records.extend(parts.into_values().map(|parts| parts.into_values().collect()));
    records
}

fn wait_for_all(node: &Node, receiver: &Rsyslog) {
    let logged = lines_of(node);
    eventually("the receiver has every record", || logged.is_subset(&records_at(receiver)));
}

#[test]
fn follow_prints_each_record_once_and_resumes_from_its_cursor() {
    let (mut node, app) = node_with_app();
    let client = node.init().start().client(&app);
    let mut follower = Daemon::start(&mut node.local(&["audit", "follow"]));
    client.create_key("app-1");
    follower.wait_for_line("/v1/key/create/app-1");
    let once =
        |node: &Node| node.local(&["audit", "follow", "--once", "--cursor", "cursor"]).succeeds();
    let mut printed = once(&node);

    node.restart().client(&app).generate("app-1", b"");
    node.client(&node.pki.client()).get("/v1/status");
    node.stop();
    printed += &once(&node);
    assert_eq!(once(&node), "");
    let logged = lines_of(&node);
    follower.wait_for("it has every record", |it| {
        (it.log().matches('\n').count() >= logged.len()).then_some(())
    });
    for text in [printed, follower.log()] {
        let mut lines = Vec::from_iter(text.lines());
        lines.sort_unstable();
        assert_eq!(lines, Vec::from_iter(&logged));
    }
    std::fs::write(node.path("cursor"), "").unwrap();
    assert_mentions(
        &node.local(&["audit", "follow", "--cursor", "cursor"]).fails(),
        &["not a cursor"],
    );
}

#[test]
fn rsyslog_gets_every_record_though_it_is_down_stalls_and_dies() {
    let (mut node, app) = node_with_app();
    let mut receiver = Rsyslog::configured(&node.pki);
    // The configuration's record is then longer than rsyslog's limit.
    let rules = Vec::from_iter((0..500).map(|number| format!("/v1/key/*/app-{number}")));
    node.set("policy.app.allow", rules).set("audit.node", "kms-1");
    let settings = receiver.settings(&node.pki);
    let client = node.set("audit.syslog", settings).init().start().client(&app);
    client.create_key("app-1");
    eventually("the lag shows", || node.metric(LAG) >= 1.0);
    assert_mentions(&node.cli(&["status"]).fails(), &["the audit log does not reach 127.0.0.1"]);
    wait_for_all(&node, receiver.start());
    eventually("it is confirmed", || node.cli(&["status"]).run().code == Some(0));

    // These reach its socket, and die with it unread.
    receiver.signal(Signal::SIGSTOP);
    (0..100).for_each(|_| drop(client.generate("app-1", b"")));
    show_when(&node, &["--operation", "generate"], 100);
    receiver.kill();
    node.restart();
    wait_for_all(&node, receiver.start());
    let first = |(_, message): &&(String, String)| message.contains(r#""action":"init""#);
    assert_eq!(receiver.received().iter().filter(first).count(), 2, "the cursor is not kept");
}

#[test]
fn nothing_counts_as_delivered_to_a_receiver_that_is_refused_or_refuses() {
    let (mut node, other) = (Node::configured(), Pki::create());
    let mut receiver = Rsyslog::configured(&node.pki);
    let (good, foreign) = (receiver.start().settings(&node.pki), receiver.settings(&other));
    node.set("audit.node", "kms-1").init();
    for fields in [&["ca"][..], &["cert", "key"]] {
        let mut settings = good.clone();
        fields.iter().for_each(|field| settings[field] = foreign[field].clone());
        node.set("audit.syslog", settings).start().wait_for_line("does not reach");
        assert!(!node.stop().path("state/audit/syslog.cursor").exists());
    }
    assert_eq!(receiver.received(), []);
    node.set("audit.syslog.ca", "missing.crt");
    assert_mentions(&node.local(&["server"]).fails(), &["audit.syslog", "missing.crt"]);
    wait_for_all(node.set("audit.syslog", good).start(), &receiver);
}
