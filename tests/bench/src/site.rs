//! What the servers started here share: one CA, one root and one application.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use kesbox_harness::{Credentials, Fleet, Node, Pki, Token, Vault};
use rustls::version::TLS13;
use serde_json::{Value, json};

use crate::calls::Api;
use crate::load::Endpoint;

/// The name of the load's key, or the start of the names of its keys.
pub const KEY: &str = "kesbox-bench";
/// The name of the application's policy.
pub const POLICY: &str = "load";

pub struct Site {
    pub pki: Arc<Pki>,
    pub root: Credentials,
    app: Credentials,
}

impl Site {
    pub fn create() -> Self {
        let pki = Arc::new(Pki::create());
        Self { root: pki.client(), app: pki.client(), pki }
    }

    /// A node with a token of its own, and as yet no policy and no store.
    pub fn node(&self) -> Node {
        Node::with(self.pki.clone(), Token::create().into(), self.root.clone())
    }

    /// The same, of another kesbox program if one is given.
    pub fn node_of(&self, program: Option<&Path>) -> Node {
        let mut node = self.node();
        if let Some(program) = program {
            node.run_through(&["sh", "-c", r#"shift; exec "$0" "$@""#, &program.to_string_lossy()]);
        }
        node
    }

    /// A serving node in the default configuration, which has these keys.
    pub fn serving(&self, fleet: &Fleet, keys: &[String]) -> Result<Node> {
        let mut node = self.node();
        govern(&mut node, fleet).init().start();
        self.endpoint(&node).create_keys(keys)?;
        Ok(node)
    }

    /// Signers who have published [`Site::policies`].
    pub fn fleet(&self, size: u32) -> Fleet {
        let fleet = Fleet::create();
        fleet.release(1, &self.root.identity, self.policies(size));
        fleet
    }

    /// The load's policy, among others that bring the identities to `size`, ten to a policy.
    pub fn policies(&self, size: u32) -> Value {
        let policy = |prefix: &str, identities: Vec<String>| {
            let operations = ["create", "describe", "generate", "encrypt", "decrypt", "hmac"];
            let allow = operations.map(|operation| format!("/v1/key/{operation}/{prefix}-*"));
            let deny = [format!("/v1/key/*/{prefix}-internal*")];
            json!({"allow": allow, "deny": deny, "identities": identities})
        };
        let mut policies = json!({POLICY: policy(KEY, vec![self.app.identity.clone()])});
        for number in 0..size / 10 {
            let identities = (0..10).map(|_| hex::encode(rand::random::<[u8; 32]>())).collect();
            policies[format!("team-{number}")] = policy(&format!("team-{number}"), identities);
        }
        policies
    }

    /// Vault, with one Transit key.
    pub fn vault(&self) -> Vault {
        let vault = Vault::with_tls(self.pki.clone());
        vault.mount("transit", "transit");
        vault.post(&format!("transit/keys/{KEY}"), json!({"type": "aes256-gcm96"}));
        vault
    }

    /// A running node, as the application reaches it.
    pub fn endpoint(&self, node: &Node) -> Endpoint {
        self.endpoint_at(&node.url(), Api::Kes, processes(node))
    }

    pub fn endpoint_at(&self, url: &str, api: Api, pids: Vec<u32>) -> Endpoint {
        let address = url.trim_start_matches("https://").to_owned();
        Endpoint { address, tls: self.pki.client_tls(Some(&self.app), &TLS13), api, pids }
    }
}

/// Puts a node under the fleet's bundles, polled for at the default pace.
pub fn govern<'a>(node: &'a mut Node, fleet: &Fleet) -> &'a mut Node {
    fleet.attach(node).set("bundles.poll", Value::Null)
}

pub fn key_names(count: u32) -> Vec<String> {
    (0..count).map(|number| format!("{KEY}-{number}")).collect()
}

/// The agent and its HSM workers.
pub fn processes(node: &Node) -> Vec<u32> {
    [vec![node.pid()], node.worker_pids()].concat()
}

pub fn unwraps(node: &Node) -> u64 {
    node.metric(r#"kesbox_hsm_calls_total{call="unwrap"}"#) as u64
}
