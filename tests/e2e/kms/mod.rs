//! `kesbox kms-plugin`, set up as docs/kubernetes.md says.

mod api_server;
mod plugin;

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use kesbox_harness::{
    Credentials, Daemon, Etcd, Node, Run, Signal, eventually, kesbox, manual_block, repository,
};
use serde_json::{Value, json};
use tempfile::TempDir;

const KEY: &str = "kubernetes";

/// Two nodes on etcd that have the key, and a control-plane node's folder for the plugin.
struct Site {
    nodes: [Node; 2],
    etcd: Etcd,
    identity: Credentials,
    folder: TempDir,
}

impl Site {
    fn running() -> Self {
        Self::on(Etcd::cluster(1), [0, 0])
    }

    /// Each node knows only its own member.
    fn on(etcd: Etcd, members: [usize; 2]) -> Self {
        let first = Node::configured();
        let (identity, second) = (first.pki.client(), first.sibling());
        let rules: Value = serde_saphyr::from_str(&block("allow:")).unwrap();
        let policy = json!({"allow": rules["allow"], "identities": [identity.identity]});
        let mut nodes = [first, second];
        for ((node, how), member) in nodes.iter_mut().zip(["--no-recovery", "--join"]).zip(members)
        {
            etcd.attach(node).set("keystore.etcd.endpoints", json!([etcd.endpoints()[member]]));
            node.set("policy.plugin", policy.clone()).local(&["init", how]).succeeds();
            node.start();
        }
        nodes[0].root_client().create_key(KEY);
        let site = Self { nodes, etcd, identity, folder: TempDir::new().unwrap() };
        fs::copy(site.nodes[0].pki.ca_file(), site.path("ca.crt")).unwrap();
        site.present(&site.identity);
        site
    }

    fn present(&self, credentials: &Credentials) {
        fs::copy(&credentials.cert_file, self.path("client.crt")).unwrap();
        fs::copy(&credentials.key_file, self.path("client.key")).unwrap();
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Text from the manual or a shipped file, with this site's folders and addresses.
    fn localised(&self, text: &str) -> String {
        let folder = self.folder.path().to_str().unwrap();
        text.replace("/etc/kesbox-kms", folder)
            .replace("/var/lib/kesbox-kms", folder)
            .replace("kesbox-1.example:7373", &self.nodes[0].address().to_string())
            .replace("kesbox-2.example:7373", &self.nodes[1].address().to_string())
    }

    /// What the unit runs, with the manual's variables.
    fn unit(&self) -> Command {
        let unit = repository().join("systemd/kesbox-kms-plugin.service");
        let mut unit = self.localised(&fs::read_to_string(unit).unwrap());
        let mut command = kesbox();
        for setting in self.localised(&block("KESBOX_KEY=")).split_whitespace() {
            let (name, value) = setting.split_once('=').unwrap();
            unit = unit.replace(&format!("${{{name}}}"), value);
            command.env(name, value);
        }
        let line = unit.lines().find_map(|line| line.strip_prefix("ExecStart=/usr/bin/kesbox "));
        command.args(line.unwrap().split(' '));
        command
    }

    fn rotate(&self, through: usize) {
        self.nodes[through].cli(&["key", "rotate", KEY]).succeeds();
    }

    /// Afterwards each node has that version in its cache.
    fn wait_until_all_encrypt_with(&self, version: &str) {
        for client in self.nodes.iter().map(Node::root_client) {
            let generate = || client.post(&format!("/v1/key/generate/{KEY}"), json!({}));
            eventually("it has caught up", || {
                generate().header("kesbox-key-version") == Some(version)
            });
        }
    }

    /// Moves both nodes to a new store, made from a backup, and accepts whatever that lacks.
    fn restore(&mut self, backup: &str) {
        let backup = self.nodes[0].path(backup);
        for node in &mut self.nodes {
            node.kill();
        }
        self.etcd.ctl(&["del", "--prefix", Etcd::PREFIX]).succeeds();
        // It ends with an error if the node has seen more than the backup holds.
        self.nodes[0].local(&["store", "restore"]).arg(backup).run();
        for node in &mut self.nodes {
            let refusal = node.local(&["store", "accept"]).run().stderr;
            if let Some((_, code)) = refusal.split_once("--confirm ") {
                node.local(&["store", "accept", "--confirm", &code[..8]]).succeeds();
            }
            let client = node.start().root_client();
            eventually("the node is ready", || client.get("/v1/ready").status == 200);
        }
    }
}

fn block(marker: &str) -> String {
    manual_block("kubernetes.md", marker)
}

fn start(command: &mut Command) -> Daemon {
    let mut plugin = Daemon::start(command);
    plugin.wait_for_line("listening on unix://");
    plugin
}
