//! The orders that move or repair the store.

use std::fs::{self, File};
use std::path::PathBuf;

use kesbox_harness::{Daemon, Run, eventually, tool};
use serde_json::json;

use super::edited;
use crate::appliance::enrolled;
use crate::rig::build::binary;
use crate::rig::{Container, Site, assert_contains};

#[test]
fn a_rewrap_moves_the_store_to_the_key_that_signed_settings_name() {
    let (appliance, mut site) = enrolled();
    let data_key = site.new_key("app");
    let new = ["order", "new", "rewrap", "--author", "ann", "--ticket", "OPS-2", "-o", "order"];
    assert_contains(&site.command(&new).fails(), "first apply settings");

    let next = "pkcs11:token=kesbox;object=wrap-2";
    site.config["hsm"]["next"] = json!({"key": next});
    site.apply_settings().succeeds();
    assert_contains(&site.carry_out("prepare-rewrap", &[]).succeeds(), "Created");
    let order = site.draft(&["rewrap"]);
    assert_contains(&site.run(&order, &[]).fails(), "not signed");
    assert_contains(&site.sign(&site.fleet.primary, &order).succeeds(), "wrap-2");
    site.sign(&site.fleet.secondary, &order).succeeds();

    // The audit log's lock holds the order back until its operator has gone.
    let last_order = || fs::read(appliance.path("state/appliance/order.json")).unwrap();
    let (before, log) = (last_order(), File::open(appliance.path("state/agent/audit")).unwrap());
    log.lock().unwrap();
    let operator = Daemon::start(&mut site.run(&order, &[]));
    eventually("the order is taken", || last_order() != before);
    drop(operator);
    log.unlock().unwrap();
    eventually("it has an outcome", || site.records_of(&order).len() == 2);
    assert_eq!(site.records_of(&order)[1]["outcome"], "done");

    site.config["hsm"]["key"] = json!(next);
    site.config["hsm"].as_object_mut().unwrap().remove("next");
    site.apply_settings().succeeds();
    site.assert_decrypts("app", &data_key);
}

#[test]
fn a_standby_gets_keys_only_through_an_order_and_outlives_the_first_hsm() {
    let (mut appliance, mut site) = enrolled();
    let data_key = site.new_key("app");
    let token =
        "softhsm2-util --init-token --free --label spare --pin another-pin --so-pin officer";
    let mut create = appliance.command(&["systemd-run", "--wait", "--uid=kesbox-hsm"]);
    create.arg("--setenv=SOFTHSM2_CONF=/usr/share/kesbox/softhsm2.conf");
    create.args(token.split(' ')).succeeds();
    let spare = json!({
        "socket": "/run/kesbox-hsm-spare.sock",
        "key": "pkcs11:token=spare;object=wrap-1",
        "timeout": "30s",
    });
    site.put("hsm/spare/secrets/pin", "another-pin");
    site.config["hsm"]["standby"] = json!([spare]);
    site.apply_settings().succeeds();
    let show = ["systemctl", "show", "-p", "PrivateNetwork", "kesbox-hsm-spare@1.service"];
    assert_contains(&appliance.command(&show).succeeds(), "=no");
    eventually("the node says that the standby has no key", || {
        site.client().get("/v1/node/status").json()["faults"]["hsm_missing"].is_string()
    });

    let order = site.draft(&["add-hsm"]);
    assert_contains(&site.sign(&site.fleet.primary, &order).succeeds(), "token=spare");
    assert_contains(&site.run(&order, &[]).fails(), "secondary");
    site.sign(&site.fleet.secondary, &order).succeeds();
    assert_contains(&site.run(&order, &[]).succeeds(), "Added hsm.standby[0]");

    appliance.command(&["systemctl", "stop", "kesbox-hsm.socket", "kesbox-hsm@*"]).succeeds();
    let later = site.new_key("later");
    site.config["hsm"] = spare;
    site.apply_settings().succeeds();
    assert_contains(&site.carry_out("remove-hsm", &[]).succeeds(), "Removed 1 ");
    appliance.power_cycle();
    appliance.notice();
    site.wait_until_ready();
    site.assert_decrypts("app", &data_key);
    site.assert_decrypts("later", &later);
}

#[test]
fn a_backup_is_restored_beside_the_old_store_and_its_loss_accepted() {
    let (appliance, mut site) = enrolled();
    let backup = &["--backup", "keys.backup"];
    let data_key = site.new_key("app");
    site.command(&["backup", "keys.backup"]).succeeds();
    site.new_key("later");
    assert_contains(&site.command(&["store-check"]).succeeds(), "sound: 2 keys");
    assert_contains(&site.carry_out("restore", backup).fails(), "overwrites nothing");

    site.command(&["stop"]).succeeds();
    site.config["keystore"]["sqlite"]["path"] = json!("/var/lib/kesbox/agent/restored.db");
    site.apply_settings().succeeds();
    let restored = site.carry_out("restore", backup).run();
    let printed = restored.stdout.clone();
    assert_contains(&restored.failure(), "has gone back");
    assert!(appliance.path("state/agent/keys.db").exists());
    assert_contains(&site.command(&["store-check"]).run().stdout, "later");

    // An order whose author has hidden the loss from its signers.
    let coy =
        edited(site.draft(&["accept"]), |order| order.loss.as_mut().unwrap().findings.clear());
    assert_contains(
        &site.run(&site.signed(coy), &[]).fails(),
        "does not list what the store has lost",
    );

    let order = site.draft(&["accept"]);
    site.check(&order, &[]).succeeds();
    assert_contains(&site.sign(&site.fleet.primary, &order).succeeds(), "later");
    assert_contains(&site.run(&order, &[]).fails(), "secondary");
    site.sign(&site.fleet.secondary, &order).succeeds();
    site.run(&order, &[]).succeeds();
    site.resume(&printed);
    site.assert_decrypts("app", &data_key);
    eventually("the agent takes writes again", || {
        site.client().post("/v1/key/create/newer", json!({})).status == 200
    });

    site.command(&["backup", "newer.backup"]).succeeds();
    let store = rusqlite::Connection::open(appliance.path("state/agent/restored.db")).unwrap();
    let damage = "UPDATE entries SET value = x'00' WHERE path = 'key/live/app'";
    assert_eq!(store.execute(damage, []).unwrap(), 1);
    drop(store);
    site.command(&["store-check"]).fails();
    assert_contains(&site.carry_out("mend", &["--backup", "newer.backup"]).succeeds(), "Put back");
    site.assert_decrypts("app", &data_key);
}

#[test]
fn the_first_releases_appliance_can_go_back_until_an_order_upgrades_its_store() {
    let first = PathBuf::from(tool("kesbox-a32eb5d").get_program());
    let mut appliance = Container::appliance_of(&first);
    let site = Site::for_container(appliance.notice());
    site.enrol_and_serve(&["--trial-token"]);
    let mut keys = vec![("of-the-first", site.new_key("of-the-first"))];
    for (name, program) in [("on-trial", binary()), ("gone-back", first), ("updated", binary())] {
        appliance.power_cycle_into(&program);
        appliance.notice();
        site.wait_until_ready();
        keys.push((name, site.new_key(name)));
        site.client().post("/v1/key/rotate/of-the-first", json!({})).ok();
        keys.iter().for_each(|(name, key)| site.assert_decrypts(name, key));
    }
    assert_contains(&site.carry_out("upgrade", &[]).succeeds(), "4 keys are in format 2");
    keys.iter().for_each(|(name, key)| site.assert_decrypts(name, key));
    assert_contains(&site.command(&["store-check"]).succeeds(), "sound: 4 keys");
}
