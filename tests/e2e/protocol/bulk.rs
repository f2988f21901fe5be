//! Many data keys in one request.

use std::collections::BTreeSet;

use kesbox_harness::{Node, b64, unb64};
use serde_json::{Value, json};

use super::{BAD_BODY, NO_KEY, NOT_AUTHENTIC, PROHIBITED, on_every_transport};

#[test]
fn a_thousand_keys_keep_their_order_and_their_own_contexts() {
    let node = Node::running();
    on_every_transport(&node, &node.root, |client, name| {
        client.create_key(name);
        let contexts: Vec<_> = (0..1000).map(|number| b64(format!("object {number}"))).collect();
        let requests = contexts.iter().map(|context| json!({"context": context})).collect();
        let made = client.post(&format!("/v1/key/bulk/generate/{name}"), requests).json();
        let made = made.as_array().unwrap();
        let distinct: BTreeSet<_> = made.iter().map(|key| unb64(&key["plaintext"])).collect();
        assert_eq!(distinct.len(), 1000);

        let single = client.decrypt(name, &unb64(&made[417]["ciphertext"]), b"object 417");
        assert_eq!(single.json()["plaintext"], made[417]["plaintext"]);

        let decrypt = format!("/v1/key/bulk/decrypt/{name}");
        let mut sealed: Value = (made.iter().zip(&contexts))
            .map(|(key, context)| json!({"ciphertext": key["ciphertext"], "context": context}))
            .collect();
        let expected: Value =
            made.iter().map(|key| json!({"plaintext": key["plaintext"]})).collect();
        assert_eq!(client.post(&decrypt, sealed.clone()).json(), expected);

        sealed[999]["context"] = json!(contexts[0]);
        client.post(&decrypt, sealed).is_error(400, NOT_AUTHENTIC);
    });
}

#[test]
fn the_count_is_limited_and_the_key_must_exist() {
    let node = Node::running();
    let client = node.root_client();
    client.create_key("k");
    let item = json!({"ciphertext": b64(client.generate("k", b"").ciphertext)});
    let too_many = Value::from(vec![item.clone(); 1001]);
    client.post("/v1/key/bulk/decrypt/k", too_many.clone()).is_error(400, "too many ciphertexts");
    assert_eq!(client.post("/v1/key/bulk/generate/k", too_many).status, 400);

    for operation in ["generate", "decrypt"] {
        let path = format!("/v1/key/bulk/{operation}/k");
        assert_eq!(client.post(&path, json!([])).json(), json!([]));
        client.post(&path, item.clone()).is_error(400, BAD_BODY);
        client.post(&format!("{path}-missing"), json!([item])).is_error(404, NO_KEY);
    }
}

#[test]
fn a_bulk_call_is_judged_as_the_single_one() {
    let mut node = Node::configured();
    let (app, bulk_only) = (node.pki.client(), node.pki.client());
    let deny = ["/v1/key/generate/k-secret", "/v1/key/bulk/generate/k-single"];
    node.policy("app", &["/v1/key/generate/k*"], &deny, &[&app]);
    node.policy("old", &["/v1/key/bulk/decrypt/*"], &[], &[&bulk_only]).init().start();
    ["k", "k-secret", "k-single"].iter().for_each(|name| node.root_client().create_key(name));

    let client = node.client(&app);
    let made = client.post("/v1/key/bulk/generate/k", json!([{}])).json();
    for path in ["generate/k-secret", "generate/k-single", "decrypt/k"] {
        client.post(&format!("/v1/key/bulk/{path}"), made.clone()).is_error(403, PROHIBITED);
    }
    client.generate("k-single", b"");
    // KES has no such route, so this rule has never granted anything.
    node.client(&bulk_only).post("/v1/key/bulk/decrypt/k", made).is_error(403, PROHIBITED);
}
