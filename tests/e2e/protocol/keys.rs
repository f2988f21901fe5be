//! The key routes and their errors.

use std::sync::Barrier;
use std::thread;

use kesbox_harness::{Method, Node, Reply, b64, vectors};
use serde_json::{Value, json};

use super::{NO_KEY, NOT_AUTHENTIC, fields, on_every_transport};

#[track_caller]
fn assert_empty(reply: &Reply) {
    assert_eq!(reply.ok().text, "");
    assert_eq!((reply.header("content-length"), reply.header("content-type")), (Some("0"), None));
}

#[test]
fn a_key_is_created_described_and_deleted() {
    let node = Node::running();
    on_every_transport(&node, &node.root, |client, name| {
        let path = |operation: &str| format!("/v1/key/{operation}/{name}");
        assert_empty(&client.send(Method::PUT, &path("create"), ""));
        client.send(Method::POST, &path("create"), "").is_error(400, "key already exists");

        let reply = client.get(&path("describe"));
        let key = reply.json();
        assert_eq!(reply.header("content-type"), Some("application/json"));
        assert!(reply.text.ends_with("}\n") && !reply.text.contains(' '), "{}", reply.text);
        assert_eq!(fields(&key), "algorithm created_at created_by name");
        assert_eq!((&key["name"], &key["algorithm"]), (&json!(name), &json!("AES256")));
        assert_eq!(key["created_by"], *node.root.identity);
        let created: jiff::Timestamp = key["created_at"].as_str().unwrap().parse().unwrap();
        assert!(created.duration_until(jiff::Timestamp::now()).as_hours() == 0, "{created}");

        assert_empty(&client.delete(&path("delete")));
        client.delete(&path("delete")).is_error(404, NO_KEY);
        client.get(&path("describe")).is_error(404, NO_KEY);
        for operation in ["generate", "encrypt", "decrypt", "hmac"] {
            client.post(&path(operation), json!({})).is_error(404, NO_KEY);
        }
    });
}

#[test]
fn data_keys_and_messages_round_trip_by_put_and_post() {
    let node = Node::running();
    on_every_transport(&node, &node.root, |client, name| {
        client.create_key(name);
        for method in [Method::PUT, Method::POST] {
            let call = |operation: &str, body: Value| {
                client.send(
                    method.clone(),
                    &format!("/v1/key/{operation}/{name}"),
                    body.to_string(),
                )
            };
            let made = call("generate", json!({"context": b64("bucket/object"), "version": "v7"}));
            assert_eq!(fields(&made.json()), "ciphertext plaintext");
            assert_eq!((made.bytes("plaintext").len(), made.bytes("ciphertext").len()), (32, 76));
            let sealed = &made.json()["ciphertext"];
            let opened =
                call("decrypt", json!({"ciphertext": sealed, "context": b64("bucket/object")}));
            assert_eq!(opened.json(), json!({"plaintext": made.json()["plaintext"]}));

            for message in [vec![], vec![0xff], vec![7; 512 << 10]] {
                let sealed = call("encrypt", json!({"plaintext": b64(&message), "context": ""}));
                assert_eq!(fields(&sealed.json()), "ciphertext");
                assert_eq!(sealed.bytes("ciphertext").len(), message.len() + 44);
                assert!(call("decrypt", sealed.json()).bytes("plaintext") == message);
            }
        }
        let (first, second) = (client.generate(name, b""), client.generate(name, b""));
        assert_ne!(first.plaintext, second.plaintext);
        assert_ne!(first.ciphertext[48..], second.ciphertext[48..], "the IV and nonce repeat");
    });
}

#[test]
fn every_bad_ciphertext_gets_the_same_error() {
    let node = Node::running();
    node.root_client().create_key("other");
    on_every_transport(&node, &node.root, |client, name| {
        client.create_key(name);
        let sealed = client.generate(name, b"context").ciphertext;
        client.decrypt(name, &sealed, b"Context").is_error(400, NOT_AUTHENTIC);
        client.decrypt(name, &sealed, b"").is_error(400, NOT_AUTHENTIC);
        client.decrypt("other", &sealed, b"context").is_error(400, NOT_AUTHENTIC);
        // The message, the tag, the IV and the nonce.
        for position in [0, 32, 48, 75] {
            let mut altered = sealed.clone();
            altered[position] ^= 1;
            client.decrypt(name, &altered, b"context").is_error(400, NOT_AUTHENTIC);
            client.decrypt(name, &sealed[..position], b"context").is_error(400, NOT_AUTHENTIC);
        }
        client.decrypt(name, &sealed, b"context").ok();
    });
}

