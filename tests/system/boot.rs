//! The whole appliance in QEMU. A boot takes a minute or more, so each test checks a great deal.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Duration;

use kesbox_harness::{DataKey, Method, Minio, Run, Token, b64, eventually};
use serde_json::json;

use crate::rig::build::{IMAGE, image};
use crate::rig::{Site, Vm, assert_contains, run_slowly, wait_long};

fn new_appliance(smbios: &[&str]) -> (Vm, Site) {
    let mut vm = Vm::create(&IMAGE);
    vm.power_on(smbios);
    let site = Site::new(vm.next_boot(), vm.agent.address(), vm.gateway.address());
    (vm, site)
}

fn new_key(site: &Site, name: &str) -> DataKey {
    site.client().create_key(name);
    site.client().generate(name, b"")
}

#[track_caller]
fn assert_opens(site: &Site, name: &str, data_key: &DataKey) {
    assert_eq!(
        site.client().decrypt(name, &data_key.ciphertext, b"").bytes("plaintext"),
        data_key.plaintext
    );
}

fn agent_answers(site: &Site) -> bool {
    site.client().request(Method::GET, "/version").timeout(Duration::from_secs(15)).send().is_ok()
}

/// Credentials that define a unit and pull it into the boot. Its program would print the marker.
fn unit_from_the_firmware() -> [String; 2] {
    let credential =
        |name, text| format!("io.systemd.credential.binary:systemd.{name}={}", b64(text));
    [
        credential(
            "extra-unit.injected.service",
            "[Service]\nExecStart=kesbox injected-code-ran\nStandardOutput=tty\n",
        ),
        credential("unit-dropin.sysinit.target", "[Unit]\nWants=injected.service\n"),
    ]
}

#[test]
fn a_new_appliance_enrols_and_serves_a_data_key() {
    let (vm, site) = new_appliance(&unit_from_the_firmware().each_ref().map(String::as_str));
    assert_contains(&site.notice.headline, "image 1: waiting for");
    assert!(!agent_answers(&site));
    let network =
        format!("[Match]\nType=ether\n[Network]\nAddress=10.0.2.15/24\nNTP={}\n", Vm::HSM.0);
    site.put("network/10-lan.network", network);
    site.enrol_and_serve(&["--trial-token"]);
    eventually("it asks for the time", || vm.has_sent_to_port(123));
    assert_opens(&site, "app", &new_key(&site, "app"));
    assert_eq!(site.status()["failed_units"], json!([]));
    assert_contains(&site.enrol(&["--trial-token"]).fails(), "only signed bundles");
    assert!(!vm.console().contains("injected"));
}

