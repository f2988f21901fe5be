//! The rules of rotation and retirement, with tokens.

use std::fs;

use kesbox_harness::{FaultyHsm, Fleet, Run, Signer, Token};
use kesbox_policy::Role;

use super::*;

#[test]
fn resigning_replaces_one_signature_and_nothing_else() {
    let fleet = Fleet::create();
    let bundles = [released(&fleet, 1), released(&fleet, 2)];
    for (signer, role) in [(&fleet.primary, Role::Primary), (&fleet.secondary, Role::Secondary)] {
        let before = bundles.each_ref().map(|bundle| entries(&fleet.stored(bundle)));
        fleet.rotate(signer).succeeds();
        verify(&fleet, &fleet.stored(&bundles[0])).succeeds();
        prints(&mut fleet.resign(signer), "Re-signed 2 of 2");
        prints(&mut fleet.resign(signer), "Re-signed 0 of 2");
        fleet.retire(signer).succeeds();

        for (bundle, before) in bundles.iter().zip(before) {
            let (stored, after) = (fleet.stored(bundle), entries(&fleet.stored(bundle)));
            assert_eq!(before.len(), after.len());
            let changed = before.iter().zip(&after).filter(|(old, new)| old != new);
            let changed: Vec<_> = changed.map(|(_, (path, _))| path.clone()).collect();
            assert_eq!(changed, [format!("signatures/{role}.sig")]);
            assert_eq!(signed_by(&stored, role), format!("{} v2", signer.name));
            verify(&fleet, &stored).succeeds();
        }
    }
    refuses(&mut verify(&fleet, &bundles[0].file), "retired key version");
    assert_eq!(fs::read_dir(fleet.path("artifacts/bundles")).unwrap().count(), 2);
}

#[test]
fn a_retired_key_is_untrusted_and_disabled_and_does_not_come_back() {
    let fleet = Fleet::create();
    released(&fleet, 1);
    let files = [fleet.trust_file(), fleet.primary.file()];
    let [old_trust, old_signer] = files.each_ref().map(|file| fs::read(file).unwrap());
    refuses(&mut fleet.retire(&fleet.primary), "has no version older than v1");
    fleet.rotate(&fleet.primary).succeeds();
    let both_versions = fs::read(fleet.primary.file()).unwrap();
    fleet.resign(&fleet.primary).succeeds();
    fleet.retire(&fleet.primary).succeeds();

    let settled = fs::read(fleet.trust_file()).unwrap();
    fs::write(fleet.primary.file(), both_versions).unwrap();
    fleet.trust(&fleet.primary).succeeds();
    fs::write(fleet.primary.file(), old_signer).unwrap();
    refuses(&mut fleet.trust(&fleet.primary), "those below are retired");
    assert_eq!(fs::read(fleet.trust_file()).unwrap(), settled);

    // With the old trust file, only the token itself stands in the way.
    fs::write(fleet.trust_file(), old_trust).unwrap();
    refuses(
        &mut fleet.sign(&fleet.primary, &unsigned(&fleet, 2)),
        "CKR_KEY_FUNCTION_NOT_PERMITTED",
    );
}

#[test]
fn retiring_waits_for_every_stored_bundle_unless_the_key_is_compromised() {
    let fleet = Fleet::create();
    fleet.rotate(&fleet.secondary).succeeds();
    refuses(&mut fleet.retire(&fleet.secondary), "holds no bundle");
    let bundle = released(&fleet, 1);
    fleet.rotate(&fleet.secondary).succeeds();
    let trust = fs::read(fleet.trust_file()).unwrap();

    refuses(&mut fleet.retire(&fleet.secondary), &format!("such as {}", bundle.digest));
    fs::write(fleet.stored(&bundle), "damaged").unwrap();
    refuses(&mut fleet.retire(&fleet.secondary), "cannot tell who signed");
    assert_eq!(fs::read(fleet.trust_file()).unwrap(), trust);

    fleet.secondary.equip(fleet.command(&["signer", "retire", "--compromised"])).succeeds();
    refuses(&mut verify(&fleet, &bundle.file), "retired key version");
    assert_eq!(signed_by(&released(&fleet, 2).file, Role::Secondary), "policy-bundle-secondary v3");
}

#[test]
fn a_linked_trust_file_is_changed_where_it_lives() {
    let fleet = Fleet::create();
    let target = fleet.path("deployed.json");
    fs::rename(fleet.trust_file(), &target).unwrap();
    std::os::unix::fs::symlink(&target, fleet.trust_file()).unwrap();
    fleet.command(&["signer", "retire", "--lost", Fleet::PRIMARY]).succeeds();
    assert!(!fs::read_to_string(target).unwrap().contains(Fleet::PRIMARY));
}

#[test]
fn one_role_rotates_at_a_time() {
    let fleet = Fleet::create();
    released(&fleet, 1);
    fleet.rotate(&fleet.primary).succeeds();
    refuses(&mut fleet.rotate(&fleet.secondary), "one role rotates at a time");
    fleet.resign(&fleet.primary).succeeds();
    refuses(&mut fleet.rotate(&fleet.secondary), "one role rotates at a time");

    // Nor by rotating against another copy of the trust file.
    let elsewhere =
        Fleet::of(Signer::with_token("eve-primary", "eve", "p256"), fleet.secondary.clone());
    elsewhere.rotate(&fleet.secondary).succeeds();
    refuses(&mut fleet.trust(&fleet.secondary), "one role rotates at a time");

    fleet.retire(&fleet.primary).succeeds();
    fleet.trust(&fleet.secondary).succeeds();
}

