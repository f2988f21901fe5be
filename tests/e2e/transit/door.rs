//! The same rules, keys and audit log as KES's door, and nothing ignored that matters.

use kesbox_harness::{Run, unb64};

use super::*;

fn with_key() -> (Node, Client) {
    let node = Node::running();
    let client = node.root_client();
    data(&client, "keys/k", json!({}));
    (node, client)
}

#[test]
fn rules_written_for_kes_decide_and_the_log_has_kess_path_and_no_token() {
    let mut node = Node::configured();
    let (app, stranger) = (node.pki.client(), node.pki.client());
    let deny = ["/v1/key/describe/*", "/v1/key/bulk/decrypt/*", "/v1/key/*/secret"];
    let client = node.policy("app", &["/v1/key/*"], &deny, &[&app]).init().start().client(&app);

    assert_eq!(data(&client, "keys/k", json!({}))["latest_version"], 1);
    // The right to create does not describe a key that was there.
    assert_eq!(put(&client, "keys/k", json!({})).status, 204);
    let sealed = data(&client, "encrypt/k", json!({"plaintext": "aGk="}));
    let sealed = json!({"ciphertext": sealed["ciphertext"]});
    data(&client, "decrypt/k", sealed.clone());
    for (path, body) in [
        ("decrypt/k", json!({"batch_input": [sealed, sealed]})),
        ("keys/k/rotate", json!({})),
        ("keys/k/config", json!({})),
        ("encrypt/secret", json!({"plaintext": ""})),
        ("encrypt/%73ecret", json!({"plaintext": ""})),
    ] {
        refused(put(&client, path, body), 403, "permission denied");
    }
    let stranger = node.client(&stranger);
    for path in ["/v1/transit/keys?list=true", "/v1/auth/token/lookup-self"] {
        let request = stranger.request(Method::GET, path).header("X-Vault-Token", "hvs.SECRET");
        assert_eq!(request.send().unwrap().status(), 403);
    }
    refused(stranger.get("/v1/auth/token/lookup/hvs.SECRET"), 404, "unsupported path");

    let log = node.stop().local(&["audit", "show", "--json"]).succeeds();
    assert!(!log.contains("SECRET") && !node.log().contains("SECRET"));
    let of_key =
        node.local(&["audit", "show", "--json", "--key", "k", "--status", "200"]).succeeds();
    let records = of_key.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let seen = records.map(|record| json!([record["door"], record["path"], record["rule"]]));
    let expected = ["create", "encrypt", "decrypt"]
        .map(|verb| json!(["transit", format!("/v1/key/{verb}/k"), "app: allow /v1/key/*"]));
    assert_eq!(Vec::from_iter(seen), expected);
}

#[test]
fn either_door_opens_the_others_ciphertexts_and_a_rotation_changes_the_label_but_no_hmac() {
    let (_node, client) = with_key();
    let (context, hmac) = (b64("context"), data(&client, "hmac/k", json!({"input": "aGk="})));
    let of_kes = client.generate("k", b"context");
    let labelled =
        json!({"ciphertext": format!("vault:v1:{}", b64(&of_kes.ciphertext)), "context": context});
    assert_eq!(unb64(&data(&client, "decrypt/k", labelled.clone())["plaintext"]), of_kes.plaintext);

    assert_eq!(data(&client, "keys/k/rotate", Value::Null)["latest_version"], 2);
    let rewrapped = data(&client, "rewrap/k", labelled);
    let ciphertext = rewrapped["ciphertext"].as_str().unwrap().strip_prefix("vault:v2:").unwrap();
    let opened = client.decrypt("k", &unb64(&ciphertext.into()), b"context");
    assert_eq!(opened.bytes("plaintext"), of_kes.plaintext);
    assert_eq!(data(&client, "hmac/k/sha2-256", json!({"input": "aGk="})), hmac);
    let mislabelled = json!({"ciphertext": format!("vault:v1:{ciphertext}"), "context": context});
    refused(put(&client, "decrypt/k", mislabelled), 400, "version 2 made it");
}

/// Stored ciphertexts depend on how the two are joined.
#[test]
fn context_and_associated_data_are_each_bound_and_cannot_pass_for_each_other() {
    let (_node, client) = with_key();
    let joined = b"kesbox transit context 1\0\0\0\0\0\0\0\0\x01ab";
    let pairs: [(&[u8], &[u8]); 6] =
        [(b"a", b"b"), (b"ab", b""), (b"", b"ab"), (b"a", b""), (b"", b""), (joined, b"")];
    for (index, made_with) in pairs.iter().enumerate() {
        let with = |(context, data): &(&[u8], &[u8]), field: &str, value: &Value| json!({field: value, "context": b64(context), "associated_data": b64(data)});
        let sealed = data(&client, "encrypt/k", with(made_with, "plaintext", &json!("aGk=")));
        for tried in &pairs {
            let reply = put(&client, "decrypt/k", with(tried, "ciphertext", &sealed["ciphertext"]));
            assert_eq!(reply.status == 200, tried == made_with, "{made_with:?} and {tried:?}");
        }
        if index == 0 {
            let bytes = unb64(&sealed["ciphertext"].as_str().unwrap()["vault:v1:".len()..].into());
            client.decrypt("k", &bytes, joined).ok();
        }
    }
}

