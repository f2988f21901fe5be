//! The appliance's own root in a container: all of its logic but the disk, the TPM and the boot.

use std::fs;
use std::net::TcpStream;

use kesbox_harness::{Daemon, Fleet, Run, Token, eventually};
use kesbox_keystore::recovery::Custodian;
use serde_json::json;

use crate::rig::build::{IMAGE, write};
use crate::rig::{Container, Site, assert_contains};

pub fn enrolled() -> (Container, Site) {
    let mut appliance = Container::appliance();
    let site = Site::for_container(appliance.notice());
    site.enrol_and_serve(&["--trial-token"]);
    (appliance, site)
}

#[test]
fn enrolment_takes_the_console_and_then_closes_for_good() {
    let mut appliance = Container::appliance();
    let mut site = Site::for_container(appliance.notice());
    let settings = site.pack_same_version();
    let enrol = || site.enrol_with(&settings, &["--trial-token"]);
    let mut unaware = site.fleet.command(&["bundle", "sign", "--digest", &settings.digest]);
    unaware.arg(&settings.file);
    let refusal = site.fleet.primary.equip(unaware).run();
    assert_contains(&refusal.stdout, "only one secondary signer");
    assert_contains(&refusal.failure(), "--accept-risks");
    assert_contains(&enrol().fails(), "not signed");
    site.fleet.sign(&site.fleet.primary, &settings).succeeds();
    assert_contains(&enrol().fails(), "secondary");
    site.fleet.sign(&site.fleet.secondary, &settings).succeeds();
    assert!(TcpStream::connect("127.0.0.1:7373").is_err());
    assert_contains(&enrol().env_remove("KESBOX_CODE").fails(), "one-time code");
    assert_contains(&enrol().env("KESBOX_CODE", "0".repeat(20)).fails(), "one-time code");
    assert_contains(
        &enrol().env("KESBOX_FINGERPRINT", "0".repeat(32)).fails(),
        "does not have the fingerprint",
    );
    let stranger = site.pki.client().api_key();
    assert_contains(
        &enrol().env("MINIO_KES_API_KEY", &stranger).fails(),
        "not among the `operators`",
    );
    assert_contains(&site.enrol(&[]).fails(), "either hsm/secrets/pin or --trial-token");

    // Mistakes leave it open for another try.
    let good = site.config.clone();
    site.config["keystore"]["sqlite"]["path"] = json!("/tmp/keys.db");
    assert_contains(&site.enrol(&["--trial-token"]).fails(), "nothing else survives a reboot");
    site.config = good.clone();
    site.config["hsm"]["key"] = json!("pkcs11:token=misspelt;object=wrap-1");
    assert_contains(&site.enrol(&["--trial-token"]).fails(), "misspelt");
    site.config = good;

    site.enrol_with(&settings, &["--trial-token"]).succeeds();
    site.push_policies(1);
    assert_eq!(site.fleet.path("recovery-shares").read_dir().unwrap().count(), 3);
    let data_key = site.new_key("app");

    // The signers find every attempt in the log, and can tell theirs by its digest.
    let mut log = site.changes(&[]);
    log.retain(|record| record["action"] == "settings");
    let outcomes = Vec::from_iter(log.iter().filter_map(|record| record["outcome"].as_str()));
    assert_eq!(outcomes, ["failed", "failed", "done"]);
    assert_eq!(log[4]["policy_bundle_sha256"], settings.digest);
    assert_eq!(log[4]["identity"], site.operator.identity);
    assert_eq!(log[4]["details"]["enrolment"]["store"], "create");

    assert_contains(&site.enrol(&["--trial-token"]).fails(), "only signed bundles");
    assert_contains(
        &site.command(&["status"]).env("MINIO_KES_API_KEY", stranger).fails(),
        "not among the operators",
    );

    appliance.power_cycle();
    let notice = appliance.notice();
    assert_eq!((notice.code, notice.fingerprint), (None, site.notice.fingerprint.clone()));
    assert_eq!(site.wait_until_ready()["failed_units"], json!([]));
    site.assert_decrypts("app", &data_key);

    fs::remove_file(appliance.path("state/appliance/settings.json")).unwrap();
    appliance.power_cycle();
    site.notice = appliance.notice();
    let refusal = site.enrol_with(&settings, &["--trial-token"]).fails();
    assert_contains(&refusal, "locked: the settings are missing");
}

#[test]
fn a_secret_that_its_owner_sealed_is_of_no_use_under_other_signers() {
    let mut appliance = Container::appliance();
    let site = Site::for_container(appliance.notice());
    let sealing_key = site.status()["sealing_key"].as_str().unwrap().to_owned();
    let (plain, sealed) = ("settings/secrets/server.key", "settings/secrets/server.key.age");
    let mut seal = site.command(&["seal", plain, "--as", "secrets/server.key", "-o", sealed]);
    seal.args(["--seal-to", &sealing_key, "--trust"]).arg(site.fleet.trust_file()).succeeds();
    site.remove("secrets/server.key");

    let alone = Site::for_container(site.notice.clone());
    alone.remove("secrets/server.key");
    alone.put("secrets/server.key.age", fs::read(site.fleet.path(sealed)).unwrap());
    assert_contains(&alone.enrol(&["--trial-token"]).fails(), "sealed for other signers");
    site.enrol_and_serve(&["--trial-token"]);
}

