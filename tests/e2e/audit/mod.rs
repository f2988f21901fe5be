//! The audit log of a real server, read through `kesbox audit`.

mod access;
mod commands;
mod configuration;
mod faults;
mod first_release;
mod provenance;
mod retention;
mod shipping;

use kesbox_harness::{Credentials, Node, Run, eventually_some};
use serde_json::{Value, json};

/// A configured node, and a client that may use the keys `app-*`.
fn node_with_app() -> (Node, Credentials) {
    let mut node = Node::configured();
    let app = node.pki.client();
    node.policy("app", &["/v1/key/*/app-*"], &[], &[&app]).set("audit.checkpoint", "200ms");
    (node, app)
}

fn show(node: &Node, filters: &[&str]) -> Vec<Value> {
    json_lines(&node.local(&["audit", "show", "--json"]).args(filters).succeeds())
}

/// Waits until at least `count` records pass the filters.
fn show_when(node: &Node, filters: &[&str], count: usize) -> Vec<Value> {
    let enough = || Some(show(node, filters)).filter(|records| records.len() >= count);
    eventually_some("the records are in the log", enough)
}

fn json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).expect(line)).collect()
}

/// How many requests the records stand for.
fn requests_in(records: &[Value]) -> u64 {
    records.iter().filter_map(|r| r["count"].as_u64().or(r.get("path").map(|_| 1))).sum()
}

/// Verifies the log with the HSM's key, and returns how many records are unsigned.
fn verify(node: &Node) -> u64 {
    let report = &json_lines(&node.local(&["audit", "verify", "--json"]).succeeds())[0];
    report["chains"].as_array().unwrap().iter().map(|c| c["unsigned"].as_u64().unwrap()).sum()
}

fn access(node: &Node, args: &[&str]) -> Value {
    json_lines(&node.local(&["audit", "access", "--json"]).args(args).succeeds()).remove(0)
}

/// Some fields of each item in a list.
fn columns(list: &Value, fields: &[&str]) -> Value {
    let row = |item: &Value| Value::from_iter(fields.iter().map(|field| item[field].clone()));
    list.as_array().unwrap().iter().map(row).collect()
}

/// Sends requests that succeed and are costly to log, until the node has pruned `bytes` more.
/// The client needs `/v1/policy/list/*`.
fn flood(node: &Node, client: &Credentials, bytes: u64) {
    let pruned = || node.metric("kesbox_audit_pruned_bytes_total") as u64;
    let (client, before) = (node.client(client), pruned());
    kesbox_harness::eventually("the flood has had records pruned", || {
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| {
                    for _ in 0..500 {
                        let prefix = kesbox_harness::b64(rand::random::<[u8; 57]>());
                        client
                            .get(&format!("/v1/policy/list/{}", prefix.replace(['+', '/'], "a")))
                            .ok();
                    }
                });
            }
        });
        pruned() >= before + bytes
    });
    kesbox_harness::eventually("pruning has caught up", || {
        node.metric("kesbox_audit_used_bytes") <= node.metric("kesbox_audit_budget_bytes") * 0.91
    });
}
