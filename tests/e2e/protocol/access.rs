//! Policies and root, on the examples of KES's own documentation.

use kesbox_harness::{Client, Credentials, Method, Node, Protocol, Run};
use rustls::version::TLS13;
use serde_json::{Value, json};

use super::{PROHIBITED, on_every_transport};

fn node_with_my_policy() -> (Node, Credentials) {
    let mut node = Node::configured();
    let app = node.pki.client();
    let allow = [
        "/v1/metrics",
        "/v1/key/create/my-key",
        "/v1/key/generate/my-key*",
        "/v1/key/decrypt/my-key*",
    ];
    node.policy("my-policy", &allow, &["/v1/key/*/my-key-internal*"], &[&app]).init().start();
    (node, app)
}

#[test]
fn deny_rules_come_first_then_allow_rules_then_refusal() {
    let (node, app) = node_with_my_policy();
    node.client(&app).create_key("my-key");
    for name in ["my-key2", "my-key-internal", "my-key-internal2", "key-to-generate1"] {
        node.root_client().create_key(name);
    }
    on_every_transport(&node, &app, |client, _| {
        client.get("/v1/metrics").ok();
        for name in ["my-key", "my-key2"] {
            let key = client.generate(name, b"");
            assert_eq!(
                client.decrypt(name, &key.ciphertext, b"").bytes("plaintext"),
                key.plaintext
            );
        }
        for path in [
            "create/my-key-internal",
            "generate/my-key-internal",
            "generate/my-key-internal2",
            "decrypt/my-key-internal",
            "create/my-key2",
            "generate/key-to-generate1",
            "encrypt/my-key",
        ] {
            client.post(&format!("/v1/key/{path}"), json!({})).is_error(403, PROHIBITED);
        }
        client.get("/v1/status").is_error(403, PROHIBITED);
    });
}

#[test]
fn a_refusal_is_logged_with_identity_path_and_deciding_rule() {
    let (node, app) = node_with_my_policy();
    let stranger = node.pki.client();
    for (caller, path, rule) in [
        (&app, "/v1/key/generate/my-key-internal", "my-policy: deny /v1/key/*/my-key-internal*"),
        (&app, "/v1/key/create/my-key2", "my-policy: no"),
        (&stranger, "/v1/key/generate/my-key7", "no policy"),
    ] {
        node.client(caller).post(path, json!({})).is_error(403, PROHIBITED);
        let line = node.wait_for_line(path);
        assert!(line.contains(&caller.identity) && line.contains(rule), "{line}");
    }
}

#[test]
fn an_identity_without_a_policy_gets_nothing_but_the_version() {
    let node = Node::running();
    let stranger = node.client(&node.pki.client());
    for route in node.root_client().get("/v1/api").json().as_array().unwrap() {
        let method: Method = route["method"].as_str().unwrap().parse().unwrap();
        let path = route["path"].as_str().unwrap();
        let path = if path.ends_with('/') { format!("{path}k") } else { path.to_owned() };
        let expected = match &*path {
            "/version" => 200,
            "/v1/identity/self/describe" => 404,
            _ => 403,
        };
        assert_eq!(stranger.send(method, &path, "{}").status, expected, "{path}");
    }
}

#[test]
fn a_wildcard_written_for_kes_does_not_reach_our_routes() {
    let mut node = Node::configured();
    let app = node.pki.client();
    node.policy("everything", &["*", "/v1/*", "/v1/key/*"], &[], &[&app]).init().start();
    let client = node.client(&app);
    client.create_key("k");
    for path in [
        "key/rotate/k",
        "key/restore/k",
        "key/purge/k",
        &format!("identity/block/{}", app.identity),
    ] {
        client.post(&format!("/v1/{path}"), json!({})).is_error(403, PROHIBITED);
    }
    for path in ["key/versions/k", "node/status", "node/metrics", "bundle/active"] {
        client.get(&format!("/v1/{path}")).is_error(403, PROHIBITED);
    }
}