#[test]
fn an_interrupted_rotation_finds_its_new_key_again() {
    let fleet = Fleet::create();
    let files = [fleet.trust_file(), fleet.primary.file()];
    let contents = || files.each_ref().map(|file| fs::read(file).unwrap());
    let before = contents();
    fleet.rotate(&fleet.primary).succeeds();
    let after = contents();
    for (file, content) in files.iter().zip(before) {
        fs::write(file, content).unwrap();
    }
    fleet.rotate(&fleet.primary).succeeds();
    assert_eq!(contents(), after);

    let namesake = Signer::with_token(Fleet::SECONDARY, "bob", "p256");
    let mut retire = namesake.equip(fleet.command(&["signer", "retire", "--all", "--compromised"]));
    refuses(&mut retire, "is not the trusted one");
}

#[test]
fn the_resigner_signs_nothing_that_lacks_two_valid_signatures() {
    let fleet = Fleet::create();
    let good = released(&fleet, 1);
    let [bare, half, borrowed, renamed] = [2, 3, 4, 5].map(|version| unsigned(&fleet, version));
    fleet.sign(&fleet.primary, &half).succeeds();
    fleet.sign(&fleet.primary, &borrowed).succeeds();
    borrow_signature(&borrowed, Role::Secondary, &good);
    fs::copy(&good.file, &renamed.file).unwrap();
    let changed = signed(&fleet, 6);
    tamper(&changed.file);
    let planted = [
        (bare, "is not signed"),
        (half, "no secondary signature"),
        (borrowed, "did not sign this content"),
        (renamed, "holds another bundle"),
        (changed, "does not match checksums.txt"),
    ];
    for (bundle, _) in &planted {
        fs::copy(&bundle.file, fleet.stored(bundle)).unwrap();
    }

    fleet.rotate(&fleet.primary).succeeds();
    let outcome = fleet.resign(&fleet.primary).run();
    for (bundle, reason) in &planted {
        let line = outcome.stdout.lines().find(|line| line.starts_with(&bundle.digest)).unwrap();
        assert!(line.contains("refused") && line.contains(reason), "{line}");
        assert_eq!(fs::read(fleet.stored(bundle)).unwrap(), fs::read(&bundle.file).unwrap());
    }
    assert!(outcome.failure().contains("5 stored bundle(s) did not verify"));
    assert_eq!(signed_by(&fleet.stored(&good), Role::Primary), "policy-bundle-primary v2");
}

#[test]
fn a_colleagues_signatures_are_taken_over_only_when_asked_and_within_the_role() {
    let fleet = Fleet::create();
    let bundle = released(&fleet, 1);
    let carol = Signer::with_token("carol-primary", "carol", "p256");
    fleet.trust(&carol).succeeds();
    prints(&mut fleet.resign(&carol), "Re-signed 0 of 1");
    refuses(fleet.resign(&carol).args(["--replace", Fleet::SECONDARY]), "not a trusted primary");
    refuses(fleet.retire(&fleet.primary).arg("--all"), "still needed by 1 stored bundle");

    prints(fleet.resign(&carol).args(["--replace", Fleet::PRIMARY]), "Re-signed 1 of 1");
    fleet.retire(&fleet.primary).arg("--all").succeeds();
    refuses(fleet.retire(&fleet.primary).arg("--all"), "retired already");
    verify(&fleet, &fleet.stored(&bundle)).succeeds();
    refuses(&mut verify(&fleet, &bundle.file), "unknown signer");
}

#[test]
fn a_key_that_cannot_be_disabled_is_retired_once_it_has_been_destroyed() {
    let (fleet, faults) = (Fleet::create(), FaultyHsm::create());
    let signer = Signer::with_token("fixed-primary", "holder", "p256");
    fleet.trust(&signer).succeeds();
    fleet.rotate(&signer).succeeds();
    let file = fs::read_to_string(signer.file()).unwrap();
    let through_faults = file.replace(Token::MODULE, FaultyHsm::module().to_str().unwrap());
    fs::write(signer.file(), through_faults).unwrap();
    faults.change(|faults| faults.fixed_attributes = true);
    let retire = || {
        let mut command = fleet.command(&["signer", "retire", "--all", "--compromised"]);
        command.envs([faults.variable()]);
        signer.equip(command)
    };

    for label in ["fixed-primary-v2", "fixed-primary-v1"] {
        refuses(&mut retire(), "still signs; destroy it with the vendor's tool");
        let mut destroy = signer.tool("pkcs11-tool");
        destroy.args(["--module", Token::MODULE, "--token-label", "holder", "--login"]);
        destroy.args(["--pin", "pin-of-holder", "--delete-object", "--type", "privkey"]);
        destroy.args(["--label", label]).succeeds();
    }
    prints(&mut retire(), "none was disabled");
    refuses(&mut retire(), "retired already");
}
