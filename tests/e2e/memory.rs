//! Long bodies and unread replies cost bounded memory, and fail no quiet client.
//!
//! `KESBOX_FLOODS=full` runs them at full size; `--nocapture` shows each peak.

use std::io::{Read, Write};
use std::time::Duration;

use futures_util::future::join_all;
use kesbox_harness::{Credentials, Load, Method, Node, Protocol, b64, eventually, vectors};
use rustls::version::TLS13;
use serde_json::json;

use crate::floods::peak_memory_kib;
use crate::frames::Frames;
use crate::limits::connect;
use crate::migrate::Kes;

const BULK: &str = "/v1/key/bulk/generate/k";
const BULK_LIMIT: usize = 4 << 20;

fn is_full() -> bool {
    std::env::var("KESBOX_FLOODS").is_ok_and(|size| size == "full")
}

fn size(quick: usize, full: usize) -> usize {
    if is_full() { full } else { quick }
}

/// A node with open metrics, and an identity that may list keys and make data keys.
fn configured() -> (Node, Credentials) {
    let mut node = Node::configured();
    let heavy = node.pki.client();
    node.policy("heavy", &["/v1/key/generate/*", "/v1/key/list/*"], &[], &[&heavy]);
    // An unoptimised server on a busy machine needs more time than the default.
    let patient = json!({"timeout": "10m"});
    let api = json!({
        "/v1/node/metrics": {"skip_auth": true},
        "/v1/key/bulk/generate/": patient,
        "/v1/key/generate/": patient,
        "/v1/key/list/": patient,
    });
    // The allocator keeps freed memory for a fixed time, so the peak would depend on how much
    // this machine gets through in that time. Only the full floods leave room for that.
    if !is_full() {
        node.env("MIMALLOC_PURGE_DELAY", "0");
    }
    node.set("api", api).init();
    (node, heavy)
}

/// Runs `flood` beside a quiet client. What it returns stays open while that client's longest
/// requests are tried too.
fn stays_within<T>(mib: u64, node: &mut Node, flood: impl FnOnce(&Node) -> T) {
    let root = node.start().root_client();
    root.create_key("k");
    let load = Load::round_trips(node.root_client(), "k");
    let before = peak_memory_kib(node);

    let _held = flood(node);
    root.post("/v1/key/encrypt/k", json!({"plaintext": b64(vec![7; 700_000])})).ok();
    root.get("/v1/key/list/").ok();
    node.client(&node.pki.client()).get("/v1/node/metrics").ok();
    load.wait_for_rounds(20);
    load.finish().assert_no_failures();
    let peak = peak_memory_kib(node);
    println!("the peak went from {} to {} MiB", before >> 10, peak >> 10);
    assert!(peak - before < mib << 10);
}

