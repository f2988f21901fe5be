//! Real, unmodified clients. Their settings are the blocks of docs/transit.md.

use std::fs;

use kesbox_harness::{Daemon, Port, Run, assert_mentions, eventually, repository};

use super::site::{SealedVault, Site};
use super::*;

#[test]
#[ignore = "needs conda-forge"]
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
#[ignore = "needs conda-forge"]
fn a_vault_unseals_itself_across_a_rotation_and_restarts() {
    let mut site = Site::under_template("vault");
    let vault = SealedVault::configured(&site, &site.block("seal \"transit\""));
    let first = vault.start(&site, "");
    vault.init(&site);
    vault.unseals(&site);
    drop(first);
    site.rotate();
    site.node.restart();
    let mut second = vault.start(&site, "");
    vault.unseals(&site);
    second.wait_for_line("post-unseal setup complete");
    drop(second);

    // The new label has made it encrypt its keys again, so it can do without the old version.
    site.node.cli(&["key", "retire", "app-key", "1"]).succeeds();
    let _third = vault.start(&site, "");
    vault.unseals(&site);
}

#[test]
#[ignore = "needs conda-forge"]
fn sops() {
    let site = Site::under_template("sops");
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
#[ignore = "needs conda-forge"]
fn opentofu_encrypts_its_state() {
    let site = Site::under_template("opentofu");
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
#[ignore = "needs conda-forge"]
fn seaweedfs_encrypts_objects() {
    let (site, ports) = (Site::under_template("seaweedfs"), [(); 8].map(|()| Port::reserve()));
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
