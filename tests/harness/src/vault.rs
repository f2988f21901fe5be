//! The real Vault server, in memory.

use std::fs;
use std::process::Command;
use std::sync::Arc;

use rustls::version::TLS13;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{Credentials, Daemon, Method, PATIENCE, Pki, Port, eventually, tool};

/// An initialised and unsealed Vault with no engine mounted.
pub struct Vault {
    server: Daemon,
    pub root_token: String,
    url: String,
    http: reqwest::blocking::Client,
    tls: Option<(Arc<Pki>, Credentials)>,
    home: TempDir,
    _ports: [Port; 2],
}

impl Vault {
    /// Listens on plain HTTP.
    pub fn running() -> Self {
        Self::start(None, false)
    }

    /// Listens on TLS, and requires a client certificate from `pki`.
    pub fn with_tls(pki: Arc<Pki>) -> Self {
        let client = pki.client();
        Self::start(Some((pki, client)), false)
    }

    /// The same, with its data on the disk, in a Raft cluster of one.
    pub fn on_raft(pki: Arc<Pki>) -> Self {
        let client = pki.client();
        let vault = Self::start(Some((pki, client)), true);
        eventually("Vault leads", || {
            vault.send("", Method::GET, "sys/health", Value::Null).0 == 200
        });
        vault
    }

    pub fn url(&self) -> &str {
        &self.url
    }

    pub fn pid(&self) -> u32 {
        self.server.pid()
    }

    /// Mounts a secrets engine, such as `transit`, `kv` or `kv-v2`.
    pub fn mount(&self, path: &str, engine: &str) {
        self.post(&format!("sys/mounts/{path}"), json!({"type": engine}));
    }

    /// Reads as root, expects success and returns the whole reply.
    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        expect_success(self.send(&self.root_token, Method::GET, path, Value::Null))
    }

    /// Writes as root, expects success and returns the whole reply.
    #[track_caller]
    pub fn post(&self, path: &str, body: Value) -> Value {
        expect_success(self.send(&self.root_token, Method::POST, path, body))
    }

    /// The status and the reply for a path under `/v1/`.
    pub fn send(&self, token: &str, method: Method, path: &str, body: Value) -> (u16, Value) {
        let request = self.http.request(method, format!("{}/v1/{path}", self.url));
        let response = request.header("X-Vault-Token", token).json(&body).send().unwrap();
        (response.status().as_u16(), response.json().unwrap_or_default())
    }

    /// The `VAULT_*` variables that lead a program here as the holder of `token`.
    pub fn environment(&self, token: &str) -> Vec<(&'static str, String)> {
        let mut variables = vec![("VAULT_ADDR", self.url.clone()), ("VAULT_TOKEN", token.into())];
        if let Some((pki, client)) = &self.tls {
            variables.extend([
                ("VAULT_CACERT", pki.ca_file().display().to_string()),
                ("VAULT_CLIENT_CERT", client.cert_file.display().to_string()),
                ("VAULT_CLIENT_KEY", client.key_file.display().to_string()),
            ]);
        }
        variables
    }

    /// `vault ARGS`, as root.
    pub fn cli(&self, args: &[&str]) -> Command {
        let mut command = program(&self.home);
        command.args(args).envs(self.environment(&self.root_token));
        command
    }

    fn start(tls: Option<(Arc<Pki>, Credentials)>, is_on_raft: bool) -> Self {
        let (home, ports) = (TempDir::new().unwrap(), [(); 2].map(|()| Port::reserve()));
        let [port, cluster] = &ports;
        let mut http = reqwest::blocking::Client::builder().no_proxy().timeout(PATIENCE);
        let (scheme, mut listener) = match &tls {
            None => ("http", json!({"tls_disable": true})),
            Some((pki, client)) => {
                http = http.tls_backend_preconfigured(pki.client_tls(Some(client), &TLS13));
                let own = pki.server();
                let listener = json!({
                    "tls_cert_file": own.cert_file,
                    "tls_key_file": own.key_file,
                    "tls_client_ca_file": pki.ca_file(),
                    "tls_require_and_verify_client_cert": true,
                });
                ("https", listener)
            }
        };
        listener["address"] = json!(port.address());
        listener["cluster_address"] = json!(cluster.address());
        let url = format!("{scheme}://{}", port.address());
        let config = json!({
            "storage": if is_on_raft { json!({"raft": {"path": home.path()}}) } else { json!({"inmem": {}}) },
            "cluster_addr": format!("https://{}", cluster.address()),
            "listener": [{"tcp": listener}],
            "api_addr": url,
            "disable_mlock": true,
            "disable_clustering": !is_on_raft,
        });
        let config_file = home.path().join("vault.json");
        fs::write(&config_file, config.to_string()).unwrap();
        let mut server = Daemon::start(program(&home).args(["server", "-config"]).arg(config_file));
        server.wait_for_line("Vault server started");

        let (http, root_token) = (http.build().unwrap(), String::new());
        let mut vault = Self { server, root_token, url, http, tls, home, _ports: ports };
        let secrets = vault.post("sys/init", json!({"secret_shares": 1, "secret_threshold": 1}));
        vault.post("sys/unseal", json!({"key": secrets["keys"][0]}));
        vault.root_token = secrets["root_token"].as_str().unwrap().to_owned();
        vault
    }
}

fn program(home: &TempDir) -> Command {
    let mut command = tool("vault");
    command
        .env("HOME", home.path())
        .env("CHECKPOINT_DISABLE", "1")
        // Otherwise one of its database drivers starts a session bus, and leaves it running.
        .env("DBUS_SESSION_BUS_ADDRESS", "disabled:");
    command
}

#[track_caller]
fn expect_success((status, reply): (u16, Value)) -> Value {
    assert!((200..300).contains(&status), "Vault answered {status}: {reply}");
    reply
}