#[test]
fn what_would_change_the_result_is_refused_and_changes_nothing() {
    let (node, client) = with_key();
    let (size, one) = (node.metric("kesbox_audit_changes_bytes"), json!({"plaintext": ""}));
    for (path, body, words) in [
        ("encrypt/new", one.clone(), "encryption key not found"),
        ("encrypt/k", json!({"plaintext": "", "nonce": "AAAAAAAAAAAAAAAA"}), "nonce is not"),
        ("encrypt/k", json!({"plaintext": "", "convergent_encryption": true}), "is not supported"),
        ("encrypt/k", json!({"plaintext": "", "key_version": 2}), "only the latest"),
        ("encrypt/k", json!({"batch_input": [one], "context": "aGk="}), "in each item"),
        ("encrypt/k", json!({"batch_input": vec![&one; 1001]}), "more than 1000 items"),
        ("encrypt/k", json!({"plaintext": "A".repeat(999_960)}), "too long to decrypt"),
        ("encrypt/k", json!("top secret"), "expected an object"),
        ("encrypt/a.b", one.clone(), "a key's name takes"),
        ("hmac/k/sha2-512", json!({"input": ""}), "unsupported algorithm"),
        ("keys/new", json!({"type": "rsa-2048"}), "unknown key type"),
        ("keys/new", json!({"derived": true, "convergent_encryption": "true"}), "is not supported"),
        ("keys/new", json!({"exportable": true}), "exportable is not"),
        ("keys/new", json!({"auto_rotate_period": "24h"}), "auto_rotate_period is not"),
        ("keys/k/config", json!({"exportable": true}), "exportable is not"),
        ("keys/k/config", json!({"deletion_allowed": false}), "signed manifest"),
        ("keys/k/config", json!({"min_decryption_version": 2}), "key retire"),
    ] {
        let reply = put(&client, path, body);
        assert!(!reply.text.contains("top secret"), "{}", reply.text);
        refused(reply, 400, words);
    }
    refused(
        put(&client, "encrypt/k", json!({"plaintext": "A".repeat(1 << 20)})),
        413,
        "1000000 bytes",
    );
    for path in ["export/encryption-key/k", "backup/k", "keys/k/trim", "sign/k"] {
        refused(client.get(&format!("/v1/transit/{path}")), 404, "unsupported path");
    }
    for header in ["X-Vault-Wrap-TTL", "X-Vault-Namespace"] {
        let request =
            client.request(Method::PUT, "/v1/transit/datakey/plaintext/k").header(header, "60");
        assert_eq!(request.send().unwrap().status(), 400);
    }
    assert_eq!(node.metric("kesbox_audit_changes_bytes"), size);
    assert_eq!(client.get("/v1/transit/keys?list=true").json()["data"], json!({"keys": ["k"]}));
}

#[test]
fn the_mounts_are_a_setting() {
    let (mut node, _) = with_key();
    let status =
        |node: &Node, mount: &str| node.root_client().get(&format!("/v1/{mount}/keys/k")).status;
    node.set("transit.mounts", json!(["team/kms", "sops/"])).restart();
    assert_eq!(["team/kms", "sops", "transit"].map(|mount| status(&node, mount)), [200, 200, 404]);
    node.set("transit.mounts", json!([])).restart();
    assert_eq!(
        [status(&node, "sops"), node.root_client().get("/v1/sys/seal-status").status],
        [404; 2]
    );
    assert_eq!(node.root_client().get("/v1/auth/token/lookup/hvs.SECRET").status, 404);
    assert!(!node.stop().local(&["audit", "show", "--json"]).succeeds().contains("SECRET"));
    for mount in ["key", "sys/x", "a b", ""] {
        let refusal = node.set("transit.mounts", json!([mount])).local(&["doctor"]).fails();
        assert!(refusal.contains("transit.mounts"), "{refusal}");
    }
}

#[test]
fn a_batch_that_used_a_key_is_on_record_as_served_whatever_status_its_caller_chose() {
    let (mut node, client) = with_key();
    let sealed = data(&client, "encrypt/k", json!({"plaintext": "aGk="}));
    let items = json!([{"ciphertext": sealed["ciphertext"]}, {"ciphertext": "vault:v1:AAAA"}]);
    for (chosen, status) in [(0, 400), (403, 403), (503, 503)] {
        let batch = json!({"batch_input": items, "partial_failure_response_code": chosen});
        assert_eq!(put(&client, "decrypt/k", batch).status, status);
    }
    let served = node.stop().local(&["audit", "show", "--json", "--status", "200"]).succeeds();
    assert_eq!(served.matches("/v1/key/decrypt/k").count(), 3, "{served}");
}

#[test]
fn listings_with_long_bodies_do_not_wait_for_each_others_room() {
    let (_node, client) = with_key();
    let list = || client.send(Method::GET, "/v1/transit/keys?list=true", " ".repeat(900_000));
    std::thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| assert_eq!(list().ok().json()["data"], json!({"keys": ["k"]})));
        }
    });
}
