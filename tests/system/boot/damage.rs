//! A machine or a disk that is no longer as it was.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use kesbox_harness::{Outcome, Run};

use super::updates::root_in;
use super::{agent_answers, new_appliance, unit_from_the_firmware};
use crate::rig::build::IMAGE;
use crate::rig::{Hardware, Site, Vm, assert_contains, run_slowly};

pub(super) const STOPPED: &str = "kesbox cannot boot this image";
pub(super) const LOCKED: &str = "LOCKED: the TPM does not open the state";
const ANOTHER_KEY: &str =
    "openssl req -x509 -newkey rsa:2048 -noenc -subj /CN=other -keyout other.key -out other.crt";

#[test]
fn a_changed_machine_stays_locked_until_the_custodians_open_it() {
    let (mut vm, mut site) = new_appliance(Hardware::Virtio, &[]);
    site.enrol_and_serve(&["--trial-token"]);
    let (data_key, settings) = (site.new_key("app"), site.pack_settings());
    let (enrolled, settings) = (site.notice.clone(), site.signed(settings));
    let reopens = |vm: &mut Vm, site: &mut Site| {
        site.notice = vm.next_boot();
        assert_eq!(site.notice.fingerprint, enrolled.fingerprint);
        site.wait_until_ready();
        site.assert_decrypts("app", &data_key);
    };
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
    let used = boot_locked(&mut vm, &mut site, "used");
    assert!(!agent_answers(&site));
    assert_contains(&site.enrol_with(&settings, &["--trial-token"]).fails(), "locked");
    assert_contains(&unlock(&site, &used, &[2]).failure(), "2 different shares are needed");
    unlock(&site, &used, &[1, 3]).success();
    reopens(&mut vm, &mut site);
    vm.cut_power();

    // A firmware update brings another Secure Boot key. The TPM is the same.
    vm.sh(ANOTHER_KEY);
    vm.trust(&["secure-boot.crt", "other.crt"]);
    let renewed = boot_locked(&mut vm, &mut site, "renewed");
    assert_contains(&unlock(&site, &used, &[1, 3]).failure(), "belongs to recovery key");
    unlock(&site, &renewed, &[2, 3]).success();
    reopens(&mut vm, &mut site);
}

/// Returns the shares of the disk's key, which it saves in `folder`.
pub(super) fn boot_locked(vm: &mut Vm, site: &mut Site, folder: &str) -> Vec<PathBuf> {
    vm.power_on(&[]);
    site.notice = vm.next_boot();
    assert_contains(&site.notice.headline, LOCKED);
    site.wait_for_status("the gateway answers", |_| true);
    site.command(&["shares", "--disk", "--out", folder]).succeeds();
    let entries = site.fleet.path(folder).read_dir().unwrap();
    let mut shares: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
    shares.sort();
    shares
}

pub(super) fn unlock(site: &Site, shares: &[PathBuf], custodians: &[u8]) -> Outcome {
    let mut unlock = site.command(&["unlock"]);
    for &number in custodians {
        unlock.arg("--share").arg(&shares[usize::from(number) - 1]);
        unlock.arg("--identity").arg(site.custodian(number));
    }
    run_slowly(&mut unlock)
}

#[test]
fn a_foreign_signature_or_a_flipped_bit_stops_the_boot_and_loses_no_key() {
    let (mut vm, site) = new_appliance(Hardware::OlderServer, &[]);
    site.enrol_and_serve(&["--trial-token"]);
    let data_key = site.new_key("app");
    vm.cut_power();

    vm.sh(ANOTHER_KEY);
    vm.trust(&["other.crt"]);
    vm.power_on(&[]);
    vm.wait_for_text("Access Denied");
    vm.cut_power();

    vm.trust(&["secure-boot.crt"]);
    flip_a_bit_in(&vm.path("disk.raw"));
    vm.power_on(&[]);
    vm.wait_for_text("is corrupted");
    vm.wait_for_text(STOPPED);
    // Nothing announces a reboot that does not come. One on trial takes a few seconds.
    std::thread::sleep(Duration::from_secs(30));
    assert_eq!(vm.boots(), 1);
    assert!(!vm.console().contains("kesbox image") && !vm.console().contains("reboot:"));
    vm.cut_power();

    // The manual's way back: the same root, written over its partition.
    fs::copy(root_in(&IMAGE.join("update")), vm.path("root.raw.gz")).unwrap();
    vm.sh(
        r#"start=$(sfdisk --dump disk.raw | sed -n 's/.*start= *\([0-9]*\).*name="kesbox_1".*/\1/p')
             zcat root.raw.gz | dd of=disk.raw bs=1M seek=$((start / 2048)) conv=notrunc"#,
    );
    vm.power_on(&[]);
    vm.next_boot();
    site.wait_until_ready();
    site.assert_decrypts("app", &data_key);
}

/// Damages a file of the first root in `disk` that no boot reads.
pub(super) fn flip_a_bit_in(disk: &Path) {
    let text = b"# Lets the worker reach an HSM over the network.";
    let disk = File::options().read(true).write(true).open(disk).unwrap();
    let mut start = Vec::new();
    (&disk).take(1 << 30).read_to_end(&mut start).unwrap();
    let offset = memchr::memmem::find(&start, text).unwrap();
    disk.write_all_at(&[text[0] ^ 1], offset as u64).unwrap();
}