/// Sends `count` requests at once on each of `connections`, and reads every reply.
fn all_succeed(
    node: &Node,
    caller: &Credentials,
    protocol: Protocol,
    (connections, count): (usize, usize),
    request: impl Fn(&reqwest::Client) -> reqwest::RequestBuilder,
) {
    let mut tls = node.pki.client_tls(Some(caller), &TLS13);
    tls.alpn_protocols = vec![protocol.alpn().to_vec()];
    let on_one_connection = async |_| {
        let client = reqwest::Client::builder().tls_backend_preconfigured(tls.clone()).no_proxy();
        let client = client.timeout(Duration::from_mins(10)).build().unwrap();
        client.get(format!("{}/version", node.url())).send().await.unwrap();
        let exchange = async |_| {
            let mut reply = request(&client).send().await.unwrap();
            assert_eq!(reply.status(), 200);
            while reply.chunk().await.unwrap().is_some() {}
        };
        join_all((0..count).map(exchange)).await;
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(join_all((0..connections).map(on_one_connection)));
}

fn ask_and_never_read(node: &Node, caller: &Credentials, path: &str, count: usize) -> Frames {
    let mut frames = Frames::connect(node, caller);
    (0..count).for_each(|_| _ = frames.request("GET", path));
    // The server may hang up on this.
    let _ = frames.send();
    frames
}

#[test]
fn strangers_cannot_pile_up_metrics_pages() {
    stays_within(64, &mut configured().0, |node| {
        let root = node.root_client();
        for route in root.get("/v1/api").json().as_array().unwrap() {
            root.send(Method::PATCH, route["path"].as_str().unwrap(), "");
        }
        let (stranger, path) = (node.pki.client(), "/v1/node/metrics");
        let connections = size(20, 500);
        let held: Vec<_> =
            (0..connections).map(|_| ask_and_never_read(node, &stranger, path, 100)).collect();
        eventually("most of them are closed", || node.metric("kesbox_connections") < 12.0);
        node.wait_for_line("closed a connection of 127.0.0.1");
        held
    });
}

#[test]
fn a_client_that_sends_many_long_bodies_at_once_is_slowed_and_not_failed() {
    let (mut node, heavy) = configured();
    let body: &[u8] = format!("[{{}}]{}", " ".repeat(BULK_LIMIT - 4)).leak().as_bytes();
    stays_within(size(128, 256) as u64, &mut node, |node| {
        let url = format!("{}{BULK}", node.url());
        let declared = |client: &reqwest::Client| client.put(&url).body(body);
        let streamed = |client: &reqwest::Client| {
            let parts = body.chunks(50_000).map(Ok::<_, std::io::Error>);
            client.put(&url).body(reqwest::Body::wrap_stream(futures_util::stream::iter(parts)))
        };
        // So many wait for room that they would fill a window of fixed size.
        let shorter = |client: &reqwest::Client| {
            let parts = [Ok::<_, std::io::Error>(&body[..40_000])];
            client.put(&url).body(reqwest::Body::wrap_stream(futures_util::stream::iter(parts)))
        };
        all_succeed(node, &heavy, Protocol::Http2, (1, 1000), shorter);
        all_succeed(node, &heavy, Protocol::Http2, (2, size(20, 1000)), declared);
        all_succeed(node, &heavy, Protocol::Http2, (1, size(30, 1000)), streamed);
        all_succeed(node, &heavy, Protocol::Http1, (size(30, 250), 1), declared);
    });
}

#[test]
fn bodies_that_never_end_fill_only_their_senders_share() {
    let (mut node, heavy) = configured();
    let head = format!("PUT {BULK} HTTP/1.1\r\nHost: x\r\nContent-Length: {BULK_LIMIT}\r\n\r\n");
    let request = [head.as_bytes(), &vec![b' '; BULK_LIMIT - 1]].concat();
    stays_within(96, &mut node, |node| {
        let start = |_| {
            let mut stream = connect(node, &heavy);
            stream.conn.complete_io(&mut stream.sock).unwrap();
            let patience = Some(Duration::from_millis(50));
            stream.sock.set_write_timeout(patience).unwrap();
            stream.sock.set_read_timeout(patience).unwrap();
            // The server stops reading once the share is full.
            let _ = stream.write_all(&request);
            stream
        };
        (0..size(40, 500)).map(start).collect::<Vec<_>>()
    });
}

#[test]
fn unfinished_requests_count_towards_their_senders_limit() {
    let (mut node, heavy) = configured();
    stays_within(320, &mut node, |node| {
        let start = |_| {
            let mut frames = Frames::connect(node, &heavy);
            (0..1000).for_each(|_| _ = frames.unfinished_request("PUT", "/v1/key/generate/k", 400));
            let _ = frames.send();
            frames
        };
        let held: Vec<_> = (0..size(4, 40)).map(start).collect();
        node.wait_for_line(&format!("closed a connection of {}", heavy.identity));
        held
    });
}

#[test]
fn listings_wait_for_their_reader_and_unread_replies_close_the_connection() {
    let ((mut node, heavy), kes) = (configured(), Kes::empty());
    let entry = std::fs::read_to_string(vectors::keystore().join("created")).unwrap();
    (0..size(2000, 100_000)).for_each(|number| kes.put(&format!("{number:080}"), &entry));
    assert!(kes.migrate_to(&node).output().unwrap().status.success());
    stays_within(size(96, 256) as u64, &mut node, |node| {
        let list = |client: &reqwest::Client| client.get(format!("{}/v1/key/list/", node.url()));
        all_succeed(node, &heavy, Protocol::Http2, (1, 30), list);

        let mut pipelined = connect(node, &heavy);
        let requests = "GET /v1/key/list/ HTTP/1.1\r\nHost: x\r\n\r\n".repeat(300);
        pipelined.write_all(requests.as_bytes()).unwrap();
        let mut frames = ask_and_never_read(node, &heavy, "/v1/key/list/", 1000);
        let closed = format!("{} did not read a reply in time", heavy.identity);
        eventually("both are closed", || node.log().matches(&closed).count() == 2);
        for stream in [&mut pipelined, &mut frames.stream] {
            let end = stream.read_to_end(&mut Vec::new()).unwrap_err();
            assert_ne!(end.kind(), std::io::ErrorKind::WouldBlock);
        }
        node.client(&heavy).get("/v1/key/list/").ok();
    });
}