#[test]
fn a_policy_has_many_identities_and_each_server_its_own_mapping() {
    let mut first = Node::configured();
    let mut second = first.sibling();
    let (ann, bob) = (first.pki.client(), first.pki.client());
    first.policy("Policy1", &["/v1/status"], &[], &[&ann, &bob]).init().start();
    second.policy("Policy2", &["/v1/metrics"], &[], &[&ann]).init().start();
    let statuses =
        |client: Client| ["/v1/status", "/v1/metrics"].map(|path| client.get(path).status);
    assert_eq!(statuses(first.client(&ann)), [200, 403]);
    assert_eq!(statuses(first.client(&bob)), [200, 403]);
    assert_eq!(statuses(second.client(&ann)), [403, 200]);
    assert_eq!(statuses(second.client(&bob)), [403, 403]);
}

#[test]
fn no_identity_has_two_policies_and_root_has_none() {
    let mut node = Node::configured();
    let (app, root) = (node.pki.client(), node.root.clone());
    node.init().policy("one", &["/v1/status"], &[], &[&app]);
    for holder in [&app, &root] {
        let error = node.policy("two", &["/v1/metrics"], &[], &[holder]).local(&["server"]).fails();
        assert!(error.contains(&holder.identity) && error.contains("two"), "{error}");
    }
}

#[test]
fn any_text_may_stand_in_a_policy_for_an_identity() {
    let mut node = Node::configured();
    let app = node.pki.client();
    let identities = json!(["_", "disabled", "foobar123", app.identity]);
    node.set("policy.app", json!({"allow": ["/v1/status"], "identities": identities}))
        .init()
        .start();
    node.client(&app).get("/v1/status").ok();
    node.client(&node.pki.client()).get("/v1/status").is_error(403, PROHIBITED);
}

#[test]
fn root_must_be_given_and_anything_but_a_hash_disables_it() {
    let mut node = Node::configured();
    let other = node.pki.client();
    node.init();
    for flag in ["--root=_", "--root=disabled", "--root=foobar123"] {
        node.start_with(&[flag]).root_client().get("/v1/status").is_error(403, PROHIBITED);
        node.stop();
    }
    node.set("admin.identity", "disabled")
        .start()
        .root_client()
        .get("/v1/status")
        .is_error(403, PROHIBITED);

    let error = node.stop().set("admin", Value::Null).local(&["server"]).fails();
    assert!(error.contains("admin.identity") && error.contains("--root"), "{error}");
    node.start_with(&["--root", &other.identity]).client(&other).create_key("k");
}

#[test]
fn only_probes_can_be_opened_to_everyone() {
    let mut node = Node::configured();
    let probes = ["/v1/ready", "/v1/status", "/v1/metrics", "/v1/api"];
    node.set("api./v1/ready.skip_auth", true).init().start();
    let anonymous = |node: &Node| {
        let client = Client::new(&node.url(), node.pki.client_tls(None, &TLS13), Protocol::Http1);
        (probes.map(|path| client.get(path).status), client.get("/v1/key/list/").status)
    };
    assert_eq!(anonymous(&node), ([200, 400, 400, 400], 400));

    for probe in probes {
        node.set(&format!("api.{probe}.skip_auth"), true);
    }
    assert_eq!(anonymous(node.restart()), ([200; 4], 400));

    let error = node.stop().set("api./v1/key/generate/.skip_auth", true).local(&["server"]).fails();
    assert!(error.contains("skip_auth") && error.contains("/v1/key/generate/"), "{error}");
}

#[test]
fn settings_that_kes_ignores_stop_the_server() {
    let mut node = Node::configured();
    node.init();
    for (section, setting, named) in [
        (
            "policy",
            json!({"app": {"allow": ["/v1/key/*"], "denny": ["/v1/key/delete/*"]}}),
            "denny",
        ),
        ("tls.proxy", json!({"identities": ["0".repeat(64)]}), "proxy"),
        ("keys", json!([{"name": "my.key"}]), "my.key"),
    ] {
        let error = node.set(section, setting).local(&["server"]).fails();
        assert!(error.contains(named), "{error}");
        node.set(section, Value::Null);
    }
}
