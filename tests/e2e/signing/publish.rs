//! `bundle publish`.

use std::fs;

use kesbox_harness::{Fleet, Minio, Run};
use kesbox_policy::Role;

use super::*;

#[test]
fn only_a_doubly_signed_bundle_is_written_and_by_its_digest() {
    let fleet = Fleet::create();
    let bundle = unsigned(&fleet, 2);
    refuses(&mut fleet.publish(&bundle), "not signed");
    fleet.sign(&fleet.primary, &bundle).succeeds();
    refuses(&mut fleet.publish(&bundle), "no secondary signature");
    borrow_signature(&bundle, Role::Secondary, &signed(&fleet, 1));
    refuses(&mut fleet.publish(&bundle), "did not sign this content");
    assert_eq!(fs::read_dir(&fleet.store).unwrap().count(), 0);

    fleet.sign(&fleet.secondary, &bundle).succeeds();
    prints(&mut fleet.publish(&bundle), &bundle.digest);
    assert_eq!(fs::read(fleet.stored(&bundle)).unwrap(), fs::read(&bundle.file).unwrap());
    assert_eq!(pointer(&fleet, "prod"), bundle.digest);
}

#[test]
fn the_pointer_moves_only_forwards() {
    let fleet = Fleet::create();
    let (first, second) = (released(&fleet, 1), released(&fleet, 2));
    fleet.publish(&second).succeeds();
    refuses(&mut fleet.publish(&first), "older than version 2");
    let rival = fleet.signed(&Fleet::manifest(2, "disabled"), json!({"other": {"allow": []}}));
    refuses(&mut fleet.publish(&rival), "already taken by a different bundle");

    let mut manifest = Fleet::manifest(1, "disabled");
    manifest["fleet"] = "staging".into();
    let staging = fleet.signed(&manifest, policies());
    fleet.publish(&staging).succeeds();
    assert_eq!(
        (pointer(&fleet, "prod"), pointer(&fleet, "staging")),
        (second.digest, staging.digest)
    );
}

#[test]
fn publishing_repairs_a_damaged_bundle_and_says_so() {
    let fleet = Fleet::create();
    let bundle = released(&fleet, 1);
    tamper(&fleet.stored(&bundle));
    prints(&mut fleet.publish(&bundle), "The versions were not compared");
    verify(&fleet, &fleet.stored(&bundle)).succeeds();
}

#[test]
fn a_link_in_the_store_does_not_lead_a_publisher_to_overwrite_its_own_files() {
    let fleet = Fleet::create();
    let bundle = released(&fleet, 1);
    let (stored, trust) = (fleet.stored(&bundle), fs::read(fleet.trust_file()).unwrap());
    fs::remove_file(&stored).unwrap();
    std::os::unix::fs::symlink(fleet.trust_file(), &stored).unwrap();
    fleet.publish(&bundle).succeeds();
    assert_eq!(fs::read(fleet.trust_file()).unwrap(), trust);
    verify(&fleet, &stored).succeeds();
}

#[test]
#[ignore = "needs conda-forge"]
fn bundles_are_published_to_minio() {
    let (mut fleet, minio) = (Fleet::create(), Minio::running());
    fleet.use_minio(&minio);
    let (first, second) = (released(&fleet, 1), released(&fleet, 2));
    refuses(&mut fleet.publish(&first), "older than version 2");
    let pointer = minio.mc(&["cat", "local/artifacts/kesbox/fleets/prod"]).succeeds();
    assert_eq!(pointer.trim(), second.digest);
    for bundle in [&first, &second] {
        let object = format!("local/artifacts/kesbox/bundles/{}.tar.gz", bundle.digest);
        minio.mc(&["cp", &object]).arg(fleet.path("copy")).succeeds();
        assert_eq!(fs::read(fleet.path("copy")).unwrap(), fs::read(&bundle.file).unwrap());
    }

    refuses(fleet.publish(&second).env_remove("AWS_SECRET_ACCESS_KEY"), "no S3 credentials");
    refuses(fleet.publish(&second).env("AWS_ACCESS_KEY_ID", "two\nlines"), "access key ID holds");
}

fn pointer(fleet: &Fleet, name: &str) -> String {
    fs::read_to_string(fleet.path("artifacts/fleets").join(name)).unwrap().trim().to_owned()
}
