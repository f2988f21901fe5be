//! One kesbox server with its configuration, token, store and certificates.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use nix::sys::signal::Signal;
use rustls::version::TLS13;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    Client, Credentials, Daemon, Pki, Port, Protocol, Run, Token, eventually_some, kesbox,
};

const LISTENING: &str = "listening on https://";

/// ```no_run
/// # use kesbox_harness::Node;
/// let mut node = Node::configured();
/// let app = node.pki.client();
/// node.policy("app", &["/v1/key/create/app-*"], &[], &[&app]).init().start();
/// node.client(&app).create_key("app-1");
/// ```
pub struct Node {
    // First, so that the server is gone before its files are.
    server: Option<Daemon>,
    pub pki: Arc<Pki>,
    pub token: Arc<Token>,
    /// The holder of `admin.identity`.
    pub root: Credentials,
    folder: TempDir,
    config: Value,
    environment: Vec<(OsString, OsString)>,
    launcher: Vec<String>,
    is_first_release: bool,
    address: SocketAddr,
    _port: Port,
}

impl Node {
    /// A node that is serving, with the default configuration.
    pub fn running() -> Self {
        let mut node = Self::configured();
        node.init().start();
        node
    }

    /// A new token, CA and configuration file: SQLite, `tls.auth` on, root and no policies.
    pub fn configured() -> Self {
        let pki = Pki::create();
        let root = pki.client();
        Self::with(pki.into(), Token::create().into(), root)
    }

    /// Another configured node with the same token, CA and root, and its own folder and port.
    pub fn sibling(&self) -> Self {
        Self::with(self.pki.clone(), self.token.clone(), self.root.clone())
    }

    pub fn with(pki: Arc<Pki>, token: Arc<Token>, root: Credentials) -> Self {
        let (port, own) = (Port::reserve(), pki.server());
        let config = json!({
            "version": "v1",
            "address": port.address(),
            "admin": {"identity": root.identity},
            "tls": {"key": own.key_file, "cert": own.cert_file, "ca": pki.ca_file()},
            "state": "state",
            "hsm": {
                "module": Token::MODULE,
                "key": Token::uri("wrap-1"),
                "pin_file": token.pin_file(),
                "timeout": "30s",
            },
            "keystore": {"sqlite": {"path": "keys.db"}},
        });
        let node = Self {
            server: None,
            environment: vec![("SOFTHSM2_CONF".into(), token.conf().into())],
            launcher: Vec::new(),
            is_first_release: false,
            pki,
            token,
            root,
            folder: TempDir::new().unwrap(),
            config,
            address: port.address(),
            _port: port,
        };
        node.write_config();
        node
    }

    /// Rewrites the configuration with a value at a dotted path, such as `tls.auth`.
    /// `Value::Null` removes the setting.
    pub fn set(&mut self, path: &str, value: impl Into<Value>) -> &mut Self {
        let mut parents = path.split('.');
        let name = parents.next_back().unwrap();
        let parent = parents.fold(&mut self.config, |section, name| &mut section[name]);
        match value.into() {
            Value::Null => drop(parent.as_object_mut().and_then(|section| section.remove(name))),
            value => parent[name] = value,
        }
        self.write_config();
        self
    }

    /// Adds or replaces an inline policy.
    pub fn policy(
        &mut self,
        name: &str,
        allow: &[&str],
        deny: &[&str],
        holders: &[&Credentials],
    ) -> &mut Self {
        let identities: Vec<&str> = holders.iter().map(|holder| &*holder.identity).collect();
        let policy = json!({"allow": allow, "deny": deny, "identities": identities});
        self.set(&format!("policy.{name}"), policy)
    }