#[test]
fn import_checks_the_cipher_then_the_size_then_the_name() {
    let node = Node::running();
    on_every_transport(&node, &node.root, |client, name| {
        let import = |name: &str, key: &[u8], cipher: &str| {
            client
                .post(&format!("/v1/key/import/{name}"), json!({"key": b64(key), "cipher": cipher}))
        };
        for (cipher, algorithm) in [
            ("AES256", "AES256"),
            ("AES256-GCM_SHA256", "AES256"),
            ("ChaCha20", "ChaCha20"),
            ("XCHACHA20-POLY1305", "ChaCha20"),
        ] {
            let name = format!("{name}-{cipher}");
            assert_empty(&import(&name, &[1; 32], cipher));
            assert_eq!(
                client.get(&format!("/v1/key/describe/{name}")).json()["algorithm"],
                algorithm
            );

            import(&name, &[1; 31], "DES").is_error(406, "algorithm 'DES' is not supported");
            import(&name, &[1; 31], cipher)
                .is_error(406, &format!("invalid key size for '{cipher}'"));
            import(&name, &[2; 32], cipher).is_error(400, "key already exists");
        }
        import(name, &[1; 32], "").is_error(406, "algorithm '' is not supported");
        let garbled = client.send(Method::PUT, &format!("/v1/key/import/{name}"), "{");
        garbled.is_error(400, "invalid import key request body");
    });
}

#[test]
fn an_imported_key_opens_what_kes_encrypted_with_it() {
    let node = Node::running();
    let client = node.root_client();
    let mut opened = 0;
    for key in vectors::list("keys", 12).iter().filter(|key| key["key_bytes"].is_string()) {
        let (name, cipher) = (vectors::text(key, "name"), &key["describe"]["algorithm"]);
        client
            .post(
                &format!("/v1/key/import/{name}"),
                json!({"key": key["key_bytes"], "cipher": cipher}),
            )
            .ok();
        for vector in vectors::list("ciphertexts", 109) {
            if vector["key"] == name && vector["final_kes_decrypts"] == true {
                let body =
                    json!({"ciphertext": vector["ciphertext"], "context": vector["context"]});
                let reply = client.post(&format!("/v1/key/decrypt/{name}"), body);
                assert_eq!(reply.json()["plaintext"], vector["plaintext"], "{vector}");
                opened += 1;
            }
        }
    }
    assert_eq!(opened, 73);
}

#[test]
fn each_key_has_an_hmac_key_of_its_own() {
    let mut node = Node::running();
    let hmac = |client: &kesbox_harness::Client, name: &str, message: &str| {
        let body = json!({"message": b64(message)}).to_string();
        let reply = client.send(Method::PUT, &format!("/v1/key/hmac/{name}"), body);
        assert_eq!(fields(&reply.json()), "hmac");
        reply.bytes("hmac")
    };
    let client = node.root_client();
    for name in ["a", "b"] {
        client
            .post(
                &format!("/v1/key/import/{name}"),
                json!({"key": b64([1; 32]), "cipher": "AES256"}),
            )
            .ok();
    }
    let first = hmac(&client, "a", "root access key");
    assert_eq!(first.len(), 32);
    assert_ne!(first, hmac(&client, "b", "root access key"));
    assert_ne!(first, hmac(&client, "a", ""));

    node.restart();
    on_every_transport(&node, &node.root, |client, _| {
        assert_eq!(hmac(client, "a", "root access key"), first);
    });
}