#[test]
fn a_store_that_an_attempt_left_behind_is_taken_only_with_the_signed_custodians() {
    let mut appliance = Container::appliance();
    let mut site = Site::for_container(appliance.notice());
    let unenrolled = fs::read(appliance.path("state/appliance/settings.json")).unwrap();
    site.enrol(&["--trial-token"]).succeeds();

    // As if the power had failed just before the settings were kept.
    write(&appliance.path("state/appliance/settings.json"), unenrolled);
    site.notice = appliance.restart_control();
    site.wait_for_status("the gateway answers", |_| true);
    let first = site.sheet["recovery"]["custodians"][0].take();
    site.sheet["recovery"]["custodians"][0] = json!(Custodian::generate().1.to_string());
    assert_contains(&site.enrol(&["--trial-token"]).fails(), "--join");
    assert_contains(&site.enrol(&["--trial-token", "--empty"]).fails(), "left a store");
    assert_contains(&site.enrol(&["--trial-token", "--join"]).fails(), first.as_str().unwrap());
    assert!(TcpStream::connect("127.0.0.1:7373").is_err());

    site.sheet["recovery"]["custodians"][0] = first;
    site.enrol_and_serve(&["--trial-token", "--join"]);
    site.new_key("app");
}

#[test]
fn settings_need_two_signatures_this_fleet_and_a_higher_version() {
    let (_appliance, mut site) = enrolled();
    let server = site.pki.server();
    site.use_certificate(&server);
    let second = site.pack_settings();
    assert_contains(&site.apply(&second).fails(), "not signed");
    site.fleet.sign(&site.fleet.primary, &second).succeeds();
    assert_contains(&site.apply(&second).fails(), "secondary");
    let strangers = Fleet::create();
    let forged = site.pack_settings();
    strangers.sign(&strangers.primary, &forged).succeeds();
    strangers.sign(&strangers.secondary, &forged).succeeds();
    assert_contains(&site.apply(&forged).fails(), "signature");
    let policies = site.fleet.signed(&Fleet::manifest(9, "disabled"), json!({}));
    assert_contains(&site.apply(&policies).fails(), "kind");
    site.sheet["fleet"] = json!("staging");
    assert_contains(&site.apply_settings().fails(), "staging");
    site.sheet["fleet"] = json!(Fleet::NAME);
    let bundles = site.config["bundles"].clone();
    for other in [json!(null), json!({"fleet": "staging", "trust": "trust.json"})] {
        site.config["bundles"] = other;
        assert_contains(&site.apply_settings().fails(), "set `bundles`, with `fleet: prod`");
    }
    site.config["bundles"] = bundles;
    let version = std::mem::replace(&mut site.sheet["version"], json!(200_000_000_000_000_u64));
    assert_contains(&site.apply_settings().fails(), "rises too far");
    site.sheet["version"] = version;
    assert_eq!(site.status()["settings"]["version"], 1);

    site.fleet.sign(&site.fleet.secondary, &second).succeeds();
    site.apply(&second).succeeds();
    assert_eq!(site.status()["settings"]["digest"], second.digest);
    assert_eq!(served_certificate(&site), server.chain()[0].to_vec());
    assert_contains(&site.apply(&second).fails(), "not newer");

    // Whoever changes something else needs none of the secrets.
    site.remove("secrets/server.key");
    site.apply_settings().succeeds();
    site.client().create_key("app");
    assert_contains(&site.apply(&second).fails(), "not newer");
}

#[test]
fn no_agent_runs_on_into_other_settings_and_a_fault_in_disk_recovery_shows() {
    let (appliance, mut site) = enrolled();
    let note_certificate =
        b"[Service]\nExecStopPost=/usr/bin/kesbox identity of /etc/kesbox/server.crt";
    let mut edit = appliance.command(&["systemctl", "edit", "--runtime", "--stdin", "kesbox"]);
    edit.run_with_input(note_certificate).success();
    let [first, second] = [(); 2].map(|()| site.pki.server());
    for server in [&first, &second] {
        site.use_certificate(server);
        site.apply_settings().succeeds();
    }
    let journal = || appliance.command(&["journalctl", "--output=cat"]).succeeds();
    eventually("the agent has stopped under the first", || journal().contains(&first.identity));
    assert!(!journal().contains(&second.identity));

    // The key is due to be replaced, and the boot partition takes no new shares.
    let shares = fs::read(appliance.path("boot/kesbox-recovery.json")).unwrap();
    write(&appliance.path("boot/kesbox-recovery.used"), "");
    fs::create_dir(appliance.path("boot/kesbox-recovery.room")).unwrap();
    assert!(site.status()["disk_recovery_fault"].is_null());
    appliance.command(&["systemctl", "restart", "kesbox-control"]).succeeds();
    site.wait_for_status("the fault shows", |status| status["disk_recovery_fault"].is_string());
    assert_eq!(fs::read(appliance.path("boot/kesbox-recovery.json")).unwrap(), shares);
    assert!(appliance.path("state/appliance/disk-recovery.json").exists());
}

