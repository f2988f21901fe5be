//! Real clients, which open through kesbox what they encrypted through Vault.

use std::fs;

use kesbox_harness::{Run, Vault, manual_block};

use super::site::{SealedVault, Site};
use super::*;

#[test]
#[ignore = "needs conda-forge"]
fn a_sealed_vault_a_sops_file_and_a_tofu_state_outlive_their_vault() {
    let site = Site::without_keys();
    let old = Vault::with_tls(site.node.pki.clone());
    old.mount("transit", "transit");
    old.post("transit/keys/app-key", json!({}));
    let through_old = |program: &str, prefix: &str, args: &str| {
        let mut command = site.run(program, prefix, args);
        command.env(format!("{prefix}_ADDR"), old.url());
        command.env(format!("{prefix}_TOKEN"), &old.root_token).succeeds()
    };

    site.write("secrets.yaml", "password: hunter2\n");
    let key = format!("{}/v1/transit/keys/app-key", old.url());
    through_old("sops", "VAULT", &format!("encrypt -i --hc-vault-transit {key} secrets.yaml"));
    old.post("transit/keys/app-key/rotate", json!({}));
    site.write("main.tf", site.block("key_provider") + "output \"x\" { value = \"hunter2\" }\n");
    for args in ["init", "apply -auto-approve"] {
        through_old("tofu", "BAO", args);
    }
    let seal = site.block("seal \"transit\"").replace(&site.node.url(), old.url());
    let sealed = SealedVault::configured(&site, &seal);
    let first = sealed.start(&site, &old.root_token);
    sealed.init(&site);
    sealed.unseals(&site);
    drop(first);

    // The manual's commands, with no more rights than it gives.
    let policy = manual_block("migration.md", "transit/export");
    old.post("sys/policies/acl/move", json!({"policy": policy}));
    let token = old.post("auth/token/create", json!({"policies": ["move"]}));
    let token = token["auth"]["client_token"].as_str().unwrap();
    let commands = manual_block("migration.md", "--from-transit");
    for line in commands.lines().filter_map(|line| line.strip_prefix("kesbox ")) {
        let line = line.replace("kesbox.yaml", "config.yml");
        let mut command = site.node.command(&Vec::from_iter(line.split(' ')));
        command.envs(old.environment(token)).succeeds();
    }
    let config = fs::read_to_string(site.node.path("vault.hcl")).unwrap();
    site.write("vault.hcl", config.replace(old.url(), &site.node.url()));
    drop(old);

    let _second = sealed.start(&site, "");
    sealed.unseals(&site);
    let mut sops = site.run("sops", "VAULT", "decrypt secrets.yaml");
    assert_eq!(sops.env("VAULT_AGENT_ADDR", site.node.url()).succeeds(), "password: hunter2\n");
    assert_eq!(site.run("tofu", "BAO", "output -raw x").succeeds(), "hunter2");
}