#[test]
fn minio_keeps_its_objects_through_a_power_cut_bad_settings_and_updates() {
    let never_reports = "[Service]\nUnsetEnvironment=NOTIFY_SOCKET\nTimeoutStartSec=45\n";
    let good = image(2, &[]).join("update");
    let bad = image(3, &[("usr/lib/systemd/system/kesbox.service.d/bad.conf", never_reports)])
        .join("update");

    // The token is outside the guest, behind the vendor's library.
    let (mut vm, mut site) = new_appliance(&[]);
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

    let last_key = new_key(&site, "just-before-the-cut");
    vm.cut_power();
    vm.power_on(&[]);
    assert_eq!(vm.next_boot().code, None);
    site.wait_until_ready();
    assert_opens(&site, "just-before-the-cut", &last_key);
    read_back();

    // An HSM that is down stops neither a boot nor an update.
    vm.set_hsm_online(false);
    site.command(&["reboot"]).succeeds();
    vm.next_boot();
    site.wait_for_status("the agent is up", |status| status["agent"] == "up");
    run_slowly(&mut site.update(&site.signed(site.pack_update(&good)), &good)).success();
    assert_contains(&vm.next_boot().headline, "image 2");
    vm.set_hsm_online(true);
    assert_eq!(site.wait_until_ready()["on_trial"], json!(null));
    read_back();

    // This agent serves, but never tells systemd so, and is killed.
    site.push_policies(2);
    run_slowly(site.update(&site.signed(site.pack_update(&bad)), &bad).arg("--no-confirm"))
        .success();
    assert_contains(&vm.next_boot().headline, "image 3");
    let create = || site.client().try_send(Method::POST, "/v1/key/create/made-on-trial", "");
    wait_long("the bad image serves", || create().ok().filter(|reply| reply.status == 200));
    let made_on_trial = site.client().generate("made-on-trial", b"");
    assert_contains(&vm.next_boot().headline, "image 2");
    assert_eq!(site.wait_until_ready()["rolled_back"], 3);
    assert_opens(&site, "made-on-trial", &made_on_trial);
    read_back();

    let first = IMAGE.join("update");
    assert_contains(
        &site.update(&site.signed(site.pack_update(&first)), &first).fails(),
        "not newer",
    );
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
fn a_changed_machine_stays_locked_until_the_custodians_open_it() {
    let (mut vm, mut site) = new_appliance(&[]);
    site.enrol_and_serve(&["--trial-token"]);
    let data_key = new_key(&site, "app");
    let enrolled = site.notice.clone();
    vm.cut_power();

    // The firmware can lengthen the command line, even under Secure Boot.
    let [unit, drop_in] = unit_from_the_firmware();
    vm.power_on(&[
        "io.systemd.stub.kernel-cmdline-extra=systemd.import_credentials=yes",
        &unit,
        &drop_in,
    ]);
    assert_contains(&vm.next_boot().headline, "LOCKED");
    assert!(!vm.console().contains("injected"));
    vm.cut_power();

    vm.replace_tpm();
    vm.power_on(&[]);
    site.notice = vm.next_boot();
    assert_contains(&site.notice.headline, "LOCKED: the TPM does not open the state");
    site.wait_for_status("the gateway answers", |_| true);
    assert!(!agent_answers(&site));
    assert_contains(&site.enrol(&["--trial-token"]).fails(), "locked");

    let used = disk_shares(&site, "used");
    let unlock = |custodians: &[u8]| {
        let mut unlock = site.command(&["unlock"]);
        for &number in custodians {
            unlock
                .arg("--share")
                .arg(&used[usize::from(number) - 1])
                .arg("--identity")
                .arg(site.custodian(number));
        }
        run_slowly(&mut unlock)
    };
    assert_contains(&unlock(&[2]).failure(), "2 different shares are needed");
    unlock(&[1, 3]).success();

    site.notice = vm.next_boot();
    assert_eq!(site.notice.fingerprint, enrolled.fingerprint);
    site.wait_until_ready();
    assert_opens(&site, "app", &data_key);
    assert_ne!(disk_shares(&site, "renewed")[0].file_name(), used[0].file_name());
}

fn disk_shares(site: &Site, folder: &str) -> Vec<std::path::PathBuf> {
    site.command(&["shares", "--disk", "--out", folder]).succeeds();
    let entries = site.fleet.path(folder).read_dir().unwrap();
    let mut shares: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
    shares.sort();
    shares
}

#[test]
fn a_foreign_signature_or_a_flipped_bit_stops_the_boot() {
    let mut vm = Vm::create(&IMAGE);
    vm.sh("openssl req -x509 -newkey rsa:2048 -noenc -subj /CN=other -keyout other.key -out other.crt");
    vm.trust("other.crt");
    vm.power_on(&[]);
    vm.wait_for_text("Access Denied");
    vm.cut_power();

    vm.trust("secure-boot.crt");
    flip_a_bit_in(&vm.path("disk.raw"), b"Description=kesbox appliance control");
    vm.power_on(&[]);
    vm.wait_for_text("is corrupted");
    vm.wait_for_text("BdsDxe: starting");
    assert!(!vm.console().contains("kesbox image"));
}

fn flip_a_bit_in(disk: &Path, text: &[u8]) {
    let offset = memchr::memmem::find(&fs::read(IMAGE.join("disk.raw")).unwrap(), text).unwrap();
    File::options()
        .write(true)
        .open(disk)
        .unwrap()
        .write_all_at(&[text[0] ^ 1], offset as u64)
        .unwrap();
}

#[test]
fn a_build_from_nothing_gives_the_same_root_hash() {
    let first = fs::read_to_string(IMAGE.join("root-hash")).unwrap();
    fs::remove_dir_all(std::env::home_dir().unwrap().join(".cache/kesbox/image/installed"))
        .unwrap();
    assert_eq!(first.trim().len(), 64);
    assert_eq!(fs::read_to_string(image(1, &[]).join("root-hash")).unwrap(), first);
}
