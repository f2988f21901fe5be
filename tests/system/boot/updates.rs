//! Changes that work, and changes that must be undone.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use kesbox_harness::{Method, Minio, Run, Token};
use serde_json::json;

use super::damage::{STOPPED, flip_a_bit_in};
use super::{agent_answers, new_appliance};
use crate::rig::build::{IMAGE, image};
use crate::rig::{Hardware, Site, Vm, assert_contains, run_slowly, wait_long};

const AGENT_DROP_IN: &str = "usr/lib/systemd/system/kesbox.service.d/bad.conf";
const NEVER_REPORTS: &str = "[Service]\nUnsetEnvironment=NOTIFY_SOCKET\n";

pub(super) fn update(site: &Site, files: &Path) -> Command {
    site.update(&site.signed(site.pack_update(files)), files)
}

pub(super) fn try_out(site: &Site, files: &Path) {
    run_slowly(update(site, files).arg("--no-confirm")).success();
}

#[test]
#[ignore = "needs conda-forge"]
fn minio_keeps_its_objects_through_a_power_cut_bad_settings_and_updates() {
    let good = image(2, &[]).join("update");
    let is_killed = format!("{NEVER_REPORTS}TimeoutStartSec=45\n");
    let bad = image(3, &[(AGENT_DROP_IN, &is_killed)]).join("update");

    // The token is outside the guest, behind the vendor's library.
    let (mut vm, mut site) = new_appliance(Hardware::Virtio, &[]);
    site.put(
        "hsm/worker.env",
        "KESBOX_HSM_MODULE=/opt/vendor/libp11-kit.so.0\nLD_LIBRARY_PATH=/opt/vendor\n",
    );
    site.put("hsm/secrets/pin", Token::PIN);
    site.sheet["firewall"]["outbound"] = json!([{"to": Vm::HSM.0, "port": Vm::HSM.1}]);
    site.enrol_and_serve(&[]);
    assert_contains(&vm.sh("ls tokens/*/????????-*.object"), ".object");

    let mut minio = Minio::configured();
    minio.env("MINIO_KMS_KES_ENDPOINT", site.url()).env("MINIO_KMS_KES_CAPATH", site.pki.ca_file());
    minio
        .env("MINIO_KMS_KES_CERT_FILE", &site.operator.cert_file)
        .env("MINIO_KMS_KES_KEY_FILE", &site.operator.key_file);
    minio.env("MINIO_KMS_KES_KEY_NAME", "minio").start().make_bucket("data");
    minio.mc(&["encrypt", "set", "sse-s3", "local/data"]).succeeds();
    minio.mc(&["pipe", "local/data/object"]).run_with_input(b"precious").success();
    assert_contains(&minio.mc(&["stat", "local/data/object"]).succeeds(), "SSE-S3");
    minio.stop();
    let mut read_back = || {
        assert_eq!(minio.start().mc(&["cat", "local/data/object"]).succeeds(), "precious");
        minio.stop();
    };

    // The power fails during a trial, and the HSM does not come back with it.
    try_out(&site, &good);
    assert_contains(&vm.next_boot().headline, "image 2");
    assert_eq!(site.wait_until_ready()["on_trial"], json!({"update": 2}));
    // The previous image must read all that this one writes.
    site.push_policies(2);
    site.client().send(Method::POST, "/v1/key/rotate/minio", "").ok();
    let last_key = site.new_key("just-before-the-cut");
    vm.cut_power();
    vm.set_hsm_online(false);
    vm.power_on(&[]);
    let notice = vm.next_boot();
    assert_contains(&notice.headline, "image 1");
    assert_eq!(notice.code, None);
    let status = site.wait_for_status("the agent is up", |status| status["agent"] == "up");
    assert_eq!((&status["rolled_back"], &status["on_trial"]), (&json!(2), &json!(null)));
    vm.set_hsm_online(true);
    site.wait_until_ready();
    site.assert_decrypts("just-before-the-cut", &last_key);
    read_back();

    // An HSM that is down stops no update, and causes no reboot.
    vm.set_hsm_online(false);
    site.command(&["stop"]).succeeds();
    // This starts the agent again, without its old connection.
    run_slowly(&mut site.apply_settings()).success();
    site.wait_for_status("the agent is up", |status| status["agent"] == "up");
    run_slowly(&mut update(&site, &good)).success();
    assert_contains(&vm.next_boot().headline, "image 2");
    assert_eq!(site.status()["agent"], "up");
    vm.set_hsm_online(true);
    assert_eq!(site.wait_until_ready()["on_trial"], json!(null));
    read_back();
    assert_eq!(vm.boots(), 2);

    // This agent serves, but never tells systemd so, and is killed.
    try_out(&site, &bad);
    assert_contains(&vm.next_boot().headline, "image 3");
    let create = || site.client().try_send(Method::POST, "/v1/key/create/made-on-trial", "");
    wait_long("the bad image serves", || create().ok().filter(|reply| reply.status == 200));
    let made_on_trial = site.client().generate("made-on-trial", b"");
    assert_contains(&vm.next_boot().headline, "image 2");
    assert_eq!(site.wait_until_ready()["rolled_back"], 3);
    site.assert_decrypts("made-on-trial", &made_on_trial);
    read_back();

    let fates = ["update-rollback 2", "update-confirm 2", "update-rollback 3"];
    assert_eq!(site.fates_of_images(), fates);
    assert_contains(&update(&site, &IMAGE.join("update")).fails(), "not newer");
    settings_that_cut_someone_off(&mut site);
}

