//! Which certificates get in, and as whom.

use std::fs;

use kesbox_harness::{Client, Credentials, Method, Node, Pki, Protocol, Run};
use rcgen::{
    BasicConstraints, CertificateParams, ExtendedKeyUsagePurpose, IsCa, KeyPair, date_time_ymd,
};
use rustls::crypto::aws_lc_rs;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::version::{TLS12, TLS13};
use rustls::{HandshakeKind, NamedGroup};
use serde_json::Value;

use super::verbatim;

/// A node whose one policy has all of these holders.
fn start(node: &mut Node, flags: &[&str], holders: &[&Credentials]) {
    node.policy("app", &["/v1/status"], &[], holders).init().start_with(flags);
}

/// The status of `/v1/status`, the same on TLS 1.3 and 1.2, or `None` if the handshake fails.
#[track_caller]
fn status(node: &Node, credentials: Option<&Credentials>) -> Option<u16> {
    let [new, old] = [&TLS13, &TLS12].map(|version| {
        let client =
            Client::new(&node.url(), node.pki.client_tls(credentials, version), Protocol::Http2);
        client.try_send(Method::GET, "/v1/status", "").ok().map(|reply| reply.status)
    });
    assert_eq!(new, old, "TLS 1.3 and 1.2 differ");
    new
}

fn expire(params: &mut CertificateParams) {
    params.not_after = date_time_ymd(2020, 1, 1);
}

/// Certificates that `tls.auth: on` must refuse and `off` must accept.
fn flawed(own: &Pki, foreign: &Pki) -> Vec<(&'static str, Credentials)> {
    let key = Pki::ed25519_key;
    let for_servers = vec![ExtendedKeyUsagePurpose::ServerAuth];
    vec![
        ("expired", own.issue(key(), expire)),
        ("not yet valid", own.issue(key(), |params| params.not_before = date_time_ymd(4000, 1, 1))),
        ("only for servers", own.issue(key(), |params| params.extended_key_usages = for_servers)),
        ("of another CA", foreign.client()),
        ("self-signed", own.self_signed(key(), |_| {})),
        // What MinIO presents 90 days after it was started with an API key.
        ("self-signed and expired", own.self_signed(key(), expire)),
        // What `openssl req -x509` makes.
        (
            "a self-signed CA",
            own.self_signed(key(), |params| {
                params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained)
            }),
        ),
    ]
}

#[test]
fn by_default_only_a_valid_client_certificate_from_the_ca_gets_in() {
    let (mut node, foreign) = (Node::configured(), Pki::create());
    let (good, flawed) = (node.pki.client(), flawed(&node.pki, &foreign));
    let holders: Vec<_> = flawed.iter().map(|(_, holder)| holder).chain([&good]).collect();
    // KES would trust the system's roots as well.
    start(node.env("SSL_CERT_FILE", foreign.ca_file()), &[], &holders);

    assert_eq!(status(&node, Some(&good)), Some(200));
    assert_eq!(status(&node, None), None);
    for (flaw, credentials) in &flawed {
        assert_eq!(status(&node, Some(credentials)), None, "{flaw}");
    }
}

#[test]
fn auth_off_ignores_issuer_dates_and_usage_but_not_policy() {
    let (mut node, foreign) = (Node::configured(), Pki::create());
    let flawed = flawed(&node.pki, &foreign);
    start(&mut node, &["--auth=off"], &flawed.iter().map(|(_, holder)| holder).collect::<Vec<_>>());

    for (flaw, credentials) in &flawed {
        assert_eq!(status(&node, Some(credentials)), Some(200), "{flaw}");
    }
    assert_eq!(status(&node, Some(&node.pki.client())), Some(403));
    assert_eq!(status(&node, None), None);

    node.stop().set("tls.auth", "off").start_with(&["--auth", "on"]);
    assert_eq!(status(&node, Some(&flawed[0].1)), None);
}

#[test]
fn auth_on_without_a_ca_names_both_ways_out() {
    let mut node = Node::configured();
    let error = node.init().set("tls.ca", Value::Null).local(&["server"]).fails();
    assert!(error.contains("tls.ca") && error.contains("off"), "{error}");
}

