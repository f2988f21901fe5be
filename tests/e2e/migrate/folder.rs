//! Moving the keys of an `fs` store.

use std::fs;
use std::os::unix::fs::symlink;

use jiff::Timestamp;
use kesbox_harness::vectors::{self, bytes};
use kesbox_harness::{Node, Run};
use kesbox_keystore::crypto::{Cipher, HmacKey, MasterKey};
use kesbox_keystore::kes_file::{self, KesKey};
use serde_json::json;

use super::{Kes, assert_serves_the_vectors, files_in, report, vector_entry};

#[test]
fn every_vector_works_after_a_move_into_a_serving_node() {
    let (kes, mut node) = (Kes::with_vectors(), Node::running());
    let before = files_in(&kes.path("keys"));
    node.root_client().get("/v1/key/describe/created").is_error(404, "key does not exist");

    assert_eq!(report(&mut kes.migrate_to(&node), 0)["added"], 12);
    assert_serves_the_vectors(&node.root_client());
    assert_serves_the_vectors(&node.restart().root_client());
    assert_eq!(files_in(&kes.path("keys")), before);
    let log = node.local(&["audit", "show", "--json"]).succeeds();
    assert!(
        log.lines().any(|line| line.contains("\"migrate\"") && line.contains("legacy-xchacha"))
    );
}

#[test]
fn a_dry_run_needs_no_target_and_lists_what_would_stay_behind() {
    let kes = Kes::with_vectors();
    assert!(
        kes.command(&["--dry-run", "--to", "absent.yml"]).succeeds().contains("Ready to move  12")
    );

    kes.put("cut", &vector_entry("created")[..40]);
    kes.put("notes\x1b[2J", "not a key");
    kes.put("old.name", &vector_entry("legacy-bare"));
    kes.put("huge", &"A".repeat(5000));
    fs::create_dir(kes.path("keys/lost+found")).unwrap();
    symlink("nowhere", kes.path("keys/dangling")).unwrap();
    symlink("created", kes.path("keys/linked")).unwrap();
    nix::unistd::mkfifo(&kes.path("keys/pipe"), nix::sys::stat::Mode::S_IRWXU).unwrap();

    let result = report(&mut kes.command(&["--dry-run", "--json"]), 1);
    assert_eq!((&result["entries"], &result["readable"]), (&json!(20), &json!(13)));
    for (name, reason) in [
        ("cut", "neither of KES's key formats"),
        ("notes\x1b[2J", "neither of KES's key formats"),
        ("old.name", "--rename"),
        ("huge", "limit of 4096"),
        ("lost+found", "not a file"),
        ("dangling", "cannot read"),
        ("pipe", "not a file"),
    ] {
        assert!(result["not_moved"][name].as_str().unwrap().contains(reason), "{name}: {result}");
    }
    let printed = kes.command(&["--dry-run"]).run();
    assert!(printed.stdout.contains("old.name") && !printed.stdout.contains('\x1b'));
    assert!(printed.failure().contains("7 of 20 entries cannot be moved"));
}

#[test]
fn a_store_that_is_missing_empty_or_of_another_kind_is_an_error() {
    let refusal = |kes: Kes| kes.command(&["--dry-run"]).fails();
    assert!(refusal(Kes::empty()).contains("holds no keys"));
    assert!(refusal(Kes::with_config("keystore: {fs: {path: gone}}")).contains("cannot list"));
    assert!(
        refusal(Kes::with_config("keystore: {gcp: {secretmanager: {}}}")).contains("kes migrate")
    );
    assert!(refusal(Kes::with_config("address: :7373")).contains("neither keystore.fs.path"));
    assert!(refusal(Kes::with_config("keystore:\n  fs:\n    path: [a]\n")).contains("line 3"));
}

#[test]
fn old_and_windows_saved_configurations_name_the_store_too() {
    for yaml in [
        "keys:\n  fs:\n    path: keys\n",
        "\u{feff}keys:\r\n- name: a\r\nkeystore:\r\n  vault:\r\n    endpoint: ''\r\n    tls:\r\n  aws:\r\n  fs:\r\n    path: ${STORE}\r\n",
    ] {
        let kes = Kes::with_config(yaml);
        kes.put("one", &vector_entry("created"));
        assert_eq!(
            report(kes.command(&["--dry-run", "--json"]).env("STORE", "keys"), 0)["readable"],
            1
        );
    }
}