fn settings_that_cut_someone_off(site: &mut Site) {
    let sheet = site.sheet.clone();
    let try_briefly = |site: &mut Site| {
        site.sheet["confirm_within"] = json!("20s");
        let refusal = run_slowly(&mut site.apply_settings()).failure();
        site.sheet["firewall"] = sheet["firewall"].clone();
        site.wait_until_ready();
        refusal
    };
    let address = |ip| format!("[Match]\nType=ether\n[Network]\nAddress={ip}/24\n");

    site.sheet["firewall"]["operators"] = json!(["192.0.2.0/24"]);
    assert_contains(&try_briefly(site), "not confirmed in time");
    // A start waits ten timeouts for an HSM that does not answer.
    let timeout = site.config["hsm"]["timeout"].take();
    site.config["hsm"]["timeout"] = json!("3s");
    site.sheet["firewall"]["outbound"] = json!([]);
    assert_contains(&try_briefly(site), "the agent was not ready");
    site.config["hsm"]["timeout"] = timeout;
    site.put("network/10-lan.network", address("10.0.2.77"));
    assert_contains(&try_briefly(site), "not confirmed in time");

    site.sheet["confirm_within"] = sheet["confirm_within"].clone();
    site.put("network/10-lan.network", address("10.0.2.15"));
    site.sheet["firewall"]["clients"] = json!(["192.0.2.0/24"]);
    run_slowly(&mut site.apply_settings()).success();
    assert!(!agent_answers(site));
    site.sheet["firewall"] = sheet["firewall"].clone();
    run_slowly(&mut site.apply_settings()).success();
    assert!(agent_answers(site));
}

#[test]
fn an_image_that_hangs_or_is_damaged_gives_way_to_the_previous_one() {
    let timer = "usr/lib/systemd/system/kesbox-rollback.timer.d/soon.conf";
    let hangs = image(2, &[(AGENT_DROP_IN, NEVER_REPORTS), (timer, "[Timer]\nOnActiveSec=1min\n")]);
    let hangs = hangs.join("update");
    let (mut vm, site) = new_appliance(Hardware::Virtio, &[]);
    site.enrol_and_serve(&["--trial-token"]);
    let data_key = site.new_key("app");

    try_out(&site, &hangs);
    vm.wait_for_text(Vm::BOOT);
    assert_contains(&vm.next_boot().headline, "image 1");
    assert_eq!(site.wait_until_ready()["rolled_back"], 2);
    // It was the timer, and not control.
    assert!(!site.command(&["logs", "-n", "100000"]).succeeds().contains("does not work"));
    assert!(!vm.console().contains(STOPPED));

    let root = root_in(&hangs);
    Command::new("gunzip").arg(&root).succeeds();
    flip_a_bit_in(&root.with_extension(""));
    run_slowly(Command::new("gzip").arg("--fast").arg(root.with_extension(""))).success();
    try_out(&site, &hangs);
    vm.wait_for_text(STOPPED);
    assert_contains(&vm.next_boot().headline, "image 1");
    site.wait_until_ready();
    site.assert_decrypts("app", &data_key);
    assert_eq!(site.fates_of_images(), ["update-rollback 2"; 2]);
}

pub(super) fn root_in(update: &Path) -> PathBuf {
    let mut files = fs::read_dir(update).unwrap().map(|entry| entry.unwrap().path());
    files.find(|path| path.to_str().unwrap().contains(".root.")).unwrap()
}