#[test]
fn an_open_probe_does_not_let_a_bad_certificate_in() {
    let (mut node, foreign) = (Node::configured(), Pki::create());
    let outsider = foreign.client();
    start(node.set("api./v1/ready.skip_auth", true), &[], &[&outsider]);
    assert_eq!(status(&node, None), Some(400));
    assert_eq!(status(&node, Some(&outsider)), None);
}

#[test]
fn every_kind_of_key_works_and_keeps_its_identity_when_reissued() {
    let mut node = Node::configured();
    let holders = [
        &rcgen::PKCS_ED25519,
        &rcgen::PKCS_ECDSA_P256_SHA256,
        &rcgen::PKCS_ECDSA_P384_SHA384,
        &rcgen::PKCS_RSA_SHA256,
    ]
    .map(|algorithm| node.pki.issue(KeyPair::generate_for(algorithm).unwrap(), |_| {}));
    start(&mut node, &[], &holders.each_ref());
    for holder in &holders {
        let key = KeyPair::try_from(&holder.key()).unwrap();
        let reissued = node.pki.issue(key, |params| params.serial_number = Some(2.into()));
        assert_eq!([holder, &reissued].map(|own| status(&node, Some(own))), [Some(200); 2]);
    }
}

#[test]
fn certificates_after_the_first_lend_no_identity() {
    for auth in ["--auth=on", "--auth=off"] {
        let mut node = Node::configured();
        let (app, stranger) = (node.pki.client(), node.pki.client());
        start(&mut node, &[auth], &[&app]);
        for (first, expected) in [(&app, 200), (&stranger, 403)] {
            let files = [&first.cert_file, &node.root.cert_file, &node.pki.ca_file()];
            let chain = files.map(|file| fs::read_to_string(file).unwrap()).concat();
            let padded = node.pki.save(&KeyPair::try_from(&first.key()).unwrap(), &chain);
            assert_eq!(status(&node, Some(&padded)), Some(expected), "{auth}");
            assert_eq!(node.client(&padded).get("/v1/key/list/").status, 403, "{auth}");
        }
    }
}

#[test]
fn a_certificate_without_its_key_never_gets_in() {
    for auth in ["--auth=on", "--auth=off"] {
        let mut node = Node::configured();
        start(&mut node, &[auth], &[]);
        for version in [&TLS13, &TLS12] {
            for (key, gets_in) in [(node.root.key(), true), (node.pki.client().key(), false)] {
                let key = aws_lc_rs::sign::any_supported_type(&key).unwrap();
                let presented = SingleCertAndKey::from(CertifiedKey::new(node.root.chain(), key));
                let mut tls = node.pki.client_tls(None, version);
                tls.client_auth_cert_resolver = std::sync::Arc::new(presented);
                assert_eq!(verbatim(&node, &tls, "GET /v1/status").is_ok(), gets_in, "{auth}");
            }
        }
    }
}

#[test]
fn the_identity_survives_resumption() {
    let mut node = Node::configured();
    let app = node.pki.client();
    start(&mut node, &[], &[&app]);
    for version in [&TLS13, &TLS12] {
        let sessions = [&app, &node.root].map(|own| (node.pki.client_tls(Some(own), version), own));
        for kind in [HandshakeKind::Full, HandshakeKind::Resumed, HandshakeKind::Resumed] {
            for (tls, own) in &sessions {
                let (reply, connection) =
                    verbatim(&node, tls, "GET /v1/identity/self/describe").unwrap();
                assert_eq!(connection.handshake_kind(), Some(kind));
                assert!(reply.contains(&format!(r#""identity":"{}""#, own.identity)), "{reply}");
            }
        }
    }
}

#[test]
fn key_exchange_is_hybrid_post_quantum_and_http2_is_preferred() {
    let node = Node::running();
    let mut tls = node.pki.client_tls(Some(&node.root), &TLS13);
    let (_, connection) = verbatim(&node, &tls, "GET /version").unwrap();
    assert_eq!(
        connection.negotiated_key_exchange_group().unwrap().name(),
        NamedGroup::X25519MLKEM768
    );

    tls.alpn_protocols = vec![b"http/1.1".to_vec(), b"h2".to_vec()];
    let mut connection =
        rustls::ClientConnection::new(tls.into(), node.address().ip().into()).unwrap();
    connection.complete_io(&mut std::net::TcpStream::connect(node.address()).unwrap()).unwrap();
    assert_eq!(connection.alpn_protocol(), Some(&b"h2"[..]));
}