#[test]
fn names_follow_the_rules_of_kes() {
    let node = Node::running();
    let client = node.root_client();
    for name in ["a", "A", "_a", "__", "a_", "a-b", &"x".repeat(80)] {
        client.create_key(name);
    }
    for name in ["", "-a", "a-", "_", "a.b", "a/b", "a:b", "a*", &"x".repeat(81)] {
        let message =
            format!("key name '{name}' is empty, too long or contains invalid characters");
        client.post(&format!("/v1/key/create/{name}"), json!({})).is_error(400, &message);
        client.get(&format!("/v1/key/describe/{name}")).is_error(400, &message);
    }
    let echo = client.get(&format!("/v1/key/describe/{}", "x".repeat(5000)));
    assert!(echo.status == 400 && echo.text.len() < 500, "{echo:?}");
}

#[test]
fn listings_take_a_prefix_with_or_without_a_star() {
    let node = Node::running();
    let client = node.root_client();
    assert_eq!(client.get("/v1/key/list/").text, "{\"names\":[]}\n");
    ["my-b", "mya", "Zed", "my-a"].iter().for_each(|name| client.create_key(name));

    on_every_transport(&node, &node.root, |client, _| {
        let all = ["Zed", "my-a", "my-b", "mya"];
        for (rest, names) in [
            ("", &all[..]),
            ("/", &all),
            ("/*", &all),
            ("/%2A", &all),
            ("/my", &all[1..]),
            ("/my*", &all[1..]),
            ("/my-*", &all[1..3]),
            ("/my-", &all[1..3]),
            ("/z", &[]),
        ] {
            assert_eq!(
                client.get(&format!("/v1/key/list{rest}")).json(),
                json!({"names": names}),
                "{rest}"
            );
        }
        for pattern in ["a*b", "**", "a.b"] {
            let message = format!("listing pattern '{pattern}' is empty, too long or is invalid");
            client.get(&format!("/v1/key/list/{pattern}")).is_error(400, &message);
        }
    });
}

#[test]
fn a_listing_does_not_stop_at_1024_keys() {
    let node = Node::running();
    let client = &node.root_client();
    let names: Vec<String> = (0..1114).map(|number| format!("key-{number:04}")).collect();
    thread::scope(|scope| {
        for share in names.chunks(140) {
            scope.spawn(move || share.iter().for_each(|name| client.create_key(name)));
        }
    });
    assert_eq!(client.get("/v1/key/list/").json(), json!({"names": names}));
}

#[test]
fn of_racing_creates_exactly_one_wins() {
    let node = Node::running();
    let start = Barrier::new(16);
    let replies: Vec<Reply> = thread::scope(|scope| {
        let racers = [(); 16].map(|()| {
            scope.spawn(|| {
                let client = node.root_client();
                client.get("/version").ok();
                start.wait();
                client.post("/v1/key/create/contested", json!({}))
            })
        });
        racers.map(|racer| racer.join().unwrap()).into()
    });
    let lost: Vec<_> = replies.iter().filter(|reply| reply.status != 200).collect();
    assert_eq!(lost.len(), 15);
    lost.iter().for_each(|reply| reply.is_error(400, "key already exists"));
}

#[tokio::test]
async fn a_thousand_requests_at_once_on_a_cold_key_cause_one_unwrap() {
    const UNWRAPS: &str = r#"kesbox_hsm_calls_total{call="unwrap"}"#;
    let (node, before) = tokio::task::spawn_blocking(|| {
        let mut node = Node::running();
        node.root_client().create_key("cold");
        let before = node.restart().metric(UNWRAPS);
        (node, before)
    })
    .await
    .unwrap();

    let mut tls = node.pki.client_tls(Some(&node.root), &rustls::version::TLS13);
    tls.alpn_protocols = vec![b"h2".to_vec()];
    let client = reqwest::Client::builder().tls_backend_preconfigured(tls).no_proxy();
    let client = client.timeout(kesbox_harness::PATIENCE).build().unwrap();
    client.get(format!("{}/version", node.url())).send().await.unwrap();
    let url = format!("{}/v1/key/generate/cold", node.url());
    let replies =
        futures_util::future::join_all((0..1000).map(|_| client.post(&url).body("{}").send()));
    replies.await.into_iter().for_each(|reply| assert_eq!(reply.unwrap().status(), 200));

    let after = tokio::task::spawn_blocking(move || node.metric(UNWRAPS)).await.unwrap();
    assert_eq!(after - before, 1.0);
}