fn served_certificate(site: &Site) -> Vec<u8> {
    let tls = site.pki.client_tls(Some(&site.operator), &rustls::version::TLS13);
    let mut connection =
        rustls::ClientConnection::new(tls.into(), "localhost".try_into().unwrap()).unwrap();
    connection.complete_io(&mut TcpStream::connect("127.0.0.1:7373").unwrap()).unwrap();
    connection.peer_certificates().unwrap()[0].to_vec()
}

#[test]
fn signers_rotate_through_settings() {
    let (_appliance, mut site) = enrolled();
    let trust_file = site.fleet.trust_file();
    let old_trust = fs::read(&trust_file).unwrap();
    let signed_with_the_old_key = |site: &Site, bundle| {
        let new_trust = fs::read(&trust_file).unwrap();
        write(&trust_file, &old_trust);
        let bundle = site.signed(bundle);
        write(&trust_file, new_trust);
        bundle
    };

    site.fleet.rotate(&site.fleet.primary).succeeds();
    assert_contains(&site.apply_settings().fails(), "v2");
    let both_keys = site.pack_settings();
    site.apply(&signed_with_the_old_key(&site, both_keys)).succeeds();

    site.sheet["version"] = json!(100);
    let late = site.pack_settings();
    let late = signed_with_the_old_key(&site, late);
    site.sheet["version"] = json!(10);
    site.fleet.resign(&site.fleet.primary).succeeds();
    site.push_policies(2);
    site.fleet.retire(&site.fleet.primary).succeeds();
    site.apply_settings().succeeds();
    assert_contains(&site.apply(&late).fails(), "v1");

    // A trust file under which nobody could sign again is refused.
    let (in_force, other) = (fs::read(&trust_file).unwrap(), Fleet::create());
    fs::copy(other.trust_file(), &trust_file).unwrap();
    let lockout = site.pack_settings();
    write(&trust_file, in_force);
    assert_contains(&site.apply(&site.signed(lockout)).fails(), "does not accept the bundle");
}

#[test]
fn settings_that_cut_off_the_operator_or_the_agent_are_undone() {
    let (mut appliance, mut site) = enrolled();
    let (sheet, config) = (site.sheet.clone(), site.config.clone());
    site.sheet["confirm_within"] = json!("10s");
    site.sheet["operators"] = json!([site.pki.client().identity]);
    assert_contains(&site.apply_settings().fails(), "not confirmed in time");

    site.sheet["operators"] = sheet["operators"].clone();
    site.put("hsm/secrets/pin", Token::PIN);
    assert_contains(&site.apply_settings().fails(), "the agent was not ready");
    site.remove("hsm/secrets/pin");

    site.config["keystore"]["sqlite"]["path"] = json!("/var/lib/kesbox/agent/misspelt.db");
    assert_contains(&site.apply_settings().fails(), "misspelt.db");
    site.config = config;
    assert_eq!(site.wait_until_ready()["settings"]["version"], 1);

    // So does a power cut.
    let successor = site.pki.client();
    site.sheet["confirm_within"] = json!("1h");
    site.sheet["operators"] = json!([successor.identity]);
    let waiting = Daemon::start(&mut site.apply_settings());
    let status = || site.command(&["status"]).env("MINIO_KES_API_KEY", successor.api_key()).run();
    eventually("the settings are on trial", || status().stdout.contains("On trial"));
    drop(waiting);
    appliance.power_cycle();
    assert_eq!(site.wait_until_ready()["settings"]["version"], 1);
}

#[test]
fn updates_are_refused_unless_signed_newer_and_whole() {
    let (_appliance, site) = enrolled();
    let running = IMAGE.join("update");
    assert_contains(
        &site.update(&site.signed(site.pack_update(&running)), &running).fails(),
        "not newer",
    );

    let files = site.fleet.path("update");
    for name in ["kesbox_2.efi", "kesbox_2.root.aa.raw.gz", "kesbox_2.verity.bb.raw.gz"] {
        write(&files.join(name), name);
    }
    let bundle = site.pack_update(&files);
    assert_contains(&site.update(&bundle, &files).fails(), "not signed");
    let bundle = site.signed(bundle);
    write(&files.join("kesbox_2.root.aa.raw.gz"), "another root");
    assert_contains(&site.update(&bundle, &files).fails(), "not the file that was signed");
}
