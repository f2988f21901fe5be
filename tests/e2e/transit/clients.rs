//! Real, unmodified clients. Their settings are the blocks of docs/transit.md.

use std::fs;
use std::process::Command;

use kesbox_harness::{
    Credentials, Daemon, Port, Run, assert_mentions, eventually, repository, tool,
};

use super::*;

/// A node with the key `app-key`, and an application that may use, make and rotate keys.
struct Site {
    node: Node,
    app: Credentials,
}

impl Site {
    fn running() -> Self {
        let mut node = Node::configured();
        // OpenSSL 3.0, and so Python, cannot read the usual Ed25519 key file.
        let app = node.pki.issue(rcgen::KeyPair::generate().unwrap(), |_| {});
        node.policy("app", &["/v1/key/*", "/v1/key/rotate/*"], &[], &[&app]);
        node.init().start().root_client().create_key("app-key");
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
    fn block(&self, marker: &str) -> String {
        let manual = fs::read_to_string(repository().join("docs/transit.md")).unwrap();
        let block = manual.split("```").skip(1).step_by(2).find(|block| block.contains(marker));
        block
            .unwrap()
            .split_once('\n')
            .unwrap()
            .1
            .replace("https://kesbox.example:7373", &self.node.url())
    }

    /// Runs in the node's folder, with the manual's variables under the given prefix.
    fn run(&self, program: &str, prefix: &str, args: &str) -> Command {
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

    fn vault(&self, args: &str) -> Command {
        self.run("vault", "VAULT", args)
    }

    fn rotate(&self) {
        data(&self.node.client(&self.app), "keys/app-key/rotate", Value::Null);
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.node.path(name), content).unwrap();
    }
}

#[test]
fn the_vault_command() {
    let site = Site::running();
    assert_mentions(&site.vault("status").succeeds(), &["Sealed", "false"]);
    assert_mentions(&site.vault("token lookup").succeeds(), &[&site.app.identity, "[app]"]);
    site.vault("write -f transit/keys/other").succeeds();
    let sealed =
        site.vault("write -field=ciphertext transit/encrypt/other plaintext=aGk=").succeeds();
    site.vault("write -f transit/keys/other/rotate").succeeds();
    let decrypt = format!("write -field=plaintext transit/decrypt/other ciphertext={sealed}");
    assert_eq!(site.vault(&decrypt).succeeds(), "aGk=");
    assert_eq!(site.vault("read -field=latest_version transit/keys/other").succeeds(), "2");
    site.vault("delete transit/keys/other").succeeds();
    assert_eq!(site.vault("list transit/keys").succeeds(), "Keys\n----\napp-key\n");
    assert_mentions(&site.vault(&decrypt).run().stderr, &["400", "encryption key not found"]);
    assert_mentions(&site.vault("write secret/x a=b").run().stderr, &["404", "unsupported path"]);
}

#[test]
fn a_vault_unseals_itself_across_a_rotation_and_restarts() {
    let (mut site, port) = (Site::running(), Port::reserve());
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
    site.write("vault.hcl", site.block("seal \"transit\"") + &own);
    let on_vault = |site: &Site, args: &str| {
        let mut command = site.vault(args);
        command.env("VAULT_ADDR", format!("http://{}", port.address())).run()
    };
    let start = |site: &Site| {
        // In the environment, the address would take the place of the seal's.
        let mut server =
            Daemon::start(site.vault("server -config=vault.hcl").env_remove("VAULT_ADDR"));
        server.wait_for_line("Vault server started");
        server
    };
    let is_unsealed = |site: &Site| on_vault(site, "status").code == Some(0);

    let first = start(&site);
    on_vault(&site, "operator init -recovery-shares=1 -recovery-threshold=1").success();
    eventually("it is unsealed", || is_unsealed(&site));
    drop(first);
    site.rotate();
    site.node.restart();
    let mut second = start(&site);
    eventually("it is unsealed again", || is_unsealed(&site));
    second.wait_for_line("post-unseal setup complete");
    drop(second);

    // The new label has made it encrypt its keys again, so it can do without the old version.
    site.node.cli(&["key", "retire", "app-key", "1"]).succeeds();
    let _third = start(&site);
    eventually("it is unsealed without version 1", || is_unsealed(&site));
}

#[test]
fn sops() {
    let site = Site::running();
    site.write("secrets.yaml", "password: hunter2\n");
    let commands = site.block("sops encrypt").replace("$VAULT_ADDR", &site.node.url());
    let [encrypt, decrypt] =
        [0, 1].map(|line| commands.lines().nth(line).unwrap().strip_prefix("sops ").unwrap());
    site.run("sops", "VAULT", encrypt).succeeds();
    let stored = fs::read_to_string(site.node.path("secrets.yaml")).unwrap();
    assert!(stored.contains("vault:v1:") && !stored.contains("hunter2"), "{stored}");
    site.rotate();
    assert_eq!(site.run("sops", "VAULT", decrypt).succeeds(), "password: hunter2\n");
}

#[test]
fn opentofu_encrypts_its_state() {
    let site = Site::running();
    site.write(
        "main.tf",
        site.block("key_provider") + "output \"secret\" { value = \"hunter2\" }\n",
    );
    for args in ["init", "apply -auto-approve"] {
        site.run("tofu", "BAO", args).succeeds();
    }
    let state = fs::read_to_string(site.node.path("terraform.tfstate")).unwrap();
    assert!(state.contains("encrypted_data") && !state.contains("hunter2"), "{state}");
    site.rotate();
    assert_eq!(site.run("tofu", "BAO", "output -raw secret").succeeds(), "hunter2");
}

#[test]
fn hvac() {
    let site = Site::running();
    let script = repository().join("tests/e2e/transit/hvac_client.py");
    assert_eq!(site.run("../hvac/bin/python", "VAULT", "-B").arg(script).succeeds(), "deleted\n");
}

#[test]
fn seaweedfs_encrypts_objects() {
    let (site, ports) = (Site::running(), [(); 8].map(|()| Port::reserve()));
    let mut config: Value = serde_json::from_str(&site.block("\"openbao\",")).unwrap();
    let credentials = [json!({"accessKey": "AKIDDUMMY", "secretKey": "dummysecret"})];
    config["identities"] = json!([{"name": "t", "credentials": credentials, "actions": ["Admin"]}]);
    site.write("s3.json", config.to_string());
    fs::create_dir(site.node.path("weed")).unwrap();
    let flags = ["master", "volume", "filer", "s3"]
        .map(|part| [format!("-{part}.port"), format!("-{part}.port.grpc")]);
    let flags = flags.as_flattened().iter().zip(&ports);
    let mut server = site.run(
        "weed",
        "UNUSED",
        "server -dir=weed -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false \
         -master.volumeSizeLimitMB=64 -volume.max=100 -filer -s3 -s3.port.iceberg=0 -s3.config=s3.json",
    );
    let _server = Daemon::start(
        server.args(flags.map(|(flag, port)| format!("{flag}={}", port.address().port()))),
    );

    let host = format!("http://AKIDDUMMY:dummysecret@{}", ports[6].address());
    let mc = |args: &str| site.run("mc", "UNUSED", args).env("MC_HOST_s3", &host).run();
    eventually("SeaweedFS serves", || mc("mb s3/bucket").code == Some(0));
    site.write("object", "hunter2");
    let calls = |verb: &str| {
        site.node.metric(&format!(r#"kesbox_requests_total{{route="/v1/key/{verb}/",code="200"}}"#))
    };
    eventually("it takes an object", || {
        mc("cp --enc-kms s3/bucket=app-key object s3/bucket/object").code == Some(0)
    });
    site.rotate();
    assert_eq!(mc("cat s3/bucket/object").success(), "hunter2");
    assert!(calls("encrypt") >= 1.0 && calls("decrypt") >= 1.0);
}
