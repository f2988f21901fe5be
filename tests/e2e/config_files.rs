//! Configuration and key files as people save them, and the errors that name what is wrong.

use std::fs;

use kesbox_harness::{Method, Node, Pki, Run, tool};
use serde_json::json;

/// What the server says of the configuration with these lines added.
fn refusal(node: &Node, added: &str) -> String {
    let clean = fs::read_to_string(node.config_file()).unwrap();
    fs::write(node.config_file(), format!("{added}\n{clean}")).unwrap();
    let error = node.local(&["server"]).fails();
    fs::write(node.config_file(), clean).unwrap();
    error
}

#[test]
fn a_mistake_is_named_with_its_line() {
    let mut node = Node::configured();
    node.env("EMPTY", "").init();
    for (added, expected) in [
        ("policy:\n  app:\n    denny: [/v1/*]", ["config.yml", "denny", "line 3"]),
        ("policy:\n  app:\n    deny: [/a]\n    deny: [/b]", ["config.yml", "deny", "line 4"]),
        ("policy:\n  app:\n    deny:\n    - /v1/key/ a", ["config.yml", "contains ' '", "line 4"]),
        ("audit: {budget: 1000}", ["config.yml", "audit.budget", "1MiB"]),
        ("audit: {checkpoint: 1h}", ["config.yml", "audit.checkpoint", "5m"]),
        (&format!("keys: {}", "[".repeat(100_000)), ["config.yml", "limit", "line 1"]),
        ("log:\u{a0}{error: on}", ["config.yml", "no-break space", "line 1"]),
        ("cache: {expiry: {any: 10}}", ["config.yml", "not a duration", "line 1"]),
        ("log:\n  error: ${KESBOX_UNSET}", ["KESBOX_UNSET", "not set", "line 2"]),
        ("policy:\n  app:\n    identities:\n    - ${EMPTY}", ["EMPTY", "is empty", "line 4"]),
        ("api:\n  /v1/redy: {skip_auth: on}", ["/v1/redy", "no route", "line 2"]),
        ("api: {/v1/key/decrypt/: {skip_auth: on}}", ["skip_auth", "cannot open", "decrypt"]),
        ("keys: [{name: a.b}]", ["keys", "a.b", "not a valid"]),
        ("policy: {a: {}}\nbundles: {fleet: f, trust: t}", ["bundles", "policy", "both"]),
    ] {
        let error = refusal(&node, added);
        assert!(expected.iter().all(|part| error.contains(part)), "{added}: {error}");
    }
}

#[test]
fn the_sample_forms_of_kes_and_windows_editors_are_read() {
    let mut node = Node::configured();
    let (app, server) = (node.pki.client(), node.pki.server());
    let root = node.root.identity.to_uppercase();
    node.set("admin.identity", root).set("tls.key", "key.pem").set("tls.cert", "cert.pem");
    node.set("tls.auth", "").set("tls.password", "").set("log", json!({"error": "INFO+2"}));
    node.set("tls.proxy", json!({"identities": [], "header": {"cert": "X-Tls-Client-Cert"}}));
    node.set("policy.app", json!({"allow": ["/v1/status"], "identities": ["${APP}"]}));
    node.env("APP", &app.identity);
    for (from, to, preamble) in [
        (server.key_file, "key.pem", "Bag Attributes\n    friendlyName: kesbox\n"),
        (server.cert_file, "cert.pem", ""),
        (node.config_file(), "config.yml", "# Größe\n"),
    ] {
        let text = format!("\u{feff}{preamble}{}\n", fs::read_to_string(from).unwrap());
        fs::write(node.path(to), text.replace('\n', "\r\n")).unwrap();
    }
    node.init().start().root_client().create_key("k");
    node.client(&app).get("/v1/status").ok();
}

#[test]
fn no_authority_is_dropped_in_silence_or_kept_by_a_backup_file() {
    let (mut node, removed) = (Node::configured(), Pki::create());
    let [own, other, old] = [&*node.pki, &Pki::create(), &removed]
        .map(|pki| fs::read_to_string(pki.ca_file()).unwrap());
    fs::create_dir(node.path("cas")).unwrap();
    node.set("tls.ca", "cas").init();
    let lines = other.lines().count();
    for (joined, line) in
        [(format!("{other}  {own}"), lines + 1), (other.trim().to_owned() + &own, lines)]
    {
        fs::write(node.path("cas/all.crt"), joined).unwrap();
        let error = node.local(&["server"]).fails();
        assert!(error.contains(&format!("all.crt: line {line}: ")), "{error}");
    }

    fs::write(node.path("cas/all.crt"), format!("\u{feff}{other}\u{feff}{own}#{old}")).unwrap();
    fs::write(node.path("cas/all.crt~"), old).unwrap();
    node.start().root_client().create_key("k");
    assert!(node.client(&removed.client()).try_send(Method::GET, "/version", "").is_err());
}

#[test]
fn every_common_key_form_serves() {
    let mut node = Node::configured();
    node.set("tls.key", "key.pem").set("tls.cert", "cert.pem").init();
    for (generate, form) in [
        ("-algorithm ed25519", "-aes256 -passout pass:secret"),
        ("-algorithm ec -pkeyopt ec_paramgen_curve:P-384", "-traditional"),
        (
            "-algorithm ec -pkeyopt ec_paramgen_curve:P-256",
            "-traditional -aes128 -passout pass:secret",
        ),
        ("-algorithm rsa", "-traditional"),
        ("-algorithm rsa", "-traditional -aes256 -passout pass:secret"),
    ] {
        for arguments in [
            &format!("genpkey {generate} -out plain.pem"),
            &format!("pkey -in plain.pem {form} -out key.pem"),
            "req -x509 -key plain.pem -subj /CN=x -addext subjectAltName=IP:127.0.0.1 -out cert.pem",
        ] {
            tool("openssl").args(arguments.split(' ')).current_dir(node.path("")).succeeds();
        }
        if form.contains("pass") {
            let error = node.set("tls.password", "wrong").local(&["server"]).fails();
            assert!(error.contains("key.pem") && error.contains("password is wrong"), "{error}");
        }
        node.set("tls.password", "secret").start();
        node.cli(&["status", "--insecure"]).succeeds();
        node.stop();
    }
}

#[test]
fn only_init_creates_a_store_and_only_once() {
    let mut node = Node::configured();
    assert!(node.local(&["server"]).fails().contains("kesbox init"));
    assert!(!node.path("keys.db").exists());
    assert!(node.local(&["init"]).run().stderr.contains("--no-recovery"));
    let key = node.init().start().root_client();
    key.create_key("k");
    assert!(node.local(&["init", "--no-recovery"]).fails().contains("already"));
    node.restart().root_client().generate("k", b"");
}

#[test]
fn a_token_that_cannot_be_opened_points_to_the_user_and_permissions() {
    let mut node = Node::configured();
    let (conf, user) = (node.path("other.conf"), tool("id").arg("-un").succeeds());
    fs::create_dir(node.path("empty")).unwrap();
    // SoftHSM takes a folder that it may not read for one that is not there.
    for folder in ["missing", "empty"] {
        fs::write(&conf, format!("directories.tokendir = {}", node.path(folder).display()))
            .unwrap();
        let error = node.env("SOFTHSM2_CONF", &conf).local(&["init", "--no-recovery"]).fails();
        assert!(
            error.contains(&format!("the user {}, who needs permission", user.trim())),
            "{error}"
        );
    }
}
