//! Where real clients run. Their settings are the blocks of docs/transit.md.

use std::fs;
use std::process::Command;

use kesbox_harness::{Credentials, Daemon, Outcome, Port, Run, eventually, manual_block, tool};

use super::*;

/// A node with the key `app-key`, and an application that may use, make and rotate keys.
pub struct Site {
    pub node: Node,
    pub app: Credentials,
}

impl Site {
    pub fn running() -> Self {
        let site = Self::without_keys();
        site.node.root_client().create_key("app-key");
        site
    }

    /// The application has only the rules that `kesbox setup add` gives that kind of client.
    pub fn under_template(name: &str) -> Self {
        let rules = crate::setup::rules_of(name, "app");
        let site = Self::allowing(&Vec::from_iter(rules.iter().map(String::as_str)));
        site.node.root_client().create_key("app-key");
        site
    }

    pub fn without_keys() -> Self {
        Self::allowing(&["/v1/key/*", "/v1/key/rotate/*"])
    }

    fn allowing(rules: &[&str]) -> Self {
        let mut node = Node::configured();
        // OpenSSL 3.0, and so Python, cannot read the usual Ed25519 key file.
        let app = node.pki.issue(rcgen::KeyPair::generate().unwrap(), |_| {});
        node.policy("app", rules, &[], &[&app]);
        node.init().start();
        for (name, from) in [
            ("ca.crt", &node.pki.ca_file()),
            ("app.crt", &app.cert_file),
            ("app.key", &app.key_file),
        ] {
            fs::copy(from, node.path(name)).unwrap();
        }
        Self { node, app }
    }

    /// The manual's block that holds `marker`, with this node's address.
    pub fn block(&self, marker: &str) -> String {
        manual_block("transit.md", marker).replace("https://kesbox.example:7373", &self.node.url())
    }

    /// Runs in the node's folder, with the manual's variables under the given prefix.
    pub fn run(&self, program: &str, prefix: &str, args: &str) -> Command {
        let mut command = tool(program);
        command
            .args(args.split(' '))
            .current_dir(self.node.path(""))
            .env("HOME", self.node.path(""));
        for setting in self
            .block("export VAULT_ADDR")
            .split_whitespace()
            .filter(|word| word.starts_with("VAULT_"))
        {
            let (name, value) = setting.split_once('=').unwrap();
            command.env(name.replace("VAULT", prefix), value);
        }
        command.envs([("CHECKPOINT_DISABLE", "1"), ("SOPS_DISABLE_VERSION_CHECK", "1")]);
        command.env("DBUS_SESSION_BUS_ADDRESS", "disabled:");
        command
    }

    pub fn vault(&self, args: &str) -> Command {
        self.run("vault", "VAULT", args)
    }

    pub fn rotate(&self) {
        data(&self.node.root_client(), "keys/app-key/rotate", Value::Null);
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.node.path(name), content).unwrap();
    }
}

/// A real Vault on disk, whose seal is a Transit key.
pub struct SealedVault(Port);

impl SealedVault {
    pub fn configured(site: &Site, seal: &str) -> Self {
        let port = Port::reserve();
        let own = format!(
            r#"storage "file" {{ path = "vault" }}
               listener "tcp" {{
                 address = "{}"
                 tls_disable = true
               }}
               disable_mlock = true
               disable_clustering = true"#,
            port.address()
        );
        site.write("vault.hcl", format!("{seal}{own}"));
        Self(port)
    }

    /// `token` is for the server that holds the seal's key.
    pub fn start(&self, site: &Site, token: &str) -> Daemon {
        let mut command = site.vault("server -config=vault.hcl");
        // In the environment, the address would take the place of the seal's.
        let mut server = Daemon::start(command.env_remove("VAULT_ADDR").env("VAULT_TOKEN", token));
        server.wait_for_line("Vault server started");
        server
    }

    pub fn init(&self, site: &Site) {
        self.run(site, "operator init -recovery-shares=1 -recovery-threshold=1").success();
    }

    #[track_caller]
    pub fn unseals(&self, site: &Site) {
        eventually("Vault is unsealed", || self.run(site, "status").code == Some(0));
    }

    fn run(&self, site: &Site, args: &str) -> Outcome {
        site.vault(args).env("VAULT_ADDR", format!("http://{}", self.0.address())).run()
    }
}
