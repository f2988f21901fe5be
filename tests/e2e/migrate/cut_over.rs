//! A move that is checked against the running KES, for which a second kesbox stands in.

use std::process::Command;

use kesbox_harness::{Method, Node, Run, WebServer, b64, eventually};
use serde_json::json;

use super::{Kes, report, vector_entry};

const FAULT: &str = r#"kesbox_fault{fault="moving_from_kes"}"#;

/// A store of two keys, a server that serves it, and an empty kesbox.
fn sides() -> (Kes, Node, Node) {
    let (store, old) = (Kes::empty(), Node::running());
    store.put("first", &vector_entry("created"));
    store.put("second", &vector_entry("created-chacha"));
    report(&mut store.migrate_to(&old), 0);
    (store, old, Node::running())
}

fn beside(store: &Kes, address: &str, old: &Node, new: &Node) -> Command {
    let mut command = store.migrate_to(new);
    command.args(["--kes", address]).arg("--ca").arg(old.pki.ca_file());
    command
        .arg("--client-cert")
        .arg(&old.root.cert_file)
        .arg("--client-key")
        .arg(&old.root.key_file);
    command
}

#[test]
fn no_key_is_made_between_the_proof_and_the_end_of_the_move() {
    let (store, old, mut new) = sides();
    // A node that has made a key before must notice the move all the same.
    new.root_client().create_key("own");
    new.root_client().post("/v1/key/rotate/own", json!({})).ok();
    new.root_client().delete("/v1/key/delete/own").ok();
    let result = report(&mut beside(&store, &old.url(), &old, &new), 0);
    assert_eq!(result["compared"], json!({"proved": 2, "differences": {}}));

    for _ in 0..2 {
        let root = new.root_client();
        let import = json!({"key": b64([7; 32]), "cipher": "AES256"});
        for path in ["create/third", "import/third", "rotate/first"] {
            let reply = root.post(&format!("/v1/key/{path}"), import.clone());
            assert!(reply.status == 409 && reply.text.contains("migrate --finish"), "{reply:?}");
        }
        let superseded = root.post("/v1/key/restore/own", json!({"versions": ["1"]}));
        assert!(superseded.text.contains("migrate --finish"), "{superseded:?}");
        // MinIO creates its default key at every start.
        root.send(Method::POST, "/v1/key/create/first", "").is_error(400, "key already exists");
        root.generate("first", b"");
        eventually("status says so", || new.metric(FAULT) == 1.0);
        new.restart();
    }

    store.put("late", "not a key");
    report(store.migrate_to(&new).arg("--finish"), 1);
    assert_eq!(new.root_client().post("/v1/key/rotate/first", json!({})).status, 409);
    store.put("late", &vector_entry("declared"));
    assert_eq!(report(store.migrate_to(&new).arg("--finish"), 0)["added"], 1);
    new.root_client().create_key("third");
    assert_eq!(new.metric(FAULT), 0.0);
    let again = new.command(&["migrate", "--finish", "--to", "config.yml"]).succeeds();
    assert!(again.contains("No move was under way"), "{again}");
    let log = new.local(&["audit", "show", "--json"]).succeeds();
    assert!(log.contains("migrate-begin") && log.contains("migrate-finish"));
}

#[test]
fn every_difference_between_the_two_sides_is_named() {
    let (store, old, new) = sides();
    report(&mut store.migrate_to(&new), 0);
    new.root_client().post("/v1/key/rotate/second", json!({})).ok();
    new.root_client().create_key("only-new");
    old.root_client().create_key("only-old");
    old.root_client().create_key("stale");
    store.put("stale", &vector_entry("declared"));

    let compared = &report(&mut beside(&store, &old.url(), &old, &new), 1)["compared"];
    assert_eq!(compared["proved"], 1);
    for (name, why) in [
        ("second", "several versions"),
        ("only-new", "kesbox has it and KES does not"),
        ("only-old", "KES has it and kesbox does not"),
        ("stale", "different keys"),
    ] {
        assert!(compared["differences"][name].as_str().unwrap().contains(why), "{compared}");
    }
}

#[test]
fn a_kes_that_is_too_old_stops_the_move_before_it_begins() {
    let (store, node) = (Kes::empty(), Node::running());
    store.put("first", &vector_entry("legacy-aes"));
    assert!(store.command(&["--dry-run"]).succeeds().contains("may be older than 2024-02-29"));
    std::fs::write(store.path("version"), r#"{"version":"2024-01-11T13-09-29Z"}"#).unwrap();
    let old = WebServer::serving(&store.path(""), &node.pki);
    assert!(beside(&store, &old.url(), &node, &node).fails().contains("first upgrade it"));
    node.root_client().create_key("first");
}

#[test]
fn a_source_of_1025_entries_is_taken_for_one_that_was_cut_short() {
    let (store, entry) = (Kes::empty(), vector_entry("created"));
    (0..1025).for_each(|number| store.put(&format!("k{number}"), &entry));
    assert!(store.command(&["--dry-run"]).fails().contains("exactly 1,025"));
    store.command(&["--dry-run", "--source-is-whole"]).succeeds();
    store.put("one-more", &entry);
    store.command(&["--dry-run"]).succeeds();
}
