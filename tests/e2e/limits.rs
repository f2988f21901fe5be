//! Slow, idle and oversized clients get a quick refusal, and stop nobody else.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;

use kesbox_harness::{Credentials, Load, Method, Node, PATIENCE, Protocol, b64, eventually};
use rustls::version::TLS13;
use rustls::{ClientConnection, StreamOwned};
use serde_json::json;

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
    let mut strangers: Vec<_> = (0..600).map(|_| connect(&node, &stranger)).collect();
    for stream in &mut strangers {
        assert_eq!(status_of(stream, "GET /v1/status HTTP/1.1\r\nHost: x\r\n\r\n"), "403");
    }
    let mut silent: Vec<_> = (0..1500).map(|_| tcp(&node)).collect();
    assert_eq!(silent[400].read(&mut [0]).unwrap(), 0, "an old one is closed");
    silent[1499].set_nonblocking(true).unwrap();
    assert_eq!(silent[1499].read(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);

    let newcomer = node.root_client();
    newcomer.generate("k", b"");
    eventually("the strangers are held to their limit", || {
        let metrics = newcomer.get("/v1/node/metrics").text;
        let open = metrics.lines().find_map(|line| line.strip_prefix("kesbox_connections "));
        open.unwrap().parse::<u32>().unwrap() <= 512 + 2
    });
    load.finish().assert_no_failures();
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
    let subscribe = || root.request(Method::GET, "/v1/log/error").send().unwrap();
    let streams: Vec<_> = (0..64).map(|_| subscribe()).collect();
    assert!(streams.iter().all(|stream| stream.status() == 200));
    assert_eq!(subscribe().status(), 429);
    drop(streams);
    eventually("a place is free again", || subscribe().status() == 200);
}
