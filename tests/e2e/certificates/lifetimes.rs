//! An open connection ends when its certificate or its CA stops being trusted.

use std::io::{Read, Write};
use std::time::{Duration, SystemTime};

use kesbox_harness::{Credentials, Method, Node, Pki, Signal, eventually};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};

use crate::frames::{Frames, HEADERS};
use crate::limits::{Stream, connect};

/// One connection of each protocol, on which a request has been served.
fn open(node: &Node, caller: &Credentials) -> (Stream, Frames) {
    let (mut http1, mut http2) = (connect(node, caller), Frames::connect(node, caller));
    http1.write_all(b"GET /version HTTP/1.1\r\nHost: x\r\n\r\n").unwrap();
    http1.read_exact(&mut [0]).unwrap();
    assert!(is_served(&mut http2));
    (http1, http2)
}

/// It takes no notice of being asked to leave.
fn is_served(frames: &mut Frames) -> bool {
    frames.request("GET", "/version");
    frames.send().is_ok()
        && std::iter::from_fn(|| frames.receive().ok()).any(|frame| frame.kind == HEADERS)
}

fn assert_ends((mut http1, mut http2): (Stream, Frames)) {
    http1.read_to_end(&mut Vec::new()).expect("it is closed in good order");
    eventually("HTTP/2 is closed too", || !is_served(&mut http2));
}

#[test]
fn a_reload_ends_the_connections_that_it_would_not_admit_and_no_others() {
    let (mut node, other) = (Node::configured(), Pki::create());
    let folder = node.path("authorities");
    std::fs::create_dir(&folder).unwrap();
    std::fs::copy(node.pki.ca_file(), folder.join("own")).unwrap();
    std::fs::copy(other.ca_file(), folder.join("other")).unwrap();
    node.set("tls.ca", folder.to_str()).set("tls.auth", "off").init().start();
    let self_signed = other.self_signed(Pki::ed25519_key(), |_| {});
    let [unchecked, of_other, mut own] =
        [&self_signed, &other.client(), &node.root].map(|caller| open(&node, caller));

    node.set("tls.auth", "on").signal(Signal::SIGHUP);
    assert_ends(unchecked);
    std::fs::remove_file(folder.join("other")).unwrap();
    node.signal(Signal::SIGHUP);
    assert_ends(of_other);
    assert!(is_served(&mut own.1));
    assert!(node.wait_for_line("connection closed").contains(&self_signed.identity));
}

#[test]
fn a_connection_ends_when_its_certificate_or_its_ca_expires() {
    let mut node = Node::configured();
    node.set("tls.ca", "authorities");
    let (own_ca, file) =
        (std::fs::read_to_string(node.pki.ca_file()).unwrap(), node.path("authorities"));
    std::fs::write(&file, &own_ca).unwrap();
    node.init();

    let end = SystemTime::now() + Duration::from_secs(12);
    let mut params = CertificateParams::default();
    (params.is_ca, params.not_after) = (IsCa::Ca(BasicConstraints::Unconstrained), end.into());
    let ca = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
    std::fs::write(&file, own_ca + &ca.pem()).unwrap();
    let (key, mut params) = (Pki::ed25519_key(), CertificateParams::default());
    params.distinguished_name.push(rcgen::DnType::CommonName, "app");
    let of_short_ca = node.pki.save(&key, &params.signed_by(&key, &ca).unwrap().pem());
    let short = node.pki.issue(Pki::ed25519_key(), |params| params.not_after = end.into());

    node.start();
    let callers = [&of_short_ca, &short];
    for (connections, caller) in callers.map(|caller| open(&node, caller)).into_iter().zip(callers)
    {
        assert_ends(connections);
        assert!(node.client(caller).try_send(Method::GET, "/version", "").is_err());
        assert!(node.wait_for_line(&caller.identity).contains("certificate has expired"));
    }
    node.root_client().get("/version").ok();
}
