//! What a flood leaves of the log, what a quiet node's records cost, and archiving.

use std::fs;

use kesbox_harness::{assert_mentions, eventually};

use super::*;

#[test]
fn a_client_cannot_erase_that_it_used_a_key_nor_anyone_elses_records() {
    let (mut node, app) = node_with_app();
    let thief = node.pki.client();
    node.policy("thief", &["/v1/key/decrypt/*", "/v1/policy/list/*"], &[], &[&thief]);
    node.set("audit.budget", "1MiB").init().start().client(&app).create_key("app-1");
    let export = |name| node.local(&["audit", "export", "--cursor", "cursor", "-o", name]).run();
    export("1.zst").success();
    let key = node.client(&app).generate("app-1", b"");
    node.client(&thief).decrypt("app-1", &key.ciphertext, b"").ok();
    show_when(&node, &["--operation", "decrypt"], 1);
    flood(&node, &thief, 300_000);

    assert_mentions(&export("2.zst").failure(), &["there is a gap", "Keep this export"]);
    assert_mentions(&node.cli(&["status"]).succeeds(), &["full records since"]);
    node.stop();
    for paths in [&["state"][..], &["1.zst", "2.zst"]] {
        let answer = access(&node, &[&["--key", "app-1"], paths].concat());
        let mut expected = [(&app, "generate"), (&thief, "decrypt")]
            .map(|(who, did)| json!([who.identity, did, 1, [1]]));
        expected.sort_by_key(Value::to_string);
        assert_eq!(
            columns(&answer["did"], &["identity", "operation", "requests", "versions"]),
            json!(expected)
        );
        assert_eq!(columns(&answer["gaps"], &["event"]), json!([["counts_only"]]));
    }
    let records = json!(show(&node, &["--key", "app-1", "--operation", "generate,decrypt"]));
    let expected =
        json!([["counts_only", null], [null, app.identity], ["counted", thief.identity]]);
    assert_eq!(columns(&records, &["event", "identity"]), expected);
    assert!(node.local(&["audit", "show", "--key", "app-1"]).run().stderr.contains("only counts"));
    assert_eq!(show(&node, &["--since", "2999-01-01"]), [(); 0].map(|()| Value::Null));
    assert_eq!(verify(&node), 0);

    // The review replays counts, and says so.
    let fleet = kesbox_harness::Fleet::create();
    let candidate =
        fleet.build(&kesbox_harness::Fleet::manifest(1, &node.root.identity), json!({}));
    let mut review = fleet.command(&["bundle", "review", "--json"]);
    let review =
        json_lines(&review.arg(&candidate.file).arg("--audit").arg(node.path("state")).succeeds());
    let traffic = &review[0]["traffic"];
    assert_eq!(traffic["gaps"][0]["event"], "counts_only");
    let refused = columns(&traffic["newly_refused"]["list"], &["path"]);
    assert!(refused.as_array().unwrap().contains(&json!(["/v1/key/decrypt/app-1"])), "{refused}");
}

#[test]
fn a_server_packs_its_lone_records() {
    let mut node = Node::running();
    let client = node.root_client();
    client.create_key("k");
    let size = |node: &Node| -> u64 {
        let files = node.path("state/audit").read_dir().unwrap().map(Result::unwrap);
        let of_requests =
            files.filter(|it| it.file_name().to_str().unwrap().starts_with("requests-"));
        of_requests.map(|file| file.metadata().map_or(0, |it| it.len())).sum()
    };
    for _ in 0..20 {
        let before = size(&node);
        client.generate("k", b"");
        eventually("its batch is written", || size(&node) != before);
    }
    let loose = size(&node);
    node.restart();
    eventually("the batches are packed", || size(&node) < loose / 2);
    assert_eq!(show(node.stop(), &["--operation", "generate"]).len(), 20);
    assert_eq!(verify(&node), 0);
}

#[test]
fn changes_are_archived_beside_a_running_server() {
    let (mut node, _) = node_with_app();
    let client = node.init().start().root_client();
    (0..10).for_each(|number| client.create_key(&format!("old-{number}")));
    eventually("all is signed", || verify(&node) == 0);
    node.local(&["audit", "export", "-o", "1.zst"]).succeeds();
    let (mut bytes, before) =
        (fs::read(node.path("1.zst")).unwrap(), node.metric("kesbox_audit_changes_bytes"));
    bytes[1000] ^= 1;
    fs::write(node.path("damaged.zst"), bytes).unwrap();
    node.local(&["audit", "archive", "damaged.zst"]).fails();
    assert_eq!(node.metric("kesbox_audit_changes_bytes"), before);

    node.local(&["audit", "archive", "1.zst"]).succeeds();
    assert!(node.metric("kesbox_audit_changes_bytes") < before / 4.0);
    client.create_key("new");
    node.restart().stop();
    assert_mentions(&node.local(&["audit", "verify"]).succeeds(), &["archived", "is intact"]);
    let whole =
        json_lines(&node.local(&["audit", "verify", "--json", "1.zst", "state"]).succeeds());
    assert_eq!(whole[0]["chains"][0]["start"], "beginning");
    let changes =
        |paths: &[&str]| show(&node, &[&["--changes", "--operation", "create"], paths].concat());
    assert_eq!(
        columns(&json!(changes(&[])), &["event"]),
        json!([["gap"], ["change"], ["outcome"]])
    );
    assert_eq!(changes(&["1.zst", "state"]).len(), 22);
}
