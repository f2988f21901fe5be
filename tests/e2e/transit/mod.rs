//! Vault's Transit API: by itself, beside real Vault, and under real clients.

mod ceph;
mod clients;
mod differential;
mod door;
mod old_data;
mod site;
mod take_over;

use kesbox_harness::{Client, Method, Node, Reply, b64};
use serde_json::{Value, json};

fn put(client: &Client, path: &str, body: Value) -> Reply {
    client.send(Method::PUT, &format!("/v1/transit/{path}"), body.to_string())
}

#[track_caller]
fn data(client: &Client, path: &str, body: Value) -> Value {
    put(client, path, body).ok().json()["data"].take()
}

#[track_caller]
fn refused(reply: Reply, status: u16, words: &str) {
    assert_eq!(reply.status, status, "{}", reply.text);
    let errors: Value = serde_json::from_str(&reply.text).unwrap();
    assert!(errors["errors"][0].as_str().unwrap().contains(words), "{}", reply.text);
}
