//! A custodian who is handed a share for something other than what they were told.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use kesbox_harness::{Run, kesbox, repository};
use kesbox_keystore::recovery::{Custodian, Kit, PrivateKey, Purpose, Share};
use tempfile::TempDir;

const RECOVERY: &[&str] = &["recover", "release"];
const UNLOCK: &[&str] = &["appliance", "disk-release", "--for", "kms-1"];
const UNLOCK_ANOTHER: &[&str] = &["appliance", "disk-release", "--for", "kms-2"];

fn release(command: &[&str], share: PathBuf, identity: PathBuf, to: &Custodian) -> Command {
    let mut release = kesbox();
    release.args(command).arg(share).arg("--identity").arg(identity);
    release.args(["--to", &to.to_string()]);
    release
}

#[test]
fn a_share_is_released_only_for_what_it_opens() {
    let (desk, fleet) = (TempDir::new().unwrap(), String::from("prod"));
    let [(private, custodian), (operators_key, operator)] = [(); 2].map(|()| Custodian::generate());
    let [share, identity] = ["share.age", "ann.key"].map(|name| desk.path().join(name));
    fs::write(&identity, &*private).unwrap();
    let operators_key = [PrivateKey::parse(&operators_key, || None).unwrap()];

    for (purpose, fitting) in [
        (Purpose::Store, Some(RECOVERY)),
        (Purpose::ApplianceStore { fleet: fleet.clone() }, None),
        (Purpose::ApplianceDisk { fleet, appliance: "kms-1".into() }, Some(UNLOCK)),
    ] {
        let kit = Kit::issue(std::slice::from_ref(&custodian), 1, &purpose, None).unwrap();
        fs::write(&share, &kit.shares[0].text).unwrap();
        for command in [RECOVERY, UNLOCK, UNLOCK_ANOTHER] {
            let ended = release(command, share.clone(), identity.clone(), &operator).run();
            assert!(ended.stderr.contains(&purpose.to_string()), "{}", ended.stderr);
            if fitting == Some(command) {
                let released = Share::decrypt(ended.stdout.as_bytes(), &operators_key).unwrap();
                assert_eq!(released.purpose(), Some(&purpose));
            } else {
                assert_eq!((ended.code, &*ended.stdout), (Some(1), ""), "{purpose}");
            }
        }
    }
}

#[test]
fn a_share_that_names_no_purpose_recovers_but_never_passes_for_a_disks() {
    let (desk, old) = (TempDir::new().unwrap(), repository().join("tests/e2e/recover/release-0.1"));
    let (private, to) = Custodian::generate();
    fs::write(desk.path().join("once.key"), &*private).unwrap();
    for name in ["1.age", "2.age"] {
        let release = |command| release(command, old.join(name), old.join("test-only.key"), &to);
        assert!(release(UNLOCK).fails().contains("does not say what it opens"));
        fs::write(desk.path().join(name), release(RECOVERY).succeeds()).unwrap();
    }
    let mut rehearse = kesbox();
    rehearse.args(["recover", "rehearse", "--share", "1.age", "2.age", "--identity", "once.key"]);
    rehearse.arg("--backup").arg(old.join("keys.backup")).current_dir(&desk).succeeds();
}
