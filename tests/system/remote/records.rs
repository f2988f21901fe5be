//! The journal and the audit log.

use std::fs;

use kesbox_harness::{Rsyslog, Run, eventually};
use serde_json::json;

use crate::appliance::enrolled;
use crate::rig::build::write;
use crate::rig::{Container, Site, assert_contains};

#[test]
fn only_operators_read_the_journal_and_the_audit_log() {
    let mut appliance = Container::appliance();
    let mut site = Site::for_container(appliance.notice());
    assert_contains(&site.command(&["logs"]).fails(), "not enrolled");
    site.enrol_and_serve(&["--trial-token"]);
    let stranger = site.pki.client().api_key();
    for command in [&["logs"][..], &["audit-export"], &["backup", "stolen"], &["stop"]] {
        let refusal = site.command(command).env("MINIO_KES_API_KEY", &stranger).fails();
        assert_contains(&refusal, "not among the operators");
    }
    assert!(!site.fleet.path("stolen").exists());

    let logs = |flags: &[&str]| site.command(&["logs"]).args(flags).succeeds();
    assert_contains(&logs(&["--unit", "kesbox-control", "--since", "1h"]), "confirms settings 1");
    assert!(!logs(&["--unit", "kesbox"]).contains("confirms settings"));
    assert_eq!(logs(&["--lines", "3"]).lines().count(), 3);
    assert_eq!(logs(&["--since", "2999-01-01"]), "");

    write(&site.fleet.path("audit.pem"), site.command(&["audit-key"]).succeeds());
    let export = |file| site.command(&["audit-export", "--cursor", "cursor", "--output", file]);
    site.new_key("first");
    export("1.zst").succeeds();
    site.new_key("second");
    assert_contains(&export("1.zst").fails(), "exists");
    export("2.zst").succeeds();
    site.at_desk(&["audit", "verify", "--public-key", "audit.pem", "1.zst", "2.zst"]).succeeds();
    let later = site.at_desk(&["audit", "show", "--changes", "2.zst"]).succeeds();
    assert!(later.contains("second") && !later.contains("first"), "{later}");

    // Two signers let it drop the changes that those exports hold.
    let exports = ["--public-key", "audit.pem", "--export", "1.zst", "2.zst"];
    let order = site.order(&[&["archive-audit-log"][..], &exports].concat());
    let check = || site.command(&["order", "check", order.file.to_str().unwrap()]);
    assert_contains(&check().fails(), "your own copy of the exports");
    check().args(exports).succeeds();
    assert_contains(&site.run(&order, &[]).succeeds(), "Removed");
    export("3.zst").succeeds();
    site.at_desk(&["audit", "verify", "--public-key", "audit.pem", "1.zst", "2.zst", "3.zst"])
        .succeeds();
    site.command(&["audit-export", "--output", "rest.zst"]).succeeds();
    let rest = site.at_desk(&["audit", "show", "--changes", "rest.zst"]).succeeds();
    assert!(rest.contains("order done") && !rest.contains("init begun"), "{rest}");

    // Locked, it gives the console's reader the journal and nothing else.
    fs::remove_file(appliance.path("state/appliance/settings.json")).unwrap();
    appliance.power_cycle();
    site.notice = appliance.notice();
    assert_contains(&site.command(&["logs", "-u", "kesbox-control"]).succeeds(), "stays locked");
    assert_contains(&site.command(&["backup", "stolen"]).fails(), "is locked");
    assert_contains(&site.command(&["status"]).fails(), "is locked");
}

