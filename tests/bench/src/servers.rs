//! The servers that are measured. Those started here share one CA and one client certificate.

use std::any::Any;
use std::path::PathBuf;
use std::process::Command;
use std::rc::Rc;
use std::sync::Arc;
use std::{fmt, thread};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use kesbox_harness::{
    Client, Credentials, Daemon, Fleet, Method, Node, Pki, Protocol, Token, Vault,
};
use rustls::version::TLS13;
use serde_json::{Value, json};

use crate::calls::Api;
use crate::load::{Endpoint, Load};
use crate::scenario::{Scenario, Transport, Work};
use crate::{floor, tls};

const KEY: &str = "kesbox-bench";
const CREATES_AT_ONCE: usize = 16;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Kind {
    /// A fixed reply over the same TLS library, with no HTTP parsing
    Floor,
    /// The default configuration: a signed bundle, the audit log and a SoftHSM2 token
    Kesbox,
    /// kesbox with an inline policy
    Inline,
    /// kesbox with many hot keys, policies and identities
    Crowded,
    /// Vault Transit in memory, with its root token and no audit device
    Vault,
    /// The server at --address
    External,
}

#[derive(clap::Args)]
#[command(next_help_heading = "A KES-compatible server of your own")]
#[group(requires_all = ["address", "ca", "cert", "key"])]
pub struct External {
    /// It gets a key named kesbox-bench, which is left there, and as much load as it takes
    #[arg(long, value_name = "HOST:PORT", required = false)]
    address: String,

    /// The CA of its certificate
    #[arg(long, value_name = "FILE", required = false)]
    ca: PathBuf,

    /// A client certificate that may create and use the key
    #[arg(long, value_name = "FILE", required = false)]
    cert: PathBuf,

    /// That certificate's private key
    #[arg(long, value_name = "FILE", required = false)]
    key: PathBuf,

    /// Its processes on this machine, for CPU and memory; pin them to the first core yourself
    #[arg(long, value_delimiter = ',')]
    pid: Vec<u32>,
}

pub struct Server {
    pub kind: Kind,
    pub endpoint: Endpoint,
    keys: Vec<String>,
    /// The processes and files, which go when this does.
    parts: Box<dyn Any>,
}

/// Starts each kind on the calling thread's core.
pub fn start(kinds: &[Kind], crowd: u32, external: Option<&External>) -> Result<Vec<Server>> {
    let pki = Arc::new(Pki::create());
    let site = Site { app: pki.client(), pki };
    let start = |&kind: &Kind| {
        eprintln!("Starting {kind}");
        let server = match kind {
            Kind::Floor => site.floor()?,
            Kind::Kesbox | Kind::Inline => site.kesbox(kind, 1),
            Kind::Crowded => site.kesbox(kind, crowd),
            Kind::Vault => site.vault(),
            Kind::External => external.context("the external server needs --address")?.server()?,
        };
        server.create_keys()?;
        eprintln!("  at {}, processes {:?}", server.endpoint.address, server.endpoint.pids);
        Ok(server)
    };
    kinds.iter().map(start).collect()
}

impl Kind {
    /// What this server runs for a scenario, if it takes part.
    pub fn version_of(self, scenario: Scenario) -> Option<Scenario> {
        match self {
            Self::Floor => scenario.on_the_floor(),
            Self::Inline | Self::Crowded => Some(scenario).filter(|scenario| {
                matches!(scenario.work, Work::Generate | Work::Decrypt)
                    && !matches!(scenario.transport, Transport::Handshakes { .. })
            }),
            Self::Kesbox | Self::Vault | Self::External => Some(scenario),
        }
    }

