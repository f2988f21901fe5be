//! Slow, idle and oversized clients get a quick refusal, and stop nobody else.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;

use kesbox_harness::{Credentials, Load, Method, Node, PATIENCE, Protocol, Run, b64, eventually};
use rustls::version::TLS13;
use rustls::{ClientConnection, StreamOwned};
use serde_json::{Value, json};

use crate::frames::{Frames, RESET, SETTINGS};

pub type Stream = StreamOwned<ClientConnection, TcpStream>;

/// An HTTP/1.1 connection to write to by hand.
pub fn connect(node: &Node, credentials: &Credentials) -> Stream {
    connect_for(node, credentials, Protocol::Http1)
}

pub fn connect_for(node: &Node, credentials: &Credentials, protocol: Protocol) -> Stream {
    let mut tls = node.pki.client_tls(Some(credentials), &TLS13);
    tls.alpn_protocols = vec![protocol.alpn().to_vec()];
    let session = ClientConnection::new(tls.into(), node.address().ip().into()).unwrap();
    StreamOwned::new(session, tcp(node))
}

fn tcp(node: &Node) -> TcpStream {
    let tcp = TcpStream::connect(node.address()).unwrap();
    tcp.set_read_timeout(Some(PATIENCE)).unwrap();
    tcp
}

fn status_of(stream: &mut Stream, request: &str) -> String {
    stream.write_all(request.as_bytes()).unwrap();
    let mut start = [0; 12];
    stream.read_exact(&mut start).unwrap();
    String::from_utf8_lossy(&start[9..]).into_owned()
}

/// A connection that has had a reply, and so is past its handshake and admission.
fn established(node: &Node, credentials: &Credentials) -> Stream {
    let mut stream = connect(node, credentials);
    assert_eq!(status_of(&mut stream, "GET /version HTTP/1.1\r\nHost: x\r\n\r\n"), "200");
    stream
}

fn allow_many_files() {
    use nix::sys::resource::{Resource::RLIMIT_NOFILE, getrlimit, setrlimit};
    let (_, most) = getrlimit(RLIMIT_NOFILE).unwrap();
    setrlimit(RLIMIT_NOFILE, most, most).unwrap();
}

