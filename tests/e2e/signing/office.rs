//! A real Vault, set up as the manual says and with the very policy files that we ship.

use std::process::Command;

use kesbox_harness::{Bundle, Fleet, Method, Run, Signer, Vault, b64, repository};
use serde_json::{Value, json};

use super::policies;

/// Ann holds the primary role and Bob the secondary. The fleet's signers are their logins.
pub struct Office {
    pub vault: Vault,
    pub fleet: Fleet,
    pub ann: Login,
    pub bob: Login,
    pub key_admin: Login,
}

pub struct Login {
    pub name: String,
    pub entity: String,
    pub token: String,
}

impl Office {
    pub fn open() -> Self {
        let vault = Vault::running();
        vault.mount("transit", "transit");
        vault.post("sys/auth/userpass", json!({"type": "userpass"}));
        let shipped = repository().join("docs/vault");
        for name in ["kesbox-primary", "kesbox-secondary", "kesbox-key-admin"] {
            let file = shipped.join(format!("{name}.hcl"));
            vault.cli(&["policy", "write", name]).arg(file).succeeds();
        }
        let role = format!("@{}", shipped.join("resigner-role.json").display());
        vault.cli(&["write", "auth/token/roles/kesbox-resigner", &role]).succeeds();

        let [ann, bob] = ["ann", "bob"].map(|name| person(&vault, name, &[]));
        let key_admin = person(&vault, "kim", &["kesbox-key-admin"]);
        let signer = |name, holder: &Login| {
            let signer = Signer::in_vault(name, vault.environment(&key_admin.token));
            signer.logged_in(vault.environment(&holder.token))
        };
        let fleet = Fleet::of(signer(Fleet::PRIMARY, &ann), signer(Fleet::SECONDARY, &bob));
        let office = Self { vault, fleet, ann, bob, key_admin };
        office.set_members("primary", &[&office.ann]);
        office.set_members("secondary", &[&office.bob]);
        office
    }

    pub fn hire(&self, name: &str) -> Login {
        person(&self.vault, name, &[])
    }

    pub fn set_members(&self, role: &str, members: &[&Login]) {
        let members: Vec<&str> = members.iter().map(|member| &*member.entity).collect();
        let group = json!({"policies": [format!("kesbox-{role}")], "member_entity_ids": members});
        self.vault.post(&format!("identity/group/name/policy-bundle-{role}"), group);
    }

    /// `signer` in the hands of whoever has `token`.
    pub fn using(&self, signer: &Signer, token: &str) -> Signer {
        signer.logged_in(self.vault.environment(token))
    }

    /// `signer approval`.
    pub fn approval(&self, signer: &Signer, bundle: &Bundle) -> Command {
        let mut command = signer.equip(self.fleet.command(&["signer", "approval"]));
        command.arg(&bundle.file);
        command
    }

    pub fn approve(&self, person: &Login, signer: &Signer, bundle: &Bundle) {
        let policy = self.approval(signer, bundle).succeeds();
        self.write_policy(&format!("kesbox-approval-{}", person.name), &policy);
    }

    /// Builds a bundle, has both approved and sign it, and publishes it.
    pub fn release(&self, version: u64) -> Bundle {
        self.release_with(&Fleet::manifest(version, "disabled"), policies())
    }

    pub fn release_with(&self, manifest: &Value, policies: Value) -> Bundle {
        let bundle = self.fleet.build(manifest, policies);
        for (person, signer) in
            [(&self.ann, &self.fleet.primary), (&self.bob, &self.fleet.secondary)]
        {
            self.approve(person, signer, &bundle);
            self.fleet.sign(signer, &bundle).succeeds();
        }
        self.fleet.publish(&bundle).succeeds();
        bundle
    }

    /// Writes the re-signer's policy for what is in the store now, and gives it a token.
    pub fn resigner_token(&self, signer: &Signer) -> String {
        let policy = self.fleet.resign(signer).arg("--vault-policy").succeeds();
        self.write_policy("kesbox-resigner", &policy);
        self.vault.cli(&["token", "create", "-role=kesbox-resigner", "-field=token"]).succeeds()
    }

    /// The status with which Vault answers a POST.
    pub fn status(&self, token: &str, path: &str, body: Value) -> u16 {
        self.vault.send(token, Method::POST, path, body).0
    }

    fn write_policy(&self, name: &str, policy: &str) {
        self.vault.cli(&["policy", "write", name, "-"]).run_with_input(policy.as_bytes()).success();
    }
}

/// A bundle's digest as Transit takes it.
pub fn input(bundle: &Bundle) -> String {
    b64(hex::decode(&bundle.digest).unwrap())
}

fn person(vault: &Vault, name: &str, policies: &[&str]) -> Login {
    vault.post(&format!("auth/userpass/users/{name}"), json!({"password": "test"}));
    let auth =
        &vault.post(&format!("auth/userpass/login/{name}"), json!({"password": "test"}))["auth"];
    let [entity, token] =
        ["entity_id", "client_token"].map(|field| auth[field].as_str().unwrap().to_owned());
    let approval = format!("kesbox-approval-{name}");
    let policies = [policies, &[&approval]].concat();
    vault
        .post(&format!("identity/entity/id/{entity}"), json!({"name": name, "policies": policies}));
    Login { name: name.to_owned(), entity, token }
}