    pub fn holds_idle_connections(self) -> bool {
        matches!(self, Self::Kesbox | Self::External)
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

impl Server {
    /// A load over all of the server's keys, which this also warms. `None` if it has no such route.
    pub fn load(&self, work: Work) -> Result<Option<Rc<Load>>> {
        let client = self.client();
        let calls = self.keys.iter().map(|key| self.endpoint.api.call(&client, work, key));
        let calls: Option<Vec<_>> = calls.collect::<Result<_>>()?;
        calls.map(|calls| Load::new(self.endpoint.clone(), calls)).transpose()
    }

    /// How often a kesbox started here has had its HSM unwrap a key.
    pub fn unwraps(&self) -> Option<u64> {
        let (node, _) = self.parts.downcast_ref::<(Node, Option<Fleet>)>()?;
        Some(node.metric(r#"kesbox_hsm_calls_total{call="unwrap"}"#) as u64)
    }

    fn client(&self) -> Client {
        let url = format!("https://{}", self.endpoint.address);
        Client::new(&url, self.endpoint.tls.clone(), Protocol::Http1)
    }

    fn create_keys(&self) -> Result<()> {
        if !matches!(self.endpoint.api, Api::Kes) {
            return Ok(());
        }
        let client = &self.client();
        let create = move |key: &String| {
            let reply = client.try_send(Method::POST, &format!("/v1/key/create/{key}"), "")?;
            let exists = reply.status == 200 || reply.text.contains("key already exists");
            ensure!(exists, "cannot create key {key}: {}", reply.text.escape_debug());
            Ok(())
        };
        thread::scope(|scope| {
            let shares = self.keys.chunks(self.keys.len().div_ceil(CREATES_AT_ONCE));
            let threads: Vec<_> =
                shares.map(|keys| scope.spawn(move || keys.iter().try_for_each(create))).collect();
            threads
                .into_iter()
                .try_for_each(|thread| thread.join().expect("creating does not panic"))
        })
    }
}

impl External {
    fn server(&self) -> Result<Server> {
        let endpoint = Endpoint {
            address: self.address.trim_start_matches("https://").trim_end_matches('/').to_owned(),
            tls: tls::client(&self.ca, &self.cert, &self.key)?,
            api: Api::Kes,
            pids: self.pid.clone(),
        };
        Ok(Server { kind: Kind::External, endpoint, keys: vec![KEY.into()], parts: Box::new(()) })
    }
}

struct Site {
    pki: Arc<Pki>,
    app: Credentials,
}

impl Site {
    fn floor(&self) -> Result<Server> {
        let own = self.pki.server();
        let mut command = Command::new(std::env::current_exe()?);
        let mut floor = Daemon::start(command.arg("floor").args([
            self.pki.ca_file(),
            own.cert_file,
            own.key_file,
        ]));
        let address = floor.wait_for_line(floor::LISTENING).replace(floor::LISTENING, "");
        Ok(self.server(Kind::Floor, &address, Api::Floor, vec![floor.pid()], floor))
    }

    fn kesbox(&self, kind: Kind, size: u32) -> Server {
        let mut node = Node::with(self.pki.clone(), Token::create().into(), self.pki.client());
        let policies = self.policies(size);
        let fleet = (kind != Kind::Inline).then(Fleet::create);
        match &fleet {
            Some(fleet) => {
                fleet.release(1, &node.root.identity, policies);
                fleet.attach(&mut node).set("bundles.poll", Value::Null)
            }
            None => node.set("policy", policies),
        };
        node.init().start();
        let pids = [vec![node.pid()], node.worker_pids()].concat();
        let server = self.server(kind, &node.url(), Api::Kes, pids, (node, fleet));
        Server { keys: (0..size).map(|number| format!("{KEY}-{number}")).collect(), ..server }
    }

    /// The load's policy, among others that bring the identities to `size`, ten to a policy.
    fn policies(&self, size: u32) -> Value {
        let policy = |prefix: &str, identities: Vec<String>| {
            let operations = ["create", "describe", "generate", "encrypt", "decrypt", "hmac"];
            let allow = operations.map(|operation| format!("/v1/key/{operation}/{prefix}-*"));
            let deny = [format!("/v1/key/*/{prefix}-internal*")];
            json!({"allow": allow, "deny": deny, "identities": identities})
        };
        let mut policies = json!({"load": policy(KEY, vec![self.app.identity.clone()])});
        for number in 0..size / 10 {
            let identities = (0..10).map(|_| hex::encode(rand::random::<[u8; 32]>())).collect();
            policies[format!("team-{number}")] = policy(&format!("team-{number}"), identities);
        }
        policies
    }

    fn vault(&self) -> Server {
        let vault = Vault::with_tls(self.pki.clone());
        vault.mount("transit", "transit");
        vault.post(&format!("transit/keys/{KEY}"), json!({"type": "aes256-gcm96"}));
        let (url, api) = (vault.url().to_owned(), Api::Transit { token: vault.root_token.clone() });
        self.server(Kind::Vault, &url, api, vec![vault.pid()], vault)
    }

    fn server(&self, kind: Kind, url: &str, api: Api, pids: Vec<u32>, parts: impl Any) -> Server {
        let address = url.trim_start_matches("https://").to_owned();
        let tls = self.pki.client_tls(Some(&self.app), &TLS13);
        let endpoint = Endpoint { address, tls, api, pids };
        Server { kind, endpoint, keys: vec![KEY.into()], parts: Box::new(parts) }
    }
}
