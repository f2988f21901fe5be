//! `kesbox key`.

use kesbox_harness::{Node, Run, b64, unb64};
use serde_json::{Value, json};

use super::{assert_mentions, json_of};

fn node_with_key() -> Node {
    let node = Node::running();
    assert_eq!(node.cli(&["key", "create", "k"]).succeeds(), "");
    node
}

#[test]
fn create_and_rm_check_every_name_first_and_name_the_wrong_one() {
    let node = node_with_key();
    let error = node.cli(&["key", "create", "a", "k", "z"]).fails();
    assert!(error.starts_with("Error: cannot create key 'k': key already exists\n"), "{error}");
    assert_eq!(node.cli(&["key", "ls"]).succeeds(), "k\n");
    node.cli(&["key", "create", "a"]).succeeds();

    let error = node.cli(&["key", "rm", "a", "z", "k"]).fails();
    assert_mentions(&error, &["cannot delete key 'z': key does not exist", "kesbox key ls"]);
    assert_eq!(json_of(node.cli(&["key", "ls", "--json"])), json!(["a", "k"]));
    assert_eq!(json_of(node.cli(&["key", "ls", "x*", "--json"])), json!([]));
}

#[test]
fn a_name_cannot_turn_into_another_request() {
    let node = node_with_key();
    for name in ["k?x", "k#x", "x/../k", "%6b", "k "] {
        node.cli(&["key", "rm", name]).fails();
    }
    assert_mentions(&node.cli(&["key", "rm", "a.b"]).fails(), &["invalid characters", "1 to 80"]);
    assert_mentions(&node.cli(&["key", "list", "*k"]).fails(), &["only at its end"]);
    assert_mentions(&node.cli(&["key", "ls", "."]).fails(), &["not valid names"]);
    assert_eq!(node.cli(&["ls"]).succeeds(), "k\n");
}

#[test]
fn info_keeps_the_algorithm() {
    let node = node_with_key();
    let described = node.root_client().get("/v1/key/describe/k").json();
    assert_eq!(json_of(node.cli(&["key", "info", "k", "--json"])), described);
    let rows = node.cli(&["key", "info", "k"]).succeeds();
    assert_mentions(
        &rows,
        &["Name       k\n", "Algorithm  AES256\n", "Date  ", &node.root.identity],
    );
}

#[test]
fn a_data_key_decrypts_only_with_its_context() {
    let node = node_with_key();
    let context = b64("photos/1");
    let made = json_of(node.cli(&["key", "dek", "k", &context]));
    let (sealed, expected) =
        (made["ciphertext"].as_str().unwrap(), json!({"plaintext": made["plaintext"]}));
    assert_eq!(
        node.root_client().decrypt("k", &unb64(&made["ciphertext"]), b"photos/1").json(),
        expected
    );
    assert_eq!(json_of(node.cli(&["key", "decrypt", "k", sealed, &context])), expected);

    let wrapped = format!("\u{feff}{}\r\n{}\r\n", &sealed[..76], &sealed[76..]);
    for input in [wrapped, made.to_string()] {
        let printed =
            node.cli(&["key", "decrypt", "k", "-", &context]).run_with_input(input.as_bytes());
        assert_eq!(printed.success(), format!("{expected}\n"));
    }
    assert_mentions(
        &node.cli(&["key", "decrypt", "k", sealed]).fails(),
        &["not authentic", "context"],
    );
    assert_mentions(
        &node.cli(&["key", "dek", "k", "photos/1!"]).fails(),
        &["context is not standard base64"],
    );
    assert_mentions(&node.cli(&["key", "decrypt", "k"]).fails(), &["no ciphertext was given"]);
}

#[test]
fn a_message_on_standard_input_is_kept_byte_for_byte() {
    let node = node_with_key();
    let encrypt = |message: &[u8]| node.cli(&["key", "encrypt", "k"]).run_with_input(message);
    let decrypt = |flags: &[&str], sealed: String| {
        node.cli(&["key", "decrypt", "k"]).args(flags).run_with_input(sealed.as_bytes()).success()
    };
    for message in [&b""[..], b"\xef\xbb\xbf \xff\0line\r\n", &[7; 749_000]] {
        let opened: Value =
            serde_json::from_str(&decrypt(&[], encrypt(message).success())).unwrap();
        assert!(unb64(&opened["plaintext"]) == message);
    }
    assert_eq!(
        decrypt(&["--raw"], node.cli(&["key", "encrypt", "k", "Hello "]).succeeds()),
        "Hello "
    );
    assert_mentions(&encrypt(&[7; 749_001]).failure(), &["749000 bytes", "key dek"]);
    assert_mentions(&encrypt(&[7; 3_000_000]).failure(), &["over the limit"]);
}

#[test]
fn import_reads_the_key_from_standard_input_and_never_repeats_it() {
    let node = Node::running();
    let key = b64([9; 32]);
    node.cli(&["key", "import", "by-argument", &key]).succeeds();
    node.cli(&["key", "import", "by-input"])
        .run_with_input(format!("{key}\n").as_bytes())
        .success();
    let client = node.root_client();
    client.decrypt("by-input", &client.generate("by-argument", b"").ciphertext, b"").ok();

    for (bad, reason) in [(b64([9; 31]), "31 bytes"), (key.replace('=', ""), "base64")] {
        let error = node.cli(&["key", "import", "bad"]).run_with_input(bad.as_bytes()).failure();
        assert!(error.contains(reason) && !error.contains(&bad[..8]), "{error}");
    }
}

#[test]
fn versions_are_rotated_rewrapped_purged_and_restored() {
    let node = node_with_key();
    let client = node.root_client();
    let old = client.generate("k", b"c");
    assert_eq!(json_of(node.cli(&["key", "rotate", "k", "--json"]))["name"], "k");
    let rewrapped = json_of(node.cli(&["key", "rewrap", "k", &b64(&old.ciphertext), &b64("c")]));

    let versions = json_of(node.cli(&["key", "versions", "k", "--json"]));
    let id = |state: &str| {
        let version = versions["versions"].as_array().unwrap().iter().find(|v| v["state"] == state);
        version.unwrap()["id"].as_str().unwrap()
    };
    let table = node.cli(&["key", "versions", "k"]).succeeds();
    assert_mentions(
        &table,
        &[&format!("{}  current", id("current")), &format!("{}  previous", id("previous"))],
    );

    assert_mentions(
        &node.cli(&["key", "purge", "k", id("previous")]).fails(),
        &["no deleted version"],
    );
    node.cli(&["key", "rm", "k"]).succeeds();
    assert_eq!(node.cli(&["key", "purge", "k"]).run().code, Some(2));
    assert_mentions(
        &node.cli(&["key", "purge", "k", id("previous")]).succeeds(),
        &["Destroyed", id("previous")],
    );
    node.cli(&["key", "restore", "k"]).succeeds();

    assert_eq!(client.decrypt("k", &old.ciphertext, b"c").status, 400);
    let opened = client.decrypt("k", &unb64(&rewrapped["ciphertext"]), b"c");
    assert_eq!(opened.bytes("plaintext"), old.plaintext);
}
