//! Two appliances that share an etcd and a token.

use std::fs;

use kesbox_harness::{Bundle, Etcd, Run, Vault, eventually, vectors};
use serde_json::{Value, json};

use crate::rig::build::write;
use crate::rig::{Container, Notice, Site, assert_contains};

struct Member {
    name: &'static str,
    container: Container,
    notice: Notice,
}

impl Member {
    fn new(name: &'static str, mut container: Container) -> Self {
        Self { name, notice: container.notice(), container }
    }
}

impl Site {
    fn turn_to(&mut self, member: &Member) -> &mut Self {
        member.container.enter_network();
        (self.name, self.notice) = (member.name, member.notice.clone());
        self
    }

    /// One signed bundle of the next settings, for all of them.
    fn settings_for(&mut self, members: &[Member]) -> Bundle {
        self.sheet["version"] = json!(self.sheet["version"].as_u64().unwrap() + 1);
        let mut flag = |member| {
            format!("--seal-to={}", self.turn_to(member).status()["sealing_key"].as_str().unwrap())
        };
        let flags = [flag(&members[0]), flag(&members[1])];
        self.write_settings();
        self.signed(self.pack(&["settings", "settings", &flags[0], &flags[1]]))
    }

    fn apply_to(&mut self, members: &[Member]) {
        let settings = self.settings_for(members);
        for member in members {
            self.turn_to(member).apply(&settings).succeeds();
        }
    }
}

/// A Vault that holds KES's keys, and `kes.yml` for it.
fn kes_on_vault(site: &Site) -> Vault {
    let vault = Vault::running();
    vault.mount("kv", "kv");
    for entry in vectors::keystore().read_dir().unwrap().map(Result::unwrap) {
        let name = entry.file_name().into_string().unwrap();
        vault
            .post(&format!("kv/{name}"), json!({&name: fs::read_to_string(entry.path()).unwrap()}));
    }
    let policy = r#"path "kv/*" { capabilities = ["read", "list"] }"#;
    vault.post("sys/policies/acl/kes", json!({"policy": policy}));
    vault.post("sys/auth/approle", json!({"type": "approle"}));
    vault.post("auth/approle/role/kes", json!({"token_policies": "kes"}));
    let approle = json!({
        "id": vault.get("auth/approle/role/kes/role-id")["data"]["role_id"],
        "secret": vault.post("auth/approle/role/kes/secret-id", json!({}))["data"]["secret_id"],
    });
    let config = json!({"keystore": {"vault": {"endpoint": vault.url(), "approle": approle}}});
    write(&site.fleet.path("kes.yml"), config.to_string());
    vault
}

#[test]
#[ignore = "needs conda-forge"]
fn two_appliances_share_their_keys_settings_and_orders() {
    let first = Member::new("kms-1", Container::appliance());
    let (mut site, etcd) = (Site::for_container(first.notice.clone()), Etcd::cluster(1));
    site.put("etcd-ca.crt", fs::read(etcd.pki.ca_file()).unwrap());
    site.put("etcd.crt", fs::read(&etcd.client.cert_file).unwrap());
    site.put("secrets/etcd.key", fs::read(&etcd.client.key_file).unwrap());
    let tls = json!({"ca": "etcd-ca.crt", "cert": "etcd.crt", "key": "secrets/etcd.key"});
    site.config["keystore"] = json!({"etcd": {"endpoints": etcd.endpoints(), "tls": tls}});
    site.enrol_and_serve(&["--trial-token"]);
    let old_key = site.new_key("old");

    let second = Member::new("kms-2", Container::appliance_with_token_of(&first.container));
    first.container.forward(etcd.endpoints()[0].rsplit(':').next().unwrap().parse().unwrap());
    let pin = fs::read(first.container.path("state/appliance/trial-pin.json")).unwrap();
    let pin: Value = serde_json::from_slice(&pin).unwrap();
    site.put("hsm/secrets/pin", pin["content"].as_str().unwrap());
    let both = [first, second];
    let settings = site.settings_for(&both);
    site.turn_to(&both[0]).apply(&settings).succeeds();
    assert_contains(&site.turn_to(&both[1]).enrol_with(&settings, &[]).fails(), "--join");
    site.enrol_with(&settings, &["--join"]).succeeds();
    site.wait_until_ready();
    site.assert_decrypts("old", &old_key);
    let new_key = site.new_key("new");

    // An order is for one of them, and the other sees what it did.
    let (_vault, from) = (kes_on_vault(&site), ["--from", "kes.yml"]);
    assert_contains(&site.carry_out("migrate", &from).succeeds(), "Moved and checked  12");
    let for_the_second = site.order(&["rehearse", "--backup", backup(&site, "1.backup")]);
    assert_contains(&site.turn_to(&both[0]).check(&for_the_second, &[]).fails(), "kms-2");
    site.assert_decrypts("new", &new_key);
    site.assert_serves_kes_keys();

    let next = "pkcs11:token=kesbox;object=wrap-2";
    site.config["hsm"]["next"] = json!({"key": next});
    site.apply_to(&both);
    site.carry_out("prepare-rewrap", &[]).succeeds();
    site.carry_out("rewrap", &[]).succeeds();
    site.config["hsm"]["key"] = json!(next);
    site.config["hsm"].as_object_mut().unwrap().remove("next");
    site.apply_to(&both);

    // A restore under another prefix, which has lost nothing.
    let file = backup(&site, "2.backup");
    for member in &both {
        site.turn_to(member).command(&["stop"]).succeeds();
    }
    site.config["keystore"]["etcd"]["prefix"] = json!("restored");
    site.apply_to(&both);
    site.carry_out("restore", &["--backup", file]).succeeds();
    for member in &both {
        site.turn_to(member);
        eventually("it serves again", || site.status()["agent"] == "ready");
        site.assert_decrypts("old", &old_key);
        site.new_key(member.name);
    }
}

fn backup<'a>(site: &Site, file: &'a str) -> &'a str {
    site.command(&["backup", file]).succeeds();
    file
}
