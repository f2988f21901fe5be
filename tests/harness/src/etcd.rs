//! A real etcd cluster that demands TLS and a client certificate.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::sys::signal::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{Credentials, Daemon, Node, Pki, Port, Run, eventually, eventually_some, tool};

/// ```no_run
/// # use kesbox_harness::{Etcd, Node};
/// let mut etcd = Etcd::cluster(3);
/// let mut node = Node::configured();
/// etcd.attach(&mut node).init().start();
/// etcd.kill(etcd.leader());
/// ```
pub struct Etcd {
    members: Vec<Member>,
    pub pki: Pki,
    /// A certificate that the cluster admits.
    pub client: Credentials,
    server: Credentials,
    /// In bytes. Zero is etcd's default.
    quota: u64,
    folder: TempDir,
}

struct Member {
    process: Option<Daemon>,
    client_port: Port,
    peer_port: Port,
}

impl Etcd {
    pub const PREFIX: &str = "kesbox";

    /// Starts the members and waits until each serves.
    pub fn cluster(size: usize) -> Self {
        Self::with(Pki::create(), size)
    }

    pub fn with(pki: Pki, size: usize) -> Self {
        let member =
            |_| Member { process: None, client_port: Port::reserve(), peer_port: Port::reserve() };
        let mut etcd = Self {
            members: (0..size).map(member).collect(),
            client: pki.client(),
            server: pki.server(),
            quota: 0,
            pki,
            folder: TempDir::new().unwrap(),
        };
        etcd.start_all();
        etcd
    }

    /// Makes a node keep its store here, under [`Etcd::PREFIX`].
    pub fn attach<'a>(&self, node: &'a mut Node) -> &'a mut Node {
        let Credentials { cert_file, key_file, .. } = &self.client;
        let tls = json!({"ca": self.pki.ca_file(), "cert": cert_file, "key": key_file});
        let etcd = json!({"endpoints": self.endpoints(), "prefix": Self::PREFIX, "tls": tls});
        node.set("keystore", json!({"etcd": etcd}))
    }

    pub fn endpoints(&self) -> Vec<String> {
        let url = |member: &Member| format!("https://{}", member.client_port.address());
        self.members.iter().map(url).collect()
    }

    /// The index of the member that leads, once one does.
    pub fn leader(&self) -> usize {
        let leads = |&index: &usize| {
            let status = self.ctl_at(index, &["endpoint", "status", "--write-out=json"]).run();
            let status: Value = serde_json::from_str(&status.stdout).unwrap_or_default();
            let status = &status[0]["Status"];
            status["leader"].is_u64() && status["leader"] == status["header"]["member_id"]
        };
        eventually_some("etcd has a leader", || self.running().find(leads))
    }

    pub fn kill(&mut self, index: usize) {
        self.members[index].process.take().expect("it is not running").end(Signal::SIGKILL);
    }

    pub fn kill_all(&mut self) {
        self.members.iter_mut().for_each(|member| member.process = None);
    }

    /// SIGSTOP makes a member hang with its connections open, and SIGCONT lets it go on.
    pub fn signal(&self, index: usize, signal: Signal) {
        self.members[index].process.as_ref().expect("it is not running").signal(signal);
    }

    /// Starts a member on its data and returns at once, as it may have no quorum.
    pub fn start(&mut self, index: usize) {
        assert!(self.members[index].process.is_none(), "it is running already");
        let (peer, url) = (self.peer_url(index), &self.endpoints()[index]);
        let mut command = tool("etcd");
        (command.args(self.membership(index)))
            .args([
                "--listen-peer-urls",
                &peer,
                "--logger=zap",
                "--log-level=error",
                "--enable-grpc-gateway=false",
            ])
            .args(["--listen-client-urls", url, "--advertise-client-urls", url])
            .arg("--client-cert-auth")
            .arg(format!("--quota-backend-bytes={}", self.quota))
            .args([Path::new("--trusted-ca-file"), &self.pki.ca_file()])
            .args([Path::new("--cert-file"), &self.server.cert_file])
            .args([Path::new("--key-file"), &self.server.key_file]);
        self.members[index].process = Some(Daemon::start(&mut command));
    }

    /// Starts every member that is not running, and waits until each serves.
    pub fn start_all(&mut self) {
        for index in 0..self.members.len() {
            if self.members[index].process.is_none() {
                self.start(index);
            }
        }
        for index in self.running() {
            let is_healthy = || self.ctl_at(index, &["endpoint", "health"]).run().code == Some(0);
            eventually("etcd serves", is_healthy);
        }
    }

    /// Returns at once, since a member with an alarm does not count as healthy.
    pub fn restart_with_quota(&mut self, bytes: Option<u64>) {
        self.kill_all();
        self.quota = bytes.unwrap_or(0);
        (0..self.members.len()).for_each(|index| self.start(index));
    }

    /// Discards all history.
    pub fn compact(&self) {
        let reply = self.ctl(&["get", "anything", "--write-out=json"]).succeeds();
        let revision = &serde_json::from_str::<Value>(&reply).unwrap()["header"]["revision"];
        self.ctl(&["compact", "--physical", &revision.to_string()]).succeeds();
    }

    /// Takes etcd's own kind of snapshot.
    pub fn snapshot(&self, name: &str) -> PathBuf {
        let file = self.folder.path().join(name);
        self.ctl(&["snapshot", "save"]).arg(&file).succeeds();
        file
    }

    /// Puts the whole cluster back to a snapshot, on the same ports.
    pub fn restore(&mut self, snapshot: &Path) {
        self.kill_all();
        for index in 0..self.members.len() {
            fs::remove_dir_all(self.data_folder(index)).unwrap();
            let mut restore = tool("etcdctl");
            restore.args(["snapshot", "restore"]).arg(snapshot).args(self.membership(index));
            restore.succeeds();
        }
        self.start_all();
    }

    /// `etcdctl ARGS`, connected to the first member that is running.
    pub fn ctl(&self, args: &[&str]) -> Command {
        self.ctl_at(self.running().next().expect("no member is running"), args)
    }

    fn ctl_at(&self, index: usize, args: &[&str]) -> Command {
        let mut command = tool("etcdctl");
        (command.args(["--endpoints", &self.endpoints()[index]]).args(args))
            .env("ETCDCTL_CACERT", self.pki.ca_file())
            .env("ETCDCTL_CERT", &self.client.cert_file)
            .env("ETCDCTL_KEY", &self.client.key_file);
        command
    }

    fn running(&self) -> impl Iterator<Item = usize> {
        (0..self.members.len()).filter(|&index| self.members[index].process.is_some())
    }

    fn membership(&self, index: usize) -> [String; 4] {
        let peer = |index| format!("member-{index}={}", self.peer_url(index));
        let peers: Vec<_> = (0..self.members.len()).map(peer).collect();
        [
            format!("--name=member-{index}"),
            format!("--data-dir={}", self.data_folder(index).display()),
            format!("--initial-cluster={}", peers.join(",")),
            format!("--initial-advertise-peer-urls={}", self.peer_url(index)),
        ]
    }

    fn peer_url(&self, index: usize) -> String {
        format!("http://{}", self.members[index].peer_port.address())
    }

    fn data_folder(&self, index: usize) -> PathBuf {
        self.folder.path().join(format!("member-{index}"))
    }
}
