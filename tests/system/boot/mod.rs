//! The whole appliance in QEMU. A boot takes a minute or more, so each test checks a great deal.

mod damage;
mod other_images;
mod updates;

use std::fs;
use std::time::Duration;

use jiff::Timestamp;
use kesbox_harness::{Method, Run, b64};
use serde_json::json;

use crate::rig::build::{IMAGE, image};
use crate::rig::{Hardware, Site, Vm, assert_contains, ntp};

fn new_appliance(hardware: Hardware, smbios: &[&str]) -> (Vm, Site) {
    let mut vm = Vm::create(&IMAGE, hardware);
    vm.power_on(smbios);
    let site = Site::new(vm.next_boot(), vm.agent.address(), vm.gateway.address());
    (vm, site)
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
    let smbios = unit_from_the_firmware();
    let (vm, site) = new_appliance(Hardware::Server, &smbios.each_ref().map(String::as_str));
    assert_contains(&site.notice.headline, "image 1: waiting for");
    assert!(!agent_answers(&site));
    site.put("network/10-time.network", ntp::NETWORK);
    site.enrol_and_serve(&["--trial-token"]);
    site.assert_decrypts("app", &site.new_key("app"));

    let status = site.wait_for_status("it has the time", |now| now["time_synchronised"] == true);
    let time: Timestamp = status["time"].as_str().unwrap().parse().unwrap();
    assert!(time > Timestamp::now() + ntp::AHEAD / 2, "{time}");
    assert_eq!(status["failed_units"], json!([]));
    assert_eq!(status["disk_binding_fault"], json!(null));
    assert_contains(&site.enrol(&["--trial-token"]).fails(), "only signed bundles");
    assert!(!vm.console().contains("injected"));
}

#[test]
fn a_build_from_nothing_gives_the_same_root_hash() {
    let root_hash = || fs::read_to_string(image(1, &[]).join("root-hash")).unwrap();
    let first = root_hash();
    fs::remove_dir_all(std::env::home_dir().unwrap().join(".cache/kesbox/image/installed"))
        .unwrap();
    assert_eq!(first.trim().len(), 64);
    assert_eq!(root_hash(), first);
}
