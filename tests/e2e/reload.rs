//! Settings and certificates change under a running server, and it stops without losing a reply.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::symlink;

use kesbox_harness::{Client, Credentials, Load, Method, Node, Pki, Protocol, Signal, eventually};
use rustls::version::TLS13;

use crate::limits::connect;

fn can_connect(node: &Node, trusted: &Pki, credentials: &Credentials) -> bool {
    let tls = trusted.client_tls(Some(credentials), &TLS13);
    Client::new(&node.url(), tls, Protocol::Http2).try_send(Method::GET, "/version", "").is_ok()
}

/// Swaps one link to a folder of files, as Kubernetes does for a secret.
fn mount(node: &Node, name: &str, pki: &Pki, authorities: &[u8]) {
    let (server, folder) = (pki.server(), node.path(name));
    fs::create_dir(&folder).unwrap();
    fs::copy(server.key_file, folder.join("key")).unwrap();
    fs::copy(server.cert_file, folder.join("cert")).unwrap();
    fs::write(folder.join("ca"), authorities).unwrap();
    symlink(folder, node.path("next")).unwrap();
    fs::rename(node.path("next"), node.path("tls")).unwrap();
}

#[test]
fn swapped_certificates_and_cas_take_effect_without_dropping_a_connection() {
    let mut node = Node::configured();
    mount(&node, "old", &node.pki, &fs::read(node.pki.ca_file()).unwrap());
    node.set("tls.key", "tls/key").set("tls.cert", "tls/cert").set("tls.ca", "tls/ca");
    node.init().start().root_client().create_key("k");
    // This client does not trust the new certificate, so it proves that it never connected again.
    let load = Load::round_trips(node.root_client(), "k");

    let new = Pki::create();
    let both = [&*node.pki, &new].map(|pki| fs::read(pki.ca_file()).unwrap()).concat();
    mount(&node, "new", &new, &both);
    eventually("the new CA's clients connect", || can_connect(&node, &new, &new.client()));
    load.finish().assert_no_failures();

    mount(&node, "newest", &new, &fs::read(new.ca_file()).unwrap());
    eventually("the old CA is not trusted", || !can_connect(&node, &new, &node.root));
}

#[test]
fn a_bad_file_keeps_every_old_setting_until_it_is_mended() {
    let mut node = Node::configured();
    let app = node.pki.client();
    mount(&node, "old", &node.pki, b"");
    node.set("tls.key", "tls/key").set("tls.cert", "tls/cert").init().start();
    let certificate = fs::read(node.path("tls/cert")).unwrap();
    fs::write(node.path("tls/cert"), &certificate[..100]).unwrap();
    node.policy("app", &["/v1/status"], &[], &[&app]).signal(Signal::SIGHUP);

    assert!(node.wait_for_line("keeping the old settings").contains("tls.cert"));
    let status = node.root_client().get("/v1/node/status").json();
    assert!(status["reload_fault"].as_str().unwrap().contains("cut short"), "{status}");
    assert!(node.root_client().get("/v1/node/metrics").text.contains("kesbox_config_current 0"));
    let app = node.client(&app);
    app.get("/v1/status").is_error(403, "prohibited by policy");

    fs::write(node.path("tls/cert"), certificate).unwrap();
    eventually("the open connection gets the new policy", || app.get("/v1/status").status == 200);
}

#[test]
fn a_log_stream_ends_when_its_rule_is_withdrawn() {
    let mut node = Node::configured();
    let reader = node.pki.client();
    node.policy("reader", &["/v1/log/*"], &[], &[&reader]).init().start();
    let streams = ["/v1/log/audit", "/v1/log/error"]
        .map(|path| node.client(&reader).request(Method::GET, path).send().unwrap());
    node.policy("reader", &[], &[], &[&reader]).signal(Signal::SIGHUP);
    for stream in streams {
        assert_eq!(stream.status(), 200);
        stream.text().expect("the stream ends in good order");
    }
}

#[test]
fn a_certificate_near_its_end_is_a_warning_and_a_metric() {
    let mut node = Node::configured();
    let expiry = std::time::SystemTime::now() + std::time::Duration::from_hours(48);
    let server = node.pki.issue(Pki::ed25519_key(), |params| {
        *params = rcgen::CertificateParams::new(["127.0.0.1".into()]).unwrap();
        params.not_after = expiry.into();
    });
    node.set("tls.key", server.key_file.to_str()).set("tls.cert", server.cert_file.to_str());
    node.init().start().wait_for_line("the certificate in tls.cert expires at");
    let seconds = jiff::Timestamp::try_from(expiry).unwrap().as_second();
    let series = format!(r#"expiry_timestamp_seconds{{certificate="server"}} {seconds}"#);
    assert!(node.root_client().get("/v1/node/metrics").text.contains(&series));
}

#[test]
fn shutdown_answers_the_request_in_progress() {
    let mut node = Node::running();
    let root = node.root_client();
    root.create_key("k");
    let mut slow = connect(&node, &node.root);
    slow.write_all(b"POST /v1/key/generate/k HTTP/1.1\r\nHost: x\r\nContent-Length: 2\r\n\r\n{")
        .unwrap();
    eventually("the request is in progress", || {
        root.get("/v1/metrics").text.contains("kes_http_request_active 1")
    });

    node.signal(Signal::SIGTERM);
    eventually("the port closes", || TcpStream::connect(node.address()).is_err());
    slow.write_all(b"}").unwrap();
    let mut reply = String::new();
    slow.read_to_string(&mut reply).unwrap();
    assert!(reply.starts_with("HTTP/1.1 200") && reply.contains("ciphertext"), "{reply}");
    node.stop();
}

#[test]
fn declared_keys_are_created_once() {
    let mut node = Node::configured();
    node.set("keys", serde_json::json!([{"name": "declared"}])).init().start();
    let key = node.root_client().generate("declared", b"");
    let root = node.restart().root_client();
    assert_eq!(root.decrypt("declared", &key.ciphertext, b"").bytes("plaintext"), key.plaintext);
    assert_eq!(root.get("/v1/key/describe/declared").json()["created_by"], node.root.identity);
}
