//! The routes that no load keeps busy, called one at a time on a node with many identities.

use anyhow::{Result, ensure};
use kesbox_harness::{Client, Method, Node, Protocol, b64};
use rustls::version::TLS13;
use serde_json::json;

use super::Bench;
use crate::markdown::{Table, micros_each};
use crate::site::{POLICY, key_names};
use crate::usage::Usage;

const TABLE: Table<5> = Table {
    text_columns: 1,
    columns: [
        ("Route", 30),
        ("HTTP/2 wall µs", 0),
        ("CPU µs", 0),
        ("HTTP/1.1 wall µs", 0),
        ("CPU µs", 0),
    ],
};

/// A method, a path in which `NAME` stands for a new key at each call, and a body.
type Route = (Method, String, String);

pub(super) fn run(bench: &Bench) -> Result<()> {
    let Bench { site, page, .. } = bench;
    let (fleet, keys) = (site.fleet(bench.crowd), key_names(1));
    let node = site.serving(&fleet, &keys)?;
    let calls = (bench.crowd / 100).max(1);
    let clients = [Protocol::Http2, Protocol::Http1].map(|protocol| {
        Client::new(&node.url(), site.pki.client_tls(Some(&site.root), &TLS13), protocol)
    });

    page.heading(&TABLE);
    for route in routes(&node, &keys[0]) {
        let mut cells = vec![route.1.replace(&node.root.identity, "IDENTITY")];
        for (index, client) in clients.iter().enumerate() {
            let mut names = (0..calls).map(|call| format!("key-{index}-{call}"));
            let all = || names.try_for_each(|name| call(client, &route, &name));
            let (usage, ()) = Usage::of_node(&node, all)?;
            cells.extend([usage.wall, usage.cpu].map(|time| micros_each(time, calls.into())));
        }
        page.row(&TABLE, cells.as_array().expect("each client fills two columns"));
    }
    page.paragraph(&format!(
        "Each is the mean of {calls} calls in a row, on a node with {} identities. Wall time \
         includes the client's, and for a change, waiting for the disk.",
        bench.crowd
    ));
    Ok(())
}

/// In an order in which each finds the keys as it needs them.
fn routes(node: &Node, warm_key: &str) -> Vec<Route> {
    let sealed = node.root_client().generate(warm_key, b"").ciphertext;
    let get = |path: &str| (Method::GET, path.to_owned(), String::new());
    let post = |path: &str, body| (Method::POST, path.to_owned(), format!("{body}"));
    vec![
        post(&format!("/v1/key/encrypt/{warm_key}"), json!({"plaintext": b64([7; 32])})),
        post(&format!("/v1/key/rewrap/{warm_key}"), json!({"ciphertext": b64(sealed)})),
        post("/v1/key/create/NAME", json!({})),
        post("/v1/key/import/in-NAME", json!({"key": b64([7; 32]), "cipher": "AES256"})),
        post("/v1/key/rotate/NAME", json!({})),
        get("/v1/key/describe/NAME"),
        get("/v1/key/versions/NAME"),
        (Method::DELETE, "/v1/key/delete/NAME".into(), String::new()),
        post("/v1/key/restore/NAME", json!({})),
        get("/v1/key/list/*"),
        get(&format!("/v1/policy/read/{POLICY}")),
        get("/v1/policy/list/*"),
        get(&format!("/v1/identity/describe/{}", node.root.identity)),
        get("/v1/identity/list/*"),
        get("/v1/bundle/active"),
        get("/v1/api"),
        get("/v1/ready"),
        get("/v1/status"),
        get("/v1/metrics"),
        get("/v1/node/status"),
        get("/v1/node/metrics"),
    ]
}

fn call(client: &Client, (method, path, body): &Route, name: &str) -> Result<()> {
    let path = path.replace("NAME", name);
    let reply = client.try_send(method.clone(), &path, body.clone())?;
    ensure!(reply.status == 200, "{path}: {}: {}", reply.status, reply.text.escape_debug());
    Ok(())
}
