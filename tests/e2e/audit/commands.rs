//! `kesbox audit` on a healthy node.

use std::fs;

use kesbox_harness::{Method, b64, kesbox};

use super::*;

#[test]
fn every_request_is_shown_with_its_rule_and_no_secret() {
    let (mut node, app) = node_with_app();
    let stranger = node.pki.client();
    node.init().start();
    let client = node.client(&app);
    client.create_key("app-1");
    let key = client.generate("app-1", b"a secret context");
    let refused = client.post("/v1/key/generate/other", json!({}));
    assert_eq!(refused.status, 403);
    assert_eq!(node.client(&stranger).post("/v1/key/generate/app-1", json!({})).status, 403);
    assert_eq!(client.send(Method::POST, "/v1/key/create/app-1", "").status, 400);

    let served =
        show_when(&node, &["--identity", &app.identity.to_uppercase(), "--status", "200"], 2);
    assert_eq!(served[1]["path"], "/v1/key/generate/app-1");
    assert_eq!(served[1]["rule"], "app: allow /v1/key/*/app-*");
    assert_eq!(
        (&served[1]["address"], &served[1]["method"]),
        (&json!("127.0.0.1"), &json!("POST"))
    );
    node.stop();

    let field = |filters: &[&str], name: &str| -> Vec<Value> {
        show(&node, filters).iter().filter_map(|record| record.get(name).cloned()).collect()
    };
    assert_eq!(field(&["--status", "403"], "identity"), [&*app.identity, &*stranger.identity]);
    assert_eq!(field(&["--key", "app-1"], "status"), [200, 200, 403, 400]);
    assert_eq!(field(&["--key", "app-1", "--changes"], "outcome"), ["done"]);
    assert_eq!(field(&["--identity", &stranger.identity[..12]], "status"), [403]);
    let backwards = node.local(&["audit", "show", "--since", "1h", "--until", "2h"]).fails();
    assert!(backwards.contains("must be before"), "{backwards}");
    let none = node.local(&["audit", "show", "--key", "app-*"]).run();
    assert!(none.stdout.is_empty() && none.stderr.contains("No record matches"), "{none:?}");
    let time = served[1]["time"].as_str().unwrap();
    assert_eq!(field(&["--since", time], "status"), [200, 403, 403, 400]);
    assert_eq!(field(&["--until", time, "--since", "1h"], "status"), [200]);

    let all = node.local(&["audit", "show", "--json", "--checkpoints"]).succeeds();
    for secret in [&key.plaintext, &key.ciphertext, &b"a secret context"[..]] {
        assert!(!all.contains(&b64(secret)) && !all.contains(&hex::encode(secret)));
    }
    assert!(!all.contains("a secret context") && all.contains("\"checkpoint\""));
    assert_eq!(verify(&node), 0);
}

#[test]
fn a_clients_path_stays_text() {
    let mut node = Node::running();
    let client = node.root_client();
    client.get("/x%1B%5B2J%0A%22%C2%9B%E2%80%AE%FF");
    client.get(&format!("/{}", "y".repeat(4000)));
    node.stop();

    let records = show(&node, &["--status", "404"]);
    assert_eq!(records[0]["path"], "/x\u{1b}[2J\n\"\u{9b}\u{202e}\u{fffd}");
    assert_eq!(records[1]["path_length"], 4001);
    for style in [&[][..], &["--json"]] {
        let text = node.local(&["audit", "show", "--status", "404"]).args(style).succeeds();
        assert_eq!(text.lines().count(), 2);
        assert!(text.len() < 1200 && !text.contains(['\u{1b}', '\u{9b}', '\u{202e}']), "{text}");
    }
}

#[test]
fn exports_verify_elsewhere_with_only_the_public_key() {
    let mut node = Node::running();
    let elsewhere = tempfile::tempdir().unwrap();
    let there = |name: &str| elsewhere.path().join(name);
    let audit = |args: &[&str]| {
        let mut command = kesbox();
        command.current_dir(&elsewhere).arg("audit").args(args);
        command
    };
    let export = |node: &Node, name: &str| {
        node.local(&["audit", "export", "--cursor", "cursor"]).arg("-o").arg(there(name)).run()
    };
    // As it might come out of an email.
    let key = node.local(&["audit", "key"]).succeeds();
    fs::write(there("key.pem"), format!("\u{feff}The key:\n{key}").replace('\n', "\r\n")).unwrap();

    node.root_client().create_key("first");
    export(node.stop(), "1.zst").success();
    let copy_state = |from, to| {
        std::process::Command::new("cp").arg("-a").args([node.path(from), node.path(to)]).succeeds()
    };
    copy_state("state", "earlier");
    node.start().root_client().create_key("second");
    assert!(export(node.stop(), "1.zst").failure().contains("exists"));
    export(&node, "2.zst").success();

    let verified = audit(&["verify", "--public-key", "key.pem", "1.zst", "2.zst"]).succeeds();
    assert!(verified.contains("is intact"), "{verified}");
    assert_eq!(
        json_lines(&audit(&["show", "--json", "1.zst", "2.zst"]).succeeds()),
        show(&node, &[])
    );
    assert!(!audit(&["show", "2.zst"]).succeeds().contains("first"));

    // The state from before the second key is a valid log, but the copy shows it to be cut.
    let earlier = node.path("earlier");
    let mut of_earlier = audit(&["verify", "--public-key", "key.pem", earlier.to_str().unwrap()]);
    of_earlier.succeeds();
    assert!(of_earlier.args(["--against", "1.zst", "2.zst"]).fails().contains("cut back"));

    let mut bytes = fs::read(there("2.zst")).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(there("2.zst"), bytes).unwrap();
    let error = audit(&["verify", "--public-key", "key.pem", "1.zst", "2.zst"]).fails();
    assert!(error.contains("2.zst, byte") && error.contains("changed"), "{error}");

    let mut other = Node::configured();
    fs::write(there("other.pem"), other.init().local(&["audit", "key"]).succeeds()).unwrap();
    assert!(
        audit(&["verify", "--public-key", "other.pem", "1.zst"]).fails().contains("another key")
    );
    assert!(audit(&["verify", "--public-key", "key.pem", "key.pem"]).fails().contains("no export"));
}

#[test]
fn a_damaged_cursor_is_not_taken_for_none() {
    let mut node = Node::running();
    fs::write(node.stop().path("cursor"), "").unwrap();
    let error = node.local(&["audit", "export", "--cursor", "cursor", "-o", "out.zst"]).fails();
    assert!(error.contains("cursor is not a cursor"), "{error}");
    assert!(!node.path("out.zst").exists());
}
