//! Paths, methods, and the order of the checks.

use std::io::{Read, Write};
use std::net::TcpStream;

use kesbox_harness::{Client, Method, Node, PATIENCE, Protocol};
use rustls::version::TLS13;
use serde_json::json;

use super::{BAD_BODY, NO_KEY, PROHIBITED, on_every_transport, verbatim};

#[test]
fn an_unknown_route_is_a_plain_text_404() {
    let node = Node::running();
    on_every_transport(&node, &node.root, |client, _| {
        for path in ["/", "/v1", "/v1/key/", "/v1/status/", "/v1/key/export/k", "/V1/status"] {
            let reply = client.get(path);
            assert_eq!((reply.status, &*reply.text), (404, "404 page not found\n"), "{path}");
            assert!(reply.header("content-type").unwrap().starts_with("text/plain"));
        }
    });
}

#[test]
fn a_wrong_method_names_the_right_one() {
    let node = Node::running();
    on_every_transport(&node, &node.root, |client, _| {
        for (sent, path, expected) in [
            (Method::GET, "/v1/key/create/k", "PUT"),
            (Method::DELETE, "/v1/key/generate/k", "PUT"),
            (Method::GET, "/v1/key/delete/k", "DELETE"),
            (Method::PUT, "/v1/status", "GET"),
        ] {
            let reply = client.send(sent.clone(), path, "");
            reply.is_error(405, &format!("received method '{sent}' expected '{expected}'"));
            assert_eq!(reply.header("accept"), Some(expected));
        }
        assert_eq!(client.send(Method::POST, "/v1/key/delete/k", "").status, 405);
        let head = client.send(Method::HEAD, "/v1/status", "");
        assert_eq!((head.status, &*head.text), (405, ""));
    });
}

#[test]
fn the_first_check_that_fails_answers() {
    let mut node = Node::configured();
    node.set("api./v1/ready.skip_auth", true).init().start();
    let anonymous = Client::new(&node.url(), node.pki.client_tls(None, &TLS13), Protocol::Http2);
    let (stranger, root) = (node.client(&node.pki.client()), node.root_client());
    let bad_name = "/v1/key/encrypt/a.b";

    assert_eq!(anonymous.get("/v1/key/nothing/a.b").status, 404);
    assert_eq!(anonymous.get(bad_name).status, 405);
    anonymous.send(Method::PUT, bad_name, "{").is_error(400, "tls: client certificate is required");
    stranger.send(Method::PUT, bad_name, "{").is_error(403, PROHIBITED);
    root.send(Method::PUT, bad_name, "{")
        .is_error(400, "key name 'a.b' is empty, too long or contains invalid characters");
    root.send(Method::PUT, "/v1/key/encrypt/absent", "{").is_error(400, BAD_BODY);
    root.send(Method::PUT, "/v1/key/encrypt/absent", "{}").is_error(404, NO_KEY);
}

#[test]
fn an_untidy_path_is_redirected_and_never_carried_out() {
    let node = Node::running();
    let tls = node.pki.client_tls(Some(&node.root), &TLS13);
    for (path, location) in [
        ("//v1/key/create/k", "/v1/key/create/k"),
        ("/v1/key//create/k", "/v1/key/create/k"),
        ("/v1/key/create/./k", "/v1/key/create/k"),
        ("/v1/key/create/other/../k", "/v1/key/create/k"),
        ("/v1/key/create", "/v1/key/create/"),
    ] {
        let reply = verbatim(&node, &tls, &format!("PUT {path}")).unwrap().0.to_lowercase();
        assert!(reply.starts_with("http/1.1 307 "), "{path}: {reply}");
        assert!(reply.contains(&format!("\r\nlocation: {location}\r\n")), "{path}: {reply}");
    }
    assert_eq!(node.root_client().get("/v1/key/list/").json(), json!({"names": []}));
}

#[test]
fn the_name_that_is_judged_is_the_name_that_is_used() {
    let mut node = Node::configured();
    let app = node.pki.client();
    node.policy("app", &["/v1/key/generate/app*"], &["/v1/key/*/app-secret"], &[&app])
        .init()
        .start();
    let root = node.root_client();
    ["app", "app-secret", "other"].iter().for_each(|name| root.create_key(name));

    on_every_transport(&node, &app, |client, _| {
        let made = client.post("/v1/key/generate/%61pp", json!({}));
        root.decrypt("app", &made.bytes("ciphertext"), b"").ok();
        client.post("/v1/key/generate/app%2Dsecre%74", json!({})).is_error(403, PROHIBITED);
    });
    let tls = node.pki.client_tls(Some(&app), &TLS13);
    for name in [
        "app/../other",
        "app%2F..%2Fother",
        "app/%2e%2e/other",
        "app-secret/",
        "app-secret%00",
        "app-secret%20",
        "app%252Dsecret",
        "app%ff",
        "app%",
    ] {
        let reply = verbatim(&node, &tls, &format!("PUT /v1/key/generate/{name}")).unwrap().0;
        assert!(["307", "400", "403", "404"].contains(&&reply[9..12]), "{name}: {reply}");
    }
}

#[test]
fn a_listing_without_its_slash_is_judged_as_if_it_had_one() {
    let mut node = Node::configured();
    let (lister, denied) = (node.pki.client(), node.pki.client());
    node.policy("lister", &["/v1/key/list/*"], &[], &[&lister]);
    node.policy("denied", &["/v1/key/*"], &["/v1/key/list/*"], &[&denied]).init().start();
    assert_eq!(node.client(&lister).get("/v1/key/list").json(), json!({"names": []}));
    node.client(&denied).get("/v1/key/list").is_error(403, PROHIBITED);
}

#[test]
fn cleartext_http_gets_a_plain_text_400() {
    let node = Node::running();
    let mut tcp = TcpStream::connect(node.address()).unwrap();
    tcp.set_read_timeout(Some(PATIENCE)).unwrap();
    tcp.write_all(b"GET /version HTTP/1.1\r\nhost: localhost\r\n\r\n").unwrap();
    let mut start = [0; 12];
    tcp.read_exact(&mut start).unwrap();
    assert!(start.starts_with(b"HTTP/1.") && start.ends_with(b" 400"), "{}", start.escape_ascii());
}
