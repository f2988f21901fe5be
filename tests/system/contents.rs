//! What an image holds, and what it must not.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use kesbox_harness::{Run, repository};
use serde_json::Value;

use crate::rig::build::{IMAGE, IMAGE_ROOT, in_tools};

/// It is two compressed archives with padding between them: the programs, and the drivers.
static INITRD: LazyLock<PathBuf> = LazyLock::new(|| {
    let extract = "-O binary --only-section=.initrd update/kesbox_1.efi initrd.img";
    Command::new("objcopy").args(extract.split(' ')).current_dir(&*IMAGE).succeeds();
    let (packed, folder) = (fs::read(IMAGE.join("initrd.img")).unwrap(), IMAGE.join("initrd"));
    fs::create_dir_all(&folder).unwrap();
    // Four such bytes in the middle of an archive unpack to nothing.
    for start in memchr::memmem::find_iter(&packed, b"\x28\xb5\x2f\xfd") {
        in_tools(&folder, &["sh", "-c", "zstd -qdc | cpio -idu"]).run_with_input(&packed[start..]);
    }
    folder
});

fn assert_only_listed_programs(root: &Path) {
    let listed = fs::read_to_string(repository().join("image/common/programs.txt")).unwrap();
    let entries =
        ["usr/bin", "usr/sbin"].iter().flat_map(|folder| root.join(folder).read_dir().unwrap());
    let present: BTreeSet<_> =
        entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    assert!(present.contains("systemctl"));
    assert_eq!(
        Vec::from_iter(present.iter().filter(|name| !listed.lines().any(|line| line == *name))),
        [""; 0]
    );

    let ways_in = ".*/(sh|(ba|da)sh|busybox|sshd?|su|(su)?login|a?getty|perl.*|python.*|m?awk|dpkg|apt(-get)?)";
    let mut find = Command::new("find");
    find.arg(root).args(["-regextype", "posix-extended", "-type", "f", "-perm", "/111"]);
    assert_eq!(find.args(["(", "-regex", ways_in, "-o", "-perm", "/6000", ")"]).succeeds(), "");
}

#[test]
fn neither_the_root_nor_the_initrd_has_a_shell_a_login_or_a_package_manager() {
    assert_only_listed_programs(&IMAGE_ROOT);
    assert_only_listed_programs(&INITRD);
}

#[test]
fn the_drivers_and_firmware_of_common_servers_are_there() {
    let assert_holds = |root: &Path, names: &str, suffix| {
        let files = Command::new("find").arg(root.join("usr/lib")).succeeds();
        let is_missing = |name: &&str| !files.contains(&format!("/{name}{suffix}"));
        assert_eq!(Vec::from_iter(names.split_whitespace().filter(is_missing)), [""; 0]);
    };
    let disks = "nvme vmd ahci sd_mod isci megaraid_sas mpt3sas mpi3mr smartpqi hpsa aacraid uas";
    assert_holds(&INITRD, disks, ".ko");
    let cards = "e1000e igb igc ixgbe i40e ice tg3 bnx2 bnx2x bnxt_en qede be2net mlx4_en mlx5_core \
                 sfc r8169 ena vmxnet3 hv_netvsc bonding 8021q iTCO_wdt hpwdt wdat_wdt";
    assert_holds(&IMAGE_ROOT, cards, ".ko");
    assert_holds(&IMAGE_ROOT, "bnx2/bnx2-mips bnx2x/bnx2x-e2 qed/qed_init_values", "");
}

#[test]
fn no_private_key_or_password_is_baked_in() {
    let mut grep = Command::new("grep");
    assert_eq!(
        grep.args(["-rlE", "^-----BEGIN .*PRIVATE KEY-----$", "-I"]).arg(&*IMAGE_ROOT).run().code,
        Some(1)
    );
    for line in fs::read_to_string(IMAGE_ROOT.join("etc/shadow")).unwrap().lines() {
        assert!(line.split(':').nth(1).unwrap().starts_with(['!', '*']), "{line}");
    }
}

#[test]
fn the_sbom_lists_packages_crates_and_the_vendors_files() {
    let sbom: Value = serde_json::from_slice(&fs::read(IMAGE.join("sbom.json")).unwrap()).unwrap();
    let names: Vec<_> =
        sbom["components"].as_array().unwrap().iter().map(|part| &part["name"]).collect();
    for name in
        ["/usr/bin/kesbox", "/opt/vendor/libp11-kit.so.0", "rustls", "systemd", "linux-image-amd64"]
    {
        assert!(names.iter().any(|listed| *listed == name), "{name}");
    }
}