#[test]
fn keys_can_be_selected_skipped_and_renamed() {
    let (kes, node) = (Kes::with_vectors(), Node::running());
    kes.put("-old.name", &vector_entry("legacy-bare"));
    kes.put("README", "not a key");
    let client = node.root_client();

    assert_eq!(report(kes.migrate_to(&node).arg("legacy-bare*"), 0)["added"], 2);
    let sealed = client.generate("legacy-bare", b"");
    for (rename, refusal) in [
        ("-old.name=created", "has that name"),
        ("typo=new", "no such entry"),
        ("created=a.b", "1 to 80"),
    ] {
        assert!(kes.migrate_to(&node).args(["--rename", rename]).fails().contains(refusal));
    }
    let flags = ["--skip", "README", "--rename", "-old.name=new-name"];
    let result = report(kes.migrate_to(&node).args(flags), 0);
    assert_eq!((&result["added"], &result["skipped"]), (&json!(11), &json!(1)));
    assert_eq!(
        client.decrypt("new-name", &sealed.ciphertext, b"").bytes("plaintext"),
        sealed.plaintext
    );
}

#[test]
fn a_second_run_adds_new_keys_and_undoes_nothing() {
    let (kes, node) = (Kes::with_vectors(), Node::running());
    report(&mut kes.migrate_to(&node), 0);
    let client = node.root_client();
    client.post("/v1/key/rotate/created", json!({})).ok();
    client.delete("/v1/key/delete/declared").ok();
    kes.put("later", &vector_entry("imported-aes"));

    let result = report(&mut kes.migrate_to(&node), 0);
    assert_eq!((&result["added"], &result["already_there"]), (&json!(1), &json!(11)));
    assert_eq!(result["deleted_since"], json!(["declared"]));
    client.get("/v1/key/describe/declared").is_error(404, "key does not exist");
    client.get("/v1/key/describe/later").ok();
}

#[test]
fn a_name_with_other_material_fails_and_the_remedy_keeps_both() {
    let (kes, node) = (Kes::with_vectors(), Node::running());
    let client = node.root_client();
    client.create_key("created");
    let ours = client.generate("created", b"");

    let result = report(&mut kes.migrate_to(&node), 1);
    assert_eq!(result["added"], 11);
    assert!(result["not_moved"]["created"].as_str().unwrap().contains("other key material"));
    assert!(kes.migrate_to(&node).arg("--force").fails().contains("never replaces"));

    client.delete("/v1/key/delete/created").ok();
    assert_eq!(report(&mut kes.migrate_to(&node), 0)["added"], 1);
    node.cli(&["key", "restore", "created"]).succeeds();
    assert_eq!(client.decrypt("created", &ours.ciphertext, b"").bytes("plaintext"), ours.plaintext);
    let theirs =
        vectors::list("ciphertexts", 109).into_iter().find(|v| v["key"] == "created").unwrap();
    client.decrypt("created", &bytes(&theirs, "ciphertext"), &bytes(&theirs, "context")).ok();
}

#[test]
fn the_same_master_key_with_another_hmac_key_differs() {
    let (kes, mut node) = (Kes::with_vectors(), Node::configured());
    report(&mut kes.migrate_to(node.init()), 0);
    let key = kes_file::parse(vector_entry("created").as_bytes()).unwrap();
    kes.put("created", &kes_file::write(&KesKey { hmac: Some(HmacKey::generate()), ..key }));
    assert!(report(&mut kes.migrate_to(&node), 1)["not_moved"]["created"].is_string());
}

/// More than the 1,024 at which KES's own listing stops. Set `KESBOX_TEST_KEYS` for a larger run.
#[test]
fn many_keys_move_without_loss() {
    let count: usize =
        std::env::var("KESBOX_TEST_KEYS").map_or(1100, |count| count.parse().unwrap());
    let kes = Kes::empty();
    let make = |number: usize| {
        let key = KesKey {
            master: MasterKey::generate([Cipher::Aes256, Cipher::ChaCha20][number % 2]),
            hmac: (!number.is_multiple_of(3)).then(HmacKey::generate),
            created_at: Some(Timestamp::now()),
            created_by: None,
        };
        let (name, mut ciphertext) = (format!("key-{number}"), Vec::new());
        kes.put(&name, &kes_file::write(&key));
        key.master.seal(name.as_bytes(), b"", &mut ciphertext);
        (name, ciphertext)
    };
    let sealed: Vec<_> = (0..count).map(make).collect();

    let mut node = Node::configured();
    assert_eq!(report(&mut kes.migrate_to(node.init()), 0)["added"], count);
    let client = node.start().root_client();
    for (name, ciphertext) in sealed {
        assert_eq!(client.decrypt(&name, &ciphertext, b"").bytes("plaintext"), name.as_bytes());
    }
}
