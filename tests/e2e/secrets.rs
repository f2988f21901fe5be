//! Known secrets go through a node, and then turn up nowhere but in the replies that must hold them.

use std::fs;
use std::path::Path;
use std::process::Command;

use kesbox_harness::{Client, Credentials, DataKey, Method, Node, Pki, Run, Token, b64, unb64};
use memchr::memmem;
use serde_json::json;

const MASTER_KEY: &[u8; 32] = b"\x9e\x01an imported master key\xfa\x07\xc3\x11\x80\x5d\xee\x42";
const PLAINTEXT: &[u8] = b"a plaintext that nobody may find";
const CONTEXT: &[u8] = br#"{"bucket":"a context that nobody may find"}"#;
const PASSWORD: &str = "the-tls-password-4711";
/// No secret: finding it shows that a place was really searched.
const KEY: &str = "a-key-name-to-find";

/// What was searched, by where it came from.
type Places = Vec<(String, Vec<u8>)>;

/// Raw, hex, as Rust prints bytes, and base64 at each alignment within a longer text.
fn spellings(secret: &[u8]) -> Vec<Vec<u8>> {
    let listed = format!("{secret:?}").trim_matches(['[', ']']).to_owned();
    let texts = [hex::encode(secret), hex::encode_upper(secret), listed.replace(' ', ""), listed];
    let base64 = (0..3).map(|skip| b64(&secret[skip..][..(secret.len() - skip) / 3 * 3]));
    texts.into_iter().chain(base64).map(String::into_bytes).chain([secret.to_vec()]).collect()
}

fn holds(content: &[u8], secret: &[u8]) -> bool {
    spellings(secret).iter().any(|spelling| memmem::find(content, spelling).is_some())
}

fn add_files(folder: &Path, places: &mut Places) {
    for path in folder.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            add_files(&path, places);
            continue;
        }
        let (name, content) = (path.display().to_string(), fs::read(&path).unwrap());
        if name.ends_with(".zst") {
            places.push((format!("{name}, unpacked"), zstd::decode_all(&*content).unwrap()));
        }
        places.push((name, content));
    }
}

fn add_output(command: &mut Command, places: &mut Places) -> Option<i32> {
    let outcome = command.run();
    places.push((outcome.command, (outcome.stdout + &outcome.stderr).into()));
    outcome.code
}

fn use_every_route(root: &Client) -> Vec<DataKey> {
    let post = |route: &str, body| root.post(&format!("/v1/key/{route}/{KEY}"), body).json();
    root.post(
        &format!("/v1/key/import/{KEY}"),
        json!({"key": b64(MASTER_KEY), "cipher": "AES256"}),
    )
    .ok();
    let context = b64(CONTEXT);
    let sealed = post("encrypt", json!({"plaintext": b64(PLAINTEXT), "context": context}));
    let sealed = json!({"ciphertext": sealed["ciphertext"], "context": context});
    post("hmac", json!({"message": b64(PLAINTEXT)}));
    post("rotate", json!({}));
    post("rewrap", sealed.clone());
    post("bulk/decrypt", json!([sealed]));
    assert_eq!(unb64(&post("decrypt", sealed)["plaintext"]), PLAINTEXT);

    let bulk = &post("bulk/generate", json!([{"context": context}]))[0];
    let (plaintext, ciphertext) = (unb64(&bulk["plaintext"]), unb64(&bulk["ciphertext"]));
    let data_keys = vec![DataKey { plaintext, ciphertext }, root.generate(KEY, CONTEXT)];
    for data_key in &data_keys {
        root.decrypt(KEY, &data_key.ciphertext, CONTEXT).ok();
    }
    data_keys
}

