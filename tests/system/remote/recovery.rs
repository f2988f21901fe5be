//! The orders that take the custodians' shares.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use kesbox::appliance::remote::order::Action;
use kesbox_harness::{Bundle, Run};
use kesbox_keystore::recovery::Custodian;
use serde_json::json;

use super::{edited, offered_by_an_appliance_of};
use crate::appliance::enrolled;
use crate::rig::build::write;
use crate::rig::{Container, Site, assert_contains};

const FIRST_SHARES: &str = "recovery-shares";
const BACKUP: &[&str] = &["--backup", "keys.backup"];

fn share(site: &Site, folder: &str, number: u8) -> PathBuf {
    let mut files = site.fleet.path(folder).read_dir().unwrap().map(|entry| entry.unwrap().path());
    files.find(|path| path.to_str().unwrap().ends_with(&format!("-{number}.age"))).unwrap()
}

fn release(site: &Site, order: &Bundle, folder: &str, number: u8) -> Command {
    let mut command = site.command(&["order", "release", "--trust"]);
    command.arg(site.fleet.trust_file()).arg("--identity").arg(site.custodian(number));
    command.arg(&order.file).arg(share(site, folder, number));
    command
}

/// Has custodians release their shares for an order, as `1.age` and so on.
fn gather(site: &Site, order: &Bundle, folder: &str, numbers: [u8; 2]) {
    for number in numbers {
        let released = release(site, order, folder, number).succeeds();
        write(&site.fleet.path(format!("{number}.age")), released);
    }
}

fn with_backup(site: &Site, order: &Bundle, shares: &[&str]) -> Command {
    site.run(order, &[BACKUP, &["--share"], shares].concat())
}

#[test]
fn another_appliance_recovers_from_a_backup_and_shares_that_the_operator_cannot_open() {
    let (lost, mut site) = enrolled();
    site.command(&["backup", "older.backup"]).succeeds();
    let data_key = site.new_key("app");
    assert_contains(&site.command(&["backup", "older.backup"]).fails(), "exists already");

    // The HSM goes first, and the store can still be copied.
    lost.command(&["systemctl", "stop", "kesbox-hsm.socket"]).succeeds();
    assert_contains(&site.command(&["backup", "keys.backup"]).fails(), "is not checked");
    drop(lost);

    let mut appliance = Container::appliance();
    site.notice = appliance.notice();
    site.enrol(&["--trial-token", "--empty"]).succeeds();

    let rehearsal = site.draft(&[&["rehearse"], BACKUP].concat());
    site.sign(&site.fleet.primary, &rehearsal).succeeds();
    assert_contains(&release(&site, &rehearsal, FIRST_SHARES, 1).fails(), "secondary");
    site.sign(&site.fleet.secondary, &rehearsal).succeeds();
    gather(&site, &rehearsal, FIRST_SHARES, [1, 3]);
    let unreleased = share(&site, FIRST_SHARES, 2);
    let refusal = with_backup(&site, &rehearsal, &["1.age", unreleased.to_str().unwrap()]).fails();
    assert_contains(&refusal, "file 2 of --share was not released");
    let other_input = ["--backup", "older.backup", "--share", "1.age", "3.age"];
    assert_contains(&site.run(&rehearsal, &other_input).fails(), "not the input");
    let said = with_backup(&site, &rehearsal, &["1.age", "3.age"]).succeeds();
    assert_contains(&said, "would recover all of it");
    assert!(!appliance.path("state/agent/keys.db").exists());

    // Shares that were released for the rehearsal open nothing more.
    let order = site.order(&[&["recover"], BACKUP].concat());
    assert_contains(&with_backup(&site, &order, &["1.age", "3.age"]).fails(), "not released");
    gather(&site, &order, FIRST_SHARES, [2, 3]);
    assert_contains(&with_backup(&site, &order, &["2.age"]).fails(), "2 different shares");
    assert_contains(&with_backup(&site, &order, &["2.age", "3.age"]).fails(), "has been used");
    assert_eq!(site.records_of(&order)[1]["outcome"], "failed");

    let order = site.order(&[&["recover"], BACKUP].concat());
    let printed = with_backup(&site, &order, &["2.age", "3.age"]).succeeds();
    assert_contains(&printed, "Rebuilt");
    site.resume(&printed);
    site.assert_decrypts("app", &data_key);
    let leftovers = Command::new("grep")
        .args(["-rlsa", "-D", "skip", "-e", "^AGE-SECRET-KEY-"])
        .arg(appliance.path("state"))
        .run();
    assert_eq!((leftovers.code, &*leftovers.stdout), (Some(1), ""));
}

