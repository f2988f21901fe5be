//! The servers that are measured. Those started here share one CA and one client certificate.

use std::any::Any;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::rc::Rc;
use std::{fmt, thread};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use kesbox_harness::{Client, Daemon, Fleet, Method, Node, Protocol};

use crate::calls::Api;
use crate::load::{Endpoint, Load};
use crate::scenario::{Scenario, Transport, Work};
use crate::site::{self, KEY, Site, key_names, unwraps};
use crate::{floor, tls};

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
    /// The default configuration, sent the very requests that Vault gets
    Transit,
    /// The kesbox at --other, configured like the default
    Other,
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
pub fn start(
    kinds: &[Kind],
    crowd: u32,
    other: Option<&Path>,
    external: Option<&External>,
) -> Result<Vec<Server>> {
    let site = Site::create();
    let start = |&kind: &Kind| {
        eprintln!("Starting {kind}");
        let server = match kind {
            Kind::Floor => site.floor()?,
            Kind::Kesbox | Kind::Inline | Kind::Transit => site.kesbox(kind, 1, None)?,
            Kind::Crowded => site.kesbox(kind, crowd, None)?,
            Kind::Other => {
                let program = other.context("the other kesbox needs --other")?;
                site.kesbox(kind, 1, Some(&program.canonicalize().context("--other")?))?
            }
            Kind::Vault => site.transit(),
            Kind::External => external.context("the external server needs --address")?.server()?,
        };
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
            Self::Kesbox | Self::Transit | Self::Other | Self::Vault | Self::External => {
                Some(scenario)
            }
        }
    }

    pub fn holds_idle_connections(self) -> bool {
        matches!(self, Self::Kesbox | Self::Other | Self::External)
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

impl Server {
    fn with_one_key(kind: Kind, endpoint: Endpoint, parts: impl Any) -> Self {
        Self { kind, endpoint, keys: vec![KEY.into()], parts: Box::new(parts) }
    }

    /// A load over all of the server's keys, which this also warms. `None` if it has no such route.
    pub fn load(&self, work: Work) -> Result<Option<Rc<Load>>> {
        self.endpoint.try_load(work, &self.keys)
    }

    /// How often a kesbox started here has had its HSM unwrap a key.
    pub fn unwraps(&self) -> Option<u64> {
        let (node, _) = self.parts.downcast_ref::<(Node, Option<Fleet>)>()?;
        (self.kind != Kind::Other).then(|| unwraps(node))
    }
}

impl Endpoint {
    /// A load over these keys, which this also warms.
    pub fn load(&self, work: Work, keys: &[String]) -> Result<Rc<Load>> {
        self.try_load(work, keys)?.context("the server has no route for this work")
    }

    fn try_load(&self, work: Work, keys: &[String]) -> Result<Option<Rc<Load>>> {
        let client = self.client();
        let calls = keys.iter().map(|key| self.api.call(&client, work, key));
        let calls: Option<Vec<_>> = calls.collect::<Result<_>>()?;
        calls.map(|calls| Load::new(self.clone(), calls)).transpose()
    }

    fn client(&self) -> Client {
        let url = format!("https://{}", self.address);
        Client::new(&url, self.tls.clone(), Protocol::Http1)
    }

    pub fn create_keys(&self, keys: &[String]) -> Result<()> {
        self.create_at_once(CREATES_AT_ONCE, keys)
    }

    pub fn create_at_once(&self, writers: usize, keys: &[String]) -> Result<()> {
        let client = &self.client();
        let (route, token) = match &self.api {
            Api::Transit { token } => ("transit/keys", &**token),
            _ => ("key/create", ""),
        };
        let create = move |key: &String| {
            let request = client.request(Method::POST, &format!("/v1/{route}/{key}"));
            let reply = request.header("x-vault-token", token).send()?;
            let (is_created, text) = (reply.status() == 200, reply.text()?);
            let exists = is_created || text.contains("key already exists");
            ensure!(exists, "cannot create key {key}: {}", text.escape_debug());
            Ok(())
        };
        thread::scope(|scope| {
            let shares = keys.chunks(keys.len().div_ceil(writers));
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
        endpoint.create_keys(&[KEY.into()])?;
        Ok(Server::with_one_key(Kind::External, endpoint, ()))
    }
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
        let endpoint = self.endpoint_at(&address, Api::Floor, vec![floor.pid()]);
        Ok(Server::with_one_key(Kind::Floor, endpoint, floor))
    }

    fn kesbox(&self, kind: Kind, size: u32, program: Option<&Path>) -> Result<Server> {
        let mut node = self.node_of(program);
        let fleet = (kind != Kind::Inline).then(|| self.fleet(size));
        match &fleet {
            Some(fleet) => site::govern(&mut node, fleet),
            None => node.set("policy", self.policies(size)),
        };
        node.init().start();
        let (mut endpoint, keys) = (self.endpoint(&node), key_names(size));
        endpoint.create_keys(&keys)?;
        if kind == Kind::Transit {
            // As long as one of Vault's.
            endpoint.api = Api::Transit { token: format!("hvs.{}", "x".repeat(24)) };
        }
        Ok(Server { kind, endpoint, keys, parts: Box::new((node, fleet)) })
    }

    fn transit(&self) -> Server {
        let vault = self.vault();
        let api = Api::Transit { token: vault.root_token.clone() };
        let endpoint = self.endpoint_at(vault.url(), api, vec![vault.pid()]);
        Server::with_one_key(Kind::Vault, endpoint, vault)
    }
}
