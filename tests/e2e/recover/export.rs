//! The way back to KES.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use kesbox_harness::{Node, Run, b64, vectors};
use kesbox_keystore::crypto::Ciphertext;
use kesbox_keystore::kes_file;
use serde_json::json;

use super::{Custodians, back_up, lose_the_token};
use crate::migrate::{Kes, files_in};

#[test]
fn keys_go_back_as_kes_wrote_them_and_rotated_ones_are_named() {
    let mut node = Node::configured();
    let people = Custodians::of(&node);
    Kes::with_vectors().migrate_to(&node).succeeds();
    let client = node.start().root_client();
    client.create_key("rotated");
    let first = client.generate("rotated", b"");
    client.post("/v1/key/rotate/rotated", json!({})).ok();
    let second = client.generate("rotated", b"");
    let hmac = client.post("/v1/key/hmac/rotated", json!({"message": b64("m")})).bytes("hmac");
    client.create_key("deleted");
    client.delete("/v1/key/delete/deleted").ok();
    back_up(&node, "backup");
    lose_the_token(&mut node);

    let mut export = node.command(&["recover", "export", "--backup", "backup", "--out", "kes"]);
    let printed = people.present(&mut export, &[1, 2]).succeeds();
    assert!(
        printed.contains("13 live keys") && printed.ends_with(":\n- \"rotated\"\n"),
        "{printed}"
    );
    assert!(export.fails().contains("exists already"));

    let parse = |entry: &str| kes_file::parse(entry.as_bytes()).unwrap();
    let (mut keys, older) =
        (files_in(&node.path("kes/keys")), files_in(&node.path("kes/older-versions")));
    for (name, original) in files_in(&vectors::keystore()) {
        let written = keys.remove(&name).unwrap();
        assert_eq!(parse(&written), parse(&original), "{name}");
        assert!(original.starts_with('{') || written == original, "{name}");
    }
    assert_eq!(Vec::from_iter(keys.keys()), ["rotated"]);
    for (entry, sealed) in [(&older["rotated.v1"], first), (&keys["rotated"], second)] {
        let (key, mut opened) = (parse(entry), Vec::new());
        key.master.open(&Ciphertext::parse(&sealed.ciphertext).unwrap(), b"", &mut opened).unwrap();
        assert_eq!(opened, sealed.plaintext);
        assert_eq!(key.hmac.unwrap().sign(b"m")[..], hmac);
    }
    for path in ["kes/keys", "kes/keys/rotated", "kes/older-versions"] {
        assert_eq!(
            fs::metadata(node.path(path)).unwrap().permissions().mode() & 0o077,
            0,
            "{path}"
        );
    }
}