#[test]
fn an_operator_cannot_have_the_stores_shares_released_to_their_own_key() {
    let (_appliance, site) = enrolled();
    site.command(&["backup", "keys.backup"]).succeeds();
    site.command(&["shares", "--disk", "--out", "disk-shares"]).succeeds();
    let own_key = Custodian::generate().1.to_string();
    let release_to_operator = |command: &[&str], folder| {
        let mut release = site.at_desk(command);
        release.arg(share(&site, folder, 1)).arg("--identity").arg(site.custodian(1));
        release.args(["--to", &own_key]);
        release
    };
    let unlock = &["appliance", "disk-release", "--for", "kms-1"][..];
    for command in [&["recover", "release"], unlock] {
        let refusal = release_to_operator(command, FIRST_SHARES).fails();
        assert_contains(&refusal, "every key of the appliances in fleet prod");
    }
    release_to_operator(unlock, "disk-shares").succeeds();
    let order = site.order(&[&["rehearse"], BACKUP].concat());
    assert_contains(&release(&site, &order, "disk-shares", 1).fails(), "disk of appliance kms-1");

    // Nobody signs or releases for an order without the appliance's own word for its key.
    let primary = &site.fleet.primary;
    assert_contains(&site.fleet.sign(primary, &order).fails(), "give --fingerprint");
    let mut unchecked = release(&site, &order, FIRST_SHARES, 1);
    assert_contains(&unchecked.env_remove("KESBOX_FINGERPRINT").fails(), "give --fingerprint");
    let mut elsewhere = release(&site, &order, FIRST_SHARES, 1);
    elsewhere.env("KESBOX_FINGERPRINT", "0".repeat(32));
    assert_contains(&elsewhere.fails(), "not from the appliance");
    let draft = || site.draft(&[&["rehearse"], BACKUP].concat());
    let redirected = edited(draft(), |order| order.appliance.one_time_key = own_key.clone());
    assert_contains(&site.sign(primary, &redirected).fails(), "not what the appliance offered");
    let (redirected, _) = offered_by_an_appliance_of(&site.fleet, redirected);
    assert_contains(&site.sign(primary, &redirected).fails(), "not from the appliance");
    let stripped = edited(redirected, |order| order.offer_signature = None);
    assert_contains(&site.sign(primary, &stripped).fails(), "lacks the appliance's signature");
}

#[test]
fn a_backup_must_have_the_custodians_and_the_recovery_key_that_the_signers_saw() {
    let (_appliance, mut site) = enrolled();
    site.command(&["backup", "keys.backup"]).succeeds();
    let draft = |site: &Site| site.draft(&[&["rehearse"], BACKUP].concat());
    let shown = site.check(&draft(&site), BACKUP).succeeds();
    let name = share(&site, FIRST_SHARES, 1).file_name().unwrap().display().to_string();
    assert_contains(&shown, &format!("whether {}", name.split('-').nth(1).unwrap()));

    let refused = |site: &Site, order, complaint| {
        let order = site.signed(order);
        assert_contains(&site.check(&order, BACKUP).fails(), complaint);
        let mut run = site.run(&order, BACKUP);
        if release(site, &order, FIRST_SHARES, 1).run().code == Some(0) {
            gather(site, &order, FIRST_SHARES, [1, 2]);
            run.args(["--share", "1.age", "2.age"]);
        }
        assert_contains(&run.fails(), complaint);
    };
    let misstated = edited(draft(&site), |order| order.recovery_key = Some("00".into()));
    refused(&site, misstated, "misstates the backup's recovery key");

    site.sheet["recovery"]["custodians"][0] = json!(Custodian::generate().1.to_string());
    site.apply_settings().succeeds();
    let new = ["order", "new", "recover", "--author", "ann", "--ticket", "OPS-2", "-o", "order"];
    assert_contains(&site.command(&new).args(BACKUP).fails(), "not those in appliance.yaml");
    for action in [Action::Recover, Action::Restore] {
        let order = edited(draft(&site), |order| order.action = action);
        refused(&site, order, "not those in appliance.yaml");
    }
}

#[test]
fn custodians_are_replaced_by_those_that_signed_settings_name() {
    let (_appliance, mut site) = enrolled();
    site.new_key("app");
    let (private, public) = Custodian::generate();
    site.sheet["recovery"]["custodians"][2] = json!(public.to_string());
    site.apply_settings().succeeds();

    let order = site.order(&["custodians"]);
    let shown = release(&site, &order, FIRST_SHARES, 1).run().stderr;
    assert_contains(&shown, &public.to_string());
    gather(&site, &order, FIRST_SHARES, [1, 3]);
    site.run(&order, &["--share", "1.age", "3.age", "--shares", "new-shares"]).succeeds();
    assert_eq!(fs::read_dir(site.fleet.path("new-shares")).unwrap().count(), 3);

    site.command(&["backup", "keys.backup"]).succeeds();
    let rehearse = |folder| {
        let mut command = site.at_desk(&[&["recover", "rehearse"], BACKUP].concat());
        command.arg("--share").args([2, 3].map(|number| share(&site, folder, number)));
        command.arg("--identity").args([2, 3].map(|number| site.custodian(number)));
        command
    };
    assert_contains(&rehearse(FIRST_SHARES).fails(), "belongs to recovery key");
    assert_contains(&rehearse("new-shares").fails(), "none of the private keys");
    write(&site.custodian(3), &*private);
    assert_contains(&rehearse("new-shares").succeeds(), "Opened 1 keys");
}
