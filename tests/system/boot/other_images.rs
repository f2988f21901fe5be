//! Images that Secure Boot admits, and that must not open the disk.

use std::fs;
use std::process::Command;

use kesbox_harness::tool;
use serde_json::json;

use super::damage::{LOCKED, boot_locked, unlock};
use super::updates::{try_out, update};
use crate::rig::build::{image, image_key, image_of};
use crate::rig::{Hardware, Site, Vm, assert_contains, run_slowly};

const BOOT_PARTITION: &str = "-i disk.raw@@1M";
const SIGN: &str = "sbsign --key image.key --cert secure-boot.crt --output signed.efi program.efi";

#[test]
fn from_the_first_release_on_only_the_confirmed_image_opens_the_disk() {
    let first = image_of(tool("kesbox-a32eb5d").get_program().as_ref(), 1, &[]);
    let [second, third] = [2, 3].map(|version| image(version, &[]).join("update"));
    let mut vm = Vm::create(&first, Hardware::Virtio);
    vm.power_on(&[]);
    let mut site = Site::new(vm.next_boot(), vm.agent.address(), vm.gateway.address());
    site.enrol_and_serve(&["--trial-token"]);
    let (data_key, enrolled) = (site.new_key("app"), site.notice.clone());
    let serves = |vm: &mut Vm, site: &Site, image: u64| {
        assert_contains(&vm.next_boot().headline, &format!("image {image}: kms-1"));
        assert_eq!(site.wait_until_ready()["disk_binding_fault"], json!(null));
        site.assert_decrypts("app", &data_key);
    };
    let fails_once_and_then_stays = |vm: &mut Vm, site: &Site, files, image| {
        try_out(site, files);
        serves(vm, site, image);
        vm.cut_power();
        vm.power_on(&[]);
        serves(vm, site, image - 1);
        run_slowly(&mut update(site, files)).success();
        serves(vm, site, image);
        vm.cut_power();
    };

    fails_once_and_then_stays(&mut vm, &site, &second, 2);
    fs::copy(first.join("update/kesbox_1.efi"), vm.path("first.efi")).unwrap();
    stays_locked(&mut vm, 1, |vm| {
        vm.sh(&format!(
            "mdel {BOOT_PARTITION} ::EFI/Linux/kesbox_2.efi &&
             mcopy {BOOT_PARTITION} first.efi ::EFI/Linux/kesbox_1.efi"
        ));
    });

    copy_disk(&vm, "earlier.raw");
    vm.power_on(&[]);
    serves(&mut vm, &site, 2);
    fails_once_and_then_stays(&mut vm, &site, &third, 3);
    // The whole disk as it was, with its header.
    stays_locked(&mut vm, 2, |vm| fs::rename(vm.path("earlier.raw"), vm.path("disk.raw")).unwrap());

    // Another program, which leaves the same values in PCRs 7 and 11: only its time stamp differs.
    fs::copy(image_key(), vm.path("image.key")).unwrap();
    fs::copy(third.join("kesbox_3.efi"), vm.path("program.efi")).unwrap();
    stays_locked(&mut vm, 3, |vm| {
        vm.sh("sbattach --remove program.efi");
        set_in_pe_header(vm, 8, b"else");
        vm.sh(&format!("{SIGN} && mcopy -o {BOOT_PARTITION} signed.efi ::EFI/Linux/kesbox_3.efi"));
    });

    // The right image, after a driver. A card's new firmware looks the same, so custodians can accept it.
    vm.sh("cp /usr/lib/systemd/boot/efi/addonx64.efi.stub program.efi");
    let (subsystem, boot_service_driver) = (92, [11]);
    set_in_pe_header(&vm, subsystem, &boot_service_driver);
    vm.sh(&format!(
        "{SIGN} && mmd {BOOT_PARTITION} ::EFI/systemd/drivers &&
         mcopy {BOOT_PARTITION} signed.efi ::EFI/systemd/drivers/other-x64.efi"
    ));
    let shares = boot_locked(&mut vm, &mut site, "shares");
    unlock(&site, &shares, &[1, 3]).success();
    site.notice = enrolled;
    serves(&mut vm, &site, 3);
}

/// Boots a changed disk, and puts the disk back as it was.
fn stays_locked(vm: &mut Vm, image: u64, change: impl FnOnce(&Vm)) {
    copy_disk(vm, "kept.raw");
    change(vm);
    vm.power_on(&[]);
    assert_contains(&vm.next_boot().headline, &format!("image {image}: {LOCKED}"));
    vm.cut_power();
    fs::rename(vm.path("kept.raw"), vm.path("disk.raw")).unwrap();
}

fn copy_disk(vm: &Vm, name: &str) {
    run_slowly(Command::new("cp").arg(vm.path("disk.raw")).arg(vm.path(name))).success();
}

fn set_in_pe_header(vm: &Vm, offset: usize, value: &[u8]) {
    let mut program = fs::read(vm.path("program.efi")).unwrap();
    let header = memchr::memmem::find(&program, b"PE\0\0").unwrap();
    program[header + offset..][..value.len()].copy_from_slice(value);
    fs::write(vm.path("program.efi"), program).unwrap();
}
