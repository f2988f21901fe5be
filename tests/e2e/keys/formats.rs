//! What earlier releases wrote still opens. See `tests/stored/README.md`.

use kesbox_harness::{b64, repository, tool, unb64};

use super::*;

fn node_with_the_wrapping_key() -> Node {
    let node = Node::configured();
    fs::write(node.path("wrap-1"), "a wrapping key for this fixture!").unwrap();
    let mut import = tool("softhsm2-util");
    import.env("SOFTHSM2_CONF", node.token.conf()).arg("--import").arg(node.path("wrap-1"));
    import.args(["--aes", "--label", "wrap-1", "--id", "01"]);
    import.args(["--token", Token::LABEL, "--pin", Token::PIN]).succeeds();
    node
}

#[test]
fn a_store_and_a_backup_of_format_1_still_serve() {
    expect_to_serve("format-1");
}

#[test]
fn a_store_and_a_backup_of_format_2_still_serve() {
    expect_to_serve("format-2");
}

fn expect_to_serve(folder: &str) {
    let stored = repository().join("tests/stored").join(folder);
    let (mut copied, mut restored) = (node_with_the_wrapping_key(), node_with_the_wrapping_key());
    fs::create_dir(copied.path("state")).unwrap();
    fs::copy(stored.join("keys.db"), copied.path("keys.db")).unwrap();
    fs::copy(stored.join("store-seen.db"), copied.path("state/store-seen.db")).unwrap();
    restored.local(&["store", "restore"]).arg(stored.join("store.backup")).succeeds();

    let samples = fs::read(stored.join("samples.json")).unwrap();
    let samples: Vec<Value> = serde_json::from_slice(&samples).unwrap();
    assert_eq!(samples.len(), 4);
    for (node, upgrade) in [(&mut copied, true), (&mut restored, false)] {
        wait_until_ready(node.start());
        let client = node.root_client();
        describe(&client, "deleted").is_error(404, ABSENT);
        change(&client, "restore", "deleted").ok();
        change(&client, "rotate", "rotated").ok();
        if upgrade {
            node.local(&["store", "upgrade"]).succeeds();
            node.restart();
        }
        let client = node.root_client();
        for sample in &samples {
            let name = sample["name"].as_str().unwrap();
            let opened = client.decrypt(name, &unb64(&sample["ciphertext"]), CONTEXT);
            assert_eq!(opened.json()["plaintext"], sample["plaintext"]);
            let signed =
                client.post(&format!("/v1/key/hmac/{name}"), json!({"message": b64("message")}));
            assert_eq!(signed.json()["hmac"], sample["hmac"]);
        }
    }
}