#[test]
fn silent_connections_and_idle_strangers_keep_no_client_out() {
    allow_many_files();
    let node = Node::running();
    node.root_client().create_key("k");
    let load = Load::round_trips(node.root_client(), "k");

    let stranger = node.pki.client();
    let _strangers: Vec<_> = (0..600).map(|_| established(&node, &stranger)).collect();
    let mut silent: Vec<_> = (0..1500).map(|_| tcp(&node)).collect();
    assert_eq!(silent[400].read(&mut [0]).unwrap(), 0, "an old one is closed");
    silent[1499].set_nonblocking(true).unwrap();
    assert_eq!(silent[1499].read(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);

    node.root_client().generate("k", b"");
    eventually("the strangers are held to their limit", || {
        node.metric("kesbox_connections") <= 512.0 + 2.0
    });
    load.finish().assert_no_failures();
}

#[test]
fn known_clients_are_limited_by_the_files_that_may_be_open() {
    let mut node = Node::configured();
    let modest = node.pki.client();
    node.policy("modest", &["/v1/status"], &[], &[&modest]);
    node.init().run_through(&["prlimit", "--nofile=200"]).start();
    // Their share of the 72 files that are not reserved.
    let mut clients: Vec<_> = (0..65).map(|_| established(&node, &node.root)).collect();
    let is_served = || node.root_client().try_send(Method::GET, "/version", "").is_ok();
    assert!(!is_served());
    node.wait_for_line("the limit on connections is reached");
    let create = "POST /v1/key/create/k HTTP/1.1\r\nHost: x\r\n\r\n";
    clients[0].write_all(create.as_bytes()).unwrap();
    node.wait_for_line("secret key 'k' created");
    clients.pop();
    eventually("a place is free again", is_served);

    eventually("that client has left", || {
        let mut last = connect(&node, &node.root);
        let _ = last.write_all(b"GET /version HTTP/1.1\r\nHost: x\r\n\r\n");
        last.read_exact(&mut [0]).map(|()| clients.push(last)).is_ok()
    });
    established(&node, &modest);
    let end = clients[0].read_to_end(&mut Vec::new()).unwrap_err();
    assert_eq!(end.kind(), ErrorKind::UnexpectedEof, "the oldest made way");
}

#[test]
fn streams_are_limited() {
    const MAX_CONCURRENT_STREAMS: [u8; 2] = [0, 3];
    const REFUSED_STREAM: [u8; 4] = [0, 0, 0, 7];
    let node = Node::running();
    let open = |caller: &Credentials, limit: u32| {
        let mut frames = Frames::connect(&node, caller);
        let settings = frames.receive().unwrap();
        let setting = [&MAX_CONCURRENT_STREAMS[..], &limit.to_be_bytes()].concat();
        assert!(settings.kind == SETTINGS && settings.payload.chunks(6).any(|s| s == setting));
        frames
    };
    open(&node.pki.client(), 100);
    let mut frames = open(&node.root, 1024);
    (0..=1024).for_each(|_| _ = frames.unfinished_request("POST", "/v1/key/generate/k", 0));
    frames.send().unwrap();
    let reset = std::iter::repeat_with(|| frames.receive().unwrap()).find(|f| f.kind == RESET);
    assert_eq!(reset.unwrap().payload, REFUSED_STREAM);
}

#[test]
fn a_handshake_that_stalls_is_closed() {
    let node = Node::running();
    let mut stalled = tcp(&node);
    stalled.write_all(b"\x16\x03\x01").unwrap();
    assert_eq!(stalled.read(&mut [0]).unwrap(), 0);
    node.wait_for_line("the TLS handshake took too long");
}

#[test]
fn a_body_that_never_ends_is_answered_with_a_timeout() {
    let mut node = Node::configured();
    node.set("api", json!({"/v1/key/generate/": {"timeout": "200ms"}})).init().start();
    let request = "POST /v1/key/generate/k HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n{";
    assert_eq!(status_of(&mut connect(&node, &node.root), request), "504");
}

#[test]
fn oversized_headers_are_refused() {
    let node = Node::running();
    let request =
        |size| format!("GET /version HTTP/1.1\r\nHost: x\r\nX: {}\r\n\r\n", "a".repeat(size));
    assert_eq!(status_of(&mut connect(&node, &node.root), &request(15_000)), "200");
    assert_eq!(status_of(&mut connect(&node, &node.root), &request(17_000)), "431");
    let request = node.root_client().request(Method::GET, "/version");
    assert_eq!(request.header("x", "a".repeat(17_000)).send().unwrap().status(), 431);
}

#[test]
fn requests_that_cannot_be_read_are_audited() {
    let node = Node::running();
    let oversized = format!("GET /{} HTTP/1.1\r\n\r\n", "a".repeat(17_000));
    for (request, status) in [("GET /version HTTP/1.1\r\nno colon\r\n\r\n", 400), (&oversized, 431)]
    {
        assert_eq!(status_of(&mut connect(&node, &node.root), request), status.to_string());
        eventually("the log has it", || {
            let log = node.local(&["audit", "show", "--json"]).succeeds();
            let mut records = log.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
            records.any(|record| {
                record["status"] == status && record["identity"] == node.root.identity
            })
        });
    }
}

#[test]
fn whatever_encrypt_accepts_decrypt_accepts() {
    let node = Node::running();
    let root = node.root_client();
    root.create_key("k");
    let encrypt = |size| root.post("/v1/key/encrypt/k", json!({"plaintext": b64(vec![7; size])}));
    let largest = encrypt(749_908).bytes("ciphertext");
    assert_eq!(root.decrypt("k", &largest, b"").bytes("plaintext").len(), 749_908);
    encrypt(749_909).is_error(400, "the ciphertext would be too long to decrypt");
}

#[test]
fn log_subscribers_are_limited() {
    let node = Node::running();
    let root = node.root_client();
    for (path, limit) in [("/v1/log/error", 64), ("/v1/log/audit", 32)] {
        let subscribe = || root.request(Method::GET, path).send().unwrap();
        let streams: Vec<_> = (0..limit).map(|_| subscribe()).collect();
        assert!(streams.iter().all(|stream| stream.status() == 200));
        assert_eq!(subscribe().status(), 429);
        drop(streams);
        eventually("a place is free again", || subscribe().status() == 200);
    }
}
