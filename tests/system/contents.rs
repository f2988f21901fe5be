//! What an image holds, and what it must not.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::Command;

use kesbox_harness::{Run, repository};
use serde_json::Value;

use crate::rig::build::{IMAGE, IMAGE_ROOT, in_tools};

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
    let unpack = "mkdir initrd && cd initrd && python3 -c \"import pefile, sys; sys.stdout.buffer.write(next(\
                  s.get_data(length=s.Misc_VirtualSize) for s in pefile.PE('../update/kesbox_1.efi', fast_load=True).sections \
                  if s.Name.startswith(b'.initrd')))\" >../initrd.zst && { zstd -qdc ../initrd.zst | cpio -id; }";
    in_tools(&IMAGE, &["sh", "-c", unpack]).succeeds();
    assert_only_listed_programs(&IMAGE.join("initrd"));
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