/// Sends the secrets in requests that are forbidden, malformed, or for a key that is not there.
fn add_error_replies(node: &Node, stranger: &Credentials, places: &mut Places) {
    let sound = json!({
        "key": b64(MASTER_KEY), "cipher": "DES", "context": b64(CONTEXT),
        "plaintext": b64(PLAINTEXT), "ciphertext": b64(PLAINTEXT), "message": b64(PLAINTEXT),
    })
    .to_string();
    let not_base64 = sound.replace("=\"", "=!\"");
    let (root, stranger) = (node.root_client(), node.client(stranger));
    for route in ["import", "generate", "encrypt", "decrypt", "hmac", "rewrap", "bulk/decrypt"] {
        for (client, key, body) in [
            (&stranger, KEY, sound.clone()),
            (&root, "absent", sound.clone()),
            (&root, KEY, sound[..sound.len() - 1].to_owned()),
            (&root, KEY, not_base64.clone()),
            (&root, KEY, format!("[{sound}]")),
        ] {
            let reply = client.send(Method::POST, &format!("/v1/key/{route}/{key}"), body);
            assert!(reply.status >= 400, "{route}/{key}: {reply:?}");
            places.push((format!("the error reply of {route}"), format!("{reply:?}").into()));
        }
    }
}

#[test]
fn no_secret_is_logged_reported_or_stored() {
    let mut node = Node::configured();
    let server = node.pki.server();
    let locked = kesbox::tls::traditional_pem::encrypt(server.key().secret_der(), PASSWORD);
    fs::write(node.path("server.key"), locked.unwrap()).unwrap();
    let tls = json!({
        "key": "server.key", "cert": server.cert_file, "password": "${PASSWORD}", "auth": "off",
    });
    let app = node.pki.self_signed(Pki::ed25519_key(), |_| {});
    node.set("tls", tls).env("PASSWORD", PASSWORD).set("log.error", "debug");
    node.policy("app", &["/v1/key/describe/*"], &[], &[&app]).init().start();

    let mut places = Places::new();
    let data_keys = use_every_route(&node.root_client());
    add_error_replies(&node, &node.pki.client(), &mut places);
    let api_key = app.api_key();
    for (verb, api_key, code) in
        [("info", &*api_key, 0), ("rm", &api_key, 1), ("info", &format!("{api_key}AAAA"), 1)]
    {
        let mut command = node.cli(&["key", verb, KEY]);
        command.env_remove("MINIO_KES_CERT_FILE").env_remove("MINIO_KES_KEY_FILE");
        assert_eq!(add_output(command.env("MINIO_KES_API_KEY", api_key), &mut places), Some(code));
    }
    for path in ["/v1/metrics", "/v1/node/metrics", "/v1/status", "/v1/node/status"] {
        places.push((path.into(), node.root_client().get(path).ok().text.clone().into()));
    }
    for pid in node.worker_pids().into_iter().chain([node.pid()]) {
        places.push(("arguments".into(), fs::read(format!("/proc/{pid}/cmdline")).unwrap()));
    }
    places.push(("log".into(), node.stop().log().into()));
    for command in [&["backup", "keys.backup"][..], &["doctor"], &["audit", "show", "--json"]] {
        assert_eq!(add_output(&mut node.local(command), &mut places), Some(0), "{command:?}");
    }
    add_files(&node.path(""), &mut places);

    for (place, known) in [
        ("log", KEY),
        ("keys.db", KEY),
        ("keys.backup", KEY),
        ("unpacked", KEY),
        ("arguments", "worker"),
    ] {
        let mut searched = places.iter().filter(|(name, _)| name.ends_with(place));
        assert!(searched.any(|(_, content)| holds(content, known.as_bytes())), "{place}");
    }
    let (server_key, api_seed) = (server.key(), &unb64(&json!(api_key["kes:v1:".len()..]))[1..]);
    let secrets = [
        ("the master key", &MASTER_KEY[..]),
        ("a data key", &data_keys[0].plaintext),
        ("a data key", &data_keys[1].plaintext),
        ("the plaintext", PLAINTEXT),
        ("the context", b"a context that nobody may find"),
        ("the PIN", Token::PIN.as_bytes()),
        ("the TLS password", PASSWORD.as_bytes()),
        ("the TLS key", server_key.secret_der()),
        ("the API key", api_seed),
    ];
    for (what, secret) in secrets {
        for (place, content) in &places {
            assert!(!holds(content, secret), "{what} is in {place}");
        }
    }
}

#[test]
fn the_search_finds_a_secret_inside_longer_base64() {
    for lead in ["", "a", "ab"] {
        let text = b64([lead.as_bytes(), MASTER_KEY, b"tail"].concat());
        assert!(holds(text.as_bytes(), MASTER_KEY) && !holds(text.as_bytes(), PLAINTEXT));
    }
}