    /// Sets a variable for the server and every command started from now on.
    pub fn env(&mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> &mut Self {
        self.environment.push((name.as_ref().into(), value.as_ref().into()));
        self
    }

    /// Puts a program that execs its arguments in front of every command started from now on.
    pub fn run_through(&mut self, launcher: &[&str]) -> &mut Self {
        self.launcher = launcher.iter().map(|&word| word.into()).collect();
        self
    }

    /// Runs `kesbox init --no-recovery`. For other forms use [`Node::local`].
    pub fn init(&mut self) -> &mut Self {
        self.local(&["init", "--no-recovery"]).succeeds();
        self
    }

    /// Starts the server and waits until it listens. The port stays the same across restarts.
    pub fn start(&mut self) -> &mut Self {
        self.start_with(&[])
    }

    /// Like [`Node::start`], with more flags for `kesbox server`.
    pub fn start_with(&mut self, flags: &[&str]) -> &mut Self {
        if let Some(server) = &mut self.server {
            assert!(server.exit_status().is_some(), "the server is running already");
        }
        let server = Daemon::start(self.local(&["server"]).args(flags));
        let line = self.server.insert(server).wait_for_line(LISTENING);
        let rest = line.split_once(LISTENING).unwrap().1;
        let address = rest.split(|c: char| !c.is_ascii_digit() && !".:".contains(c)).next();
        self.address = address.unwrap().parse().expect(&line);
        self
    }

    /// Sends SIGTERM and expects a clean exit.
    pub fn stop(&mut self) -> &mut Self {
        let status = self.server.as_mut().expect("never started").end(Signal::SIGTERM);
        assert!(status.success(), "the server ended with {status}");
        self
    }

    /// Sends SIGKILL and waits for the end.
    pub fn kill(&mut self) -> &mut Self {
        self.server.as_mut().expect("never started").end(Signal::SIGKILL);
        self
    }

    pub fn restart(&mut self) -> &mut Self {
        self.stop().start()
    }

    pub fn signal(&self, signal: Signal) {
        self.server().signal(signal);
    }

    pub fn pid(&self) -> u32 {
        self.server().pid()
    }

    /// The processes that the server has started: its HSM workers.
    pub fn worker_pids(&self) -> Vec<u32> {
        self.server().children()
    }

    /// What the latest server has printed, on either stream. It outlasts [`Node::stop`].
    pub fn log(&self) -> String {
        self.server().log()
    }

    /// Waits for a log line that holds `text`, and returns it.
    #[track_caller]
    pub fn wait_for_line(&self, text: &str) -> String {
        eventually_some(&format!("the log has {text:?}"), || self.server().line_with(text))
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn url(&self) -> String {
        format!("https://{}", self.address)
    }

    /// A path in the folder of the configuration file, such as `state` or `keys.db`.
    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn config_file(&self) -> PathBuf {
        self.path("config.yml")
    }

    /// A client on HTTP/2 and TLS 1.3. Take a new one after a restart.
    pub fn client(&self, credentials: &Credentials) -> Client {
        Client::new(&self.url(), self.pki.client_tls(Some(credentials), &TLS13), Protocol::Http2)
    }

    pub fn root_client(&self) -> Client {
        self.client(&self.root)
    }

    /// One series of `/v1/node/metrics`, spelt as there, labels included.
    #[track_caller]
    pub fn metric(&self, series: &str) -> f64 {
        let page = self.root_client().get("/v1/node/metrics");
        let value =
            page.ok().text.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' '));
        value.unwrap_or_else(|| panic!("no {series} in\n{}", page.text)).parse().unwrap()
    }

    /// Whether the commands and servers that start from now on are those of the first release.
    pub fn use_first_release(&mut self, is_first_release: bool) -> &mut Self {
        self.is_first_release = is_first_release;
        self
    }

    /// `kesbox ARGS`, in the node's folder and with its token.
    pub fn command(&self, args: &[&str]) -> Command {
        let mut command =
            if self.is_first_release { crate::tool("kesbox-a32eb5d") } else { kesbox() };
        if let Some((program, flags)) = self.launcher.split_first() {
            let inner = std::mem::replace(&mut command, crate::tool(program));
            command.args(flags).arg(inner.get_program());
        }
        command.args(args).current_dir(&self.folder).envs(self.environment.iter().cloned());
        command
    }

    /// `kesbox ARGS --config FILE`.
    pub fn local(&self, args: &[&str]) -> Command {
        let mut command = self.command(args);
        command.arg("--config").arg(self.config_file());
        command
    }

    /// `kesbox ARGS`, connecting to this node as root.
    pub fn cli(&self, args: &[&str]) -> Command {
        self.cli_as(&self.root, args)
    }

    pub fn cli_as(&self, credentials: &Credentials, args: &[&str]) -> Command {
        let mut command = self.command(args);
        command
            .env("MINIO_KES_SERVER", self.url())
            .env("MINIO_KES_CERT_FILE", &credentials.cert_file)
            .env("MINIO_KES_KEY_FILE", &credentials.key_file)
            .env("KESBOX_CA", self.pki.ca_file());
        command
    }

    fn server(&self) -> &Daemon {
        self.server.as_ref().expect("the server was never started")
    }

    fn write_config(&self) {
        fs::write(self.config_file(), serde_saphyr::to_string(&self.config).unwrap()).unwrap();
    }
}