#[test]
fn bundles_are_audited_and_a_damaged_log_takes_an_order() {
    let (appliance, mut site) = enrolled();
    let good = site.pack_settings();
    let good = site.signed(good);
    site.apply(&good).succeeds();
    let records = site.records_of(&good);
    assert_eq!(records[0]["action"], "settings");
    assert_eq!(records[0]["identity"], site.operator.identity);
    assert_eq!(records[1]["outcome"], "done");

    let config = site.config.clone();
    site.config["keystore"]["sqlite"]["path"] = json!("/var/lib/kesbox/agent/misspelt.db");
    let bad = site.pack_settings();
    let bad = site.signed(bad);
    site.apply(&bad).fails();
    assert_contains(site.records_of(&bad)[1]["error"].as_str().unwrap(), "undone");
    site.config = config;

    // A container has no slot to write to.
    let files = site.fleet.path("update");
    for name in ["kesbox_2.efi", "kesbox_2.root.aa.raw.gz", "kesbox_2.verity.bb.raw.gz"] {
        write(&files.join(name), name);
    }
    let update = site.signed(site.pack_update(&files));
    site.update(&update, &files).fails();
    let records = site.records_of(&update);
    assert_eq!(
        (&records[0]["action"], &records[1]["outcome"]),
        (&json!("update"), &json!("failed"))
    );
    assert_eq!(site.status()["rolled_back"], json!(null));

    site.command(&["audit-export", "-o", "before.zst"]).succeeds();
    let logged = ["audit", "bundle", &good.digest, "before.zst", "-o", "logged.tar.gz"];
    assert_contains(&site.at_desk(&logged).succeeds(), "as secondary");
    assert_eq!(fs::read(site.fleet.path("logged.tar.gz")).unwrap(), fs::read(&good.file).unwrap());

    site.wait_until_ready();
    let data_key = site.new_key("app");
    site.command(&["status"]).succeeds();
    site.command(&["stop"]).succeeds();
    assert_contains(&site.command(&["status", "--json"]).fails(), "does not serve keys");
    let head = fs::read(appliance.path("state/agent/audit/changes.head")).unwrap();
    fs::remove_file(appliance.path("state/agent/audit/changes.head")).unwrap();
    assert_contains(&site.apply_settings().fails(), "cannot be audited");
    site.command(&["audit-export", "-o", "damaged.zst"]).fails();
    assert!(!site.fleet.path("damaged.zst").exists());
    let order = site.order(&["new-audit-log"]);
    assert_contains(&site.run(&order, &[]).succeeds(), "audit-until-");
    assert_eq!(site.records_of(&order)[1]["outcome"], "done");
    eventually("the agent serves again", || site.status()["agent"] == "ready");
    site.assert_decrypts("app", &data_key);

    // The damaged log can still be had, and nothing else comes with it.
    site.command(&["audit-files", "logs.tar"]).succeeds();
    let unpacked = site.fleet.path("unpacked");
    tar::Archive::new(fs::File::open(site.fleet.path("logs.tar")).unwrap())
        .unpack(&unpacked)
        .unwrap();
    let mut folders = Vec::from_iter(fs::read_dir(&unpacked).unwrap().map(|it| it.unwrap().path()));
    folders.sort();
    let [_, old] = &folders[..] else { panic!("{folders:?}") };
    fs::write(old.join("changes.head"), head).unwrap();
    let shown = site.at_desk(&["audit", "show", "--changes", old.to_str().unwrap()]).succeeds();
    assert_contains(&shown, "key-create");
}

#[test]
fn the_audit_log_goes_to_rsyslog() {
    let mut appliance = Container::appliance();
    let mut site = Site::for_container(appliance.notice());
    let mut receiver = Rsyslog::configured(&site.pki);
    let mut syslog = receiver.start().settings(&site.pki);
    for (setting, file) in [("ca", "siem.crt"), ("cert", "own.crt"), ("key", "secrets/own.key")] {
        site.put(file, fs::read(syslog[setting].as_str().unwrap()).unwrap());
        syslog[setting] = json!(file);
    }
    site.config["audit"]["syslog"] = syslog;
    site.enrol_and_serve(&["--trial-token"]);
    site.new_key("shipped");
    eventually("the record arrives", || {
        receiver.received().iter().any(|(_, record)| record.contains("/v1/key/generate/shipped"))
    });
}
