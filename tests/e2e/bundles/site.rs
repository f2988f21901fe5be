//! A fleet with one node, an application and an operator.

use std::fs;
use std::process::Command;

use kesbox_harness::{Bundle, Client, Credentials, Fleet, Node, Run, eventually, eventually_some};
use serde_json::{Value, json};

pub const PROHIBITED: &str = "prohibited by policy";
pub const NO_RULES: &str = "this node has no valid policy";

pub struct Site {
    pub node: Node,
    pub fleet: Fleet,
    pub app: Credentials,
    /// May push, block and read the node's status and metrics.
    pub operator: Credentials,
}

impl Site {
    /// Initialised, with nothing published and the server not started.
    pub fn configured() -> Self {
        let mut site = Self::uninitialised();
        site.node.init();
        site
    }

    pub fn uninitialised() -> Self {
        let (fleet, mut node) = (Fleet::create(), Node::configured());
        fleet.attach(&mut node).set("keys", json!([{"name": "a"}, {"name": "b"}]));
        Self { app: node.pki.client(), operator: node.pki.client(), node, fleet }
    }

    /// Serving version 1, under which the application may use key `a`.
    pub fn running() -> (Self, Bundle) {
        let mut site = Self::configured();
        let first = site.release(1, "a");
        site.node.start();
        site.wait_for(&site.node, &first);
        (site, first)
    }

    /// Another node of the fleet on the same key store, not yet started. It has no artifact store.
    pub fn join(&self) -> Node {
        let mut node = self.node.sibling();
        self.fleet.attach(&mut node).set("bundles.store", Value::Null);
        node.set("keystore.sqlite.path", json!(self.node.path("keys.db")));
        node.local(&["init", "--join"]).succeeds();
        node
    }

    pub fn manifest(&self, version: u64) -> Value {
        Fleet::manifest(version, &self.node.root.identity)
    }

    pub fn policies(&self, key: &str) -> Value {
        let operate =
            ["/v1/bundle/push", "/v1/identity/block/*", "/v1/node/status", "/v1/node/metrics"];
        let allow =
            [format!("/v1/key/*/{key}"), "/v1/log/audit".into(), "/v1/policy/read/app".into()];
        json!({
            "app": {"allow": allow, "identities": [self.app.identity]},
            "ops": {"allow": operate, "identities": [self.operator.identity]},
        })
    }

    /// A signed bundle under which the application may use only `key`.
    pub fn signed(&self, version: u64, key: &str) -> Bundle {
        self.fleet.signed(&self.manifest(version), self.policies(key))
    }

    pub fn release(&self, version: u64, key: &str) -> Bundle {
        self.fleet.release(version, &self.node.root.identity, self.policies(key))
    }

    /// Writes straight into the artifact store, as `bundle publish` would refuse to.
    pub fn plant(&self, bundle: &Bundle) {
        let replace = |content: &[u8], path| {
            fs::write(self.fleet.path("next"), content).unwrap();
            fs::rename(self.fleet.path("next"), path).unwrap();
        };
        replace(&fs::read(&bundle.file).unwrap(), self.fleet.stored(bundle));
        replace(bundle.digest.as_bytes(), self.fleet.path("artifacts/fleets/prod"));
    }

    pub fn push(&self, caller: &Credentials, bundle: &Bundle) -> Command {
        let mut command = self.node.cli_as(caller, &["bundle", "push"]);
        command.arg(&bundle.file);
        command
    }

    /// The `bundles` part of a node's status, or null while the node refuses to give it.
    pub fn status(&self, node: &Node) -> Value {
        let reply = node.client(&self.operator).get("/v1/node/status");
        if reply.status == 200 { reply.json()["bundles"].take() } else { Value::Null }
    }

    #[track_caller]
    pub fn wait_for(&self, node: &Node, bundle: &Bundle) {
        eventually("the bundle is active", || {
            self.status(node)["active"]["digest"] == *bundle.digest
        });
    }

    /// Waits until the first node's status has this fault, and checks that its log does too.
    #[track_caller]
    pub fn wait_for_fault(&self, field: &str, reason: &str) {
        let fault = || self.status(&self.node)[field].as_str().map(str::to_owned);
        eventually(&format!("{field} has {reason:?}"), || {
            fault().is_some_and(|f| f.contains(reason))
        });
        // The log escapes quotation marks.
        self.node.wait_for_line(reason.split('"').next().unwrap());
    }

    pub fn metric(&self, name: &str) -> f64 {
        let page = self.node.client(&self.operator).get("/v1/node/metrics").ok().text.clone();
        let value = page.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
        value.unwrap_or_else(|| panic!("no {name} in\n{page}")).parse().unwrap()
    }

    /// The first node's audit records.
    pub fn audit(&self) -> Vec<Value> {
        let lines = self.node.local(&["audit", "show", "--json"]).succeeds();
        lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// Waits for the first audit record that `is_wanted`.
    pub fn audited(&self, is_wanted: impl Fn(&Value) -> bool) -> Value {
        eventually_some("the record is in the audit log", || {
            self.audit().into_iter().find(&is_wanted)
        })
    }
}

/// The status of asking for a data key.
pub fn generate(client: &Client, key: &str) -> u16 {
    client.post(&format!("/v1/key/generate/{key}"), json!({})).status
}

/// Which of the two keys a client may use.
pub fn usable(client: &Client) -> Vec<&'static str> {
    ["a", "b"].into_iter().filter(|key| generate(client, key) == 200).collect()
}
