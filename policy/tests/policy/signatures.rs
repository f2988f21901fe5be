//! Dual control: who must have signed, what for, and in which order bundles may come.

use kesbox_policy::*;
use kesbox_policy::{DeletedVersion, Purge};
use serde_json::json;

use crate::archives::entries;
use crate::support::*;

fn unsigned() -> UnverifiedBundle {
    candidate(&manifest(1)).into()
}

fn good() -> UnverifiedBundle {
    signed(candidate(&manifest(1)))
}

fn refusal(bundle: &UnverifiedBundle) -> BundleError {
    trust().verify(bundle, PROD).unwrap_err()
}

fn primary_fault(fault: SignatureFault) -> BundleError {
    BundleError::Signature { role: Role::Primary, fault }
}

#[test]
fn two_signatures_make_rules_that_name_their_bundle() {
    let mut manifest = manifest(1);
    let doomed = DeletedVersion { key: "k".into(), version: 2, deletion: "0f".repeat(16) };
    manifest.purge.extend([Purge::Version(doomed.clone()), Purge::Bare("1f".repeat(16))]);
    let verified = trust().verify(&signed(candidate(&manifest)), PROD).unwrap();
    trust().reverify(&verified).unwrap();
    let signers = verified.attestations().each_ref().map(ToString::to_string);
    assert_eq!(signers, ["policy-bundle-primary v3", "policy-bundle-secondary v2"]);

    let rules = verified.rules(None);
    assert_eq!(rules.bundle(), Some(verified.digest()));
    assert!(allows(&rules, "/v1/key/generate/k") && !allows(&rules, "/v1/key/generate/secret"));
    assert!(rules.may_purge(&doomed));
    for other in [
        DeletedVersion { key: "other".into(), ..doomed.clone() },
        DeletedVersion { version: 1, ..doomed.clone() },
        DeletedVersion { deletion: "1f".repeat(16), ..doomed },
    ] {
        assert!(!rules.may_purge(&other), "{other}");
    }
    assert_eq!(verified.bundle().candidate().preview().unwrap().bundle(), None);
}

#[test]
fn root_needs_both_the_node_and_the_manifest() {
    let verified = trust().verify(&good(), PROD).unwrap();
    assert_eq!(verified.rules(Some(ROOT)).root(), Some(&ROOT));
    assert_eq!(verified.rules(Some(STRANGER)).root(), None);
    assert_eq!(verified.rules(None).root(), None);
}

#[test]
fn no_signature_or_one_is_refused() {
    assert_eq!(refusal(&unsigned()), BundleError::Unsigned);
    let first = PRIMARY.sign(Role::Primary, &unsigned());
    let second = SECONDARY.sign(Role::Secondary, &unsigned());
    assert_eq!(refusal(&first), BundleError::MissingSignature(Role::Secondary));
    assert_eq!(refusal(&second), BundleError::MissingSignature(Role::Primary));
    assert_eq!(trust().verify_primary(&first, PROD).unwrap().role, Role::Primary);
    assert_eq!(trust().verify_primary(&second, PROD).unwrap_err(), refusal(&second));
}

#[test]
fn a_wrong_signature_is_refused() {
    for (role, key) in [(Role::Primary, PRIMARY), (Role::Secondary, SECONDARY)] {
        let right = key.signature(good().digest());
        let of_other_content = key.signature(&Digest::of(b"other")).signature;
        let by_another_key = key.at(9).signature(good().digest()).signature;
        let flipped = (0..64).map(|index| {
            let mut bytes = right.signature;
            bytes[index] ^= 1 << (index % 8);
            bytes
        });
        for signature in flipped.chain([of_other_content, by_another_key, [0; 64]]) {
            let bundle = good().with_signature(role, Signature { signature, ..right.clone() });
            let fault = SignatureFault::Invalid(key.name.into(), right.key_version);
            assert_eq!(refusal(&bundle), BundleError::Signature { role, fault });
        }
    }
}

#[test]
fn either_form_of_a_p256_signature_counts() {
    let mut signature = SECONDARY.signature(good().digest());
    let (r, s) = p256::ecdsa::Signature::from_slice(&signature.signature).unwrap().split_scalars();
    signature.signature = p256::ecdsa::Signature::from_scalars(r, -s).unwrap().to_bytes().into();
    trust().verify(&good().with_signature(Role::Secondary, signature), PROD).unwrap();
}

#[test]
fn the_same_signer_twice_is_refused() {
    for key in [PRIMARY, PRIMARY.at(2)] {
        let bundle = key.sign(Role::Secondary, &good());
        assert_eq!(refusal(&bundle), BundleError::SameSigner(PRIMARY.name.into()));
    }
}

#[test]
fn a_role_may_have_several_signers_but_they_cannot_fill_both() {
    let deputy = Key::ed25519("deputy-primary", 2);
    let entry =
        json!({"name": deputy.name, "holder": "Dee", "key_versions": {"v2": deputy.public()}});
    let trust =
        trust_with(|file| file["trusted_signers"].as_array_mut().unwrap().push(entry)).unwrap();
    let verified = trust.verify(&deputy.sign(Role::Primary, &good()), PROD).unwrap();
    assert_eq!(verified.attestations()[0].to_string(), "deputy-primary v2 (Dee)");

    let fault = SignatureFault::WrongRole(deputy.name.into());
    let error = trust.verify(&deputy.sign(Role::Secondary, &good()), PROD).unwrap_err();
    assert_eq!(error, BundleError::Signature { role: Role::Secondary, fault });
}

#[test]
fn an_unknown_retired_or_too_old_key_is_refused() {
    let (name, by) = (|| PRIMARY.name.to_owned(), |key: Key| key.sign(Role::Primary, &good()));
    for (key, fault) in [
        (Key::ed25519("other-primary", 3), SignatureFault::UnknownSigner("other-primary".into())),
        (PRIMARY.at(4), SignatureFault::UnknownKeyVersion(name(), KeyVersion(4))),
        (PRIMARY.at(1), SignatureFault::RetiredKeyVersion(name(), KeyVersion(1))),
    ] {
        assert_eq!(refusal(&by(key)), primary_fault(fault));
    }

    let verified = trust().verify(&by(PRIMARY.at(2)), PROD).unwrap();
    let too_old =
        primary_fault(SignatureFault::KeyVersionTooOld(name(), KeyVersion(2), KeyVersion(3)));
    for minimums in
        [json!({"primary": 3}), json!({PRIMARY.name: 3}), json!({"primary": 3, PRIMARY.name: 1})]
    {
        let trust = trust_with(|file| file["min_key_versions"] = minimums).unwrap();
        assert_eq!(trust.verify(verified.bundle(), PROD).unwrap_err(), too_old);
        assert_eq!(trust.reverify(&verified).unwrap_err(), too_old);
    }
}

#[test]
fn another_fleet_or_kind_is_refused() {
    let staging = signed(candidate(&Manifest { fleet: "staging".into(), ..manifest(1) }));
    assert_eq!(
        refusal(&staging),
        BundleError::WrongFleet { found: "staging".into(), expected: "prod".into() }
    );

    let settings = signed(candidate(&Manifest { kind: "settings".into(), ..manifest(1) }));
    assert_eq!(
        refusal(&settings),
        BundleError::WrongKind { found: "settings".into(), expected: "policy".into() }
    );
    let as_settings = trust().verify(&settings, Expected { kind: "settings", ..PROD }).unwrap();
    assert!(!allows(&as_settings.rules(Some(ROOT)), "/v1/key/generate/k"));
}

#[test]
fn only_a_higher_version_or_the_same_digest_may_follow() {
    let last = candidate(&manifest(5));
    assert_eq!(candidate(&manifest(6)).succeeds(&last), Ok(Succession::Newer));
    assert_eq!(candidate(&manifest(5)).succeeds(&last), Ok(Succession::Same));
    assert_eq!(
        candidate(&manifest(4)).succeeds(&last),
        Err(BundleError::Older { version: 4, last: 5 })
    );
    let twin = candidate(&Manifest { ticket: "SEC-2".into(), ..manifest(5) });
    assert_eq!(
        twin.succeeds(&last),
        Err(BundleError::VersionReused { version: 5, last: *last.digest() })
    );
}

#[test]
fn re_signing_changes_one_file() {
    let resigned = PRIMARY.at(2).sign(Role::Primary, &good());
    let (before, after) = (entries(&good().to_archive()), entries(&resigned.to_archive()));
    let changed = before.iter().zip(&after).filter(|(old, new)| old != new).map(|(old, _)| &old.1);
    assert_eq!(Vec::from_iter(changed), ["signatures/primary.sig"]);
    assert_eq!(trust().verify(&resigned, PROD).unwrap().digest(), good().digest());
}

#[test]
fn signatures_do_not_excuse_a_bad_policy() {
    let file = ("policies/app.json".to_owned(), br#"{"allow": ["*"], "denny": ["*"]}"#.to_vec());
    let error = refusal(&signed(Candidate::of_files(&manifest(1), [file].into()).unwrap()));
    assert!(
        error.to_string().starts_with("policies/app.json is malformed: unknown field `denny`"),
        "{error}"
    );
}

#[test]
fn a_thousand_policies_and_ten_thousand_identities_load() {
    let identity = |n: usize| Identity::of_public_key(&n.to_le_bytes());
    let policies = (0..1000).map(|n| {
        let allow =
            ["generate", "decrypt", "describe"].map(|verb| format!("/v1/key/{verb}/app{n}-*"));
        let identities = Vec::from_iter((10 * n..10 * n + 10).map(identity));
        let deny = format!("/v1/key/*/app{n}-*-internal");
        (format!("app{n}"), source(&allow.each_ref().map(String::as_str), &[&deny], &identities))
    });
    let archive = signed(Candidate::build(&manifest(1), policies.collect()).unwrap()).to_archive();
    let rules =
        trust().verify(&UnverifiedBundle::read(&archive).unwrap(), PROD).unwrap().rules(None);
    for n in 0..10_000 {
        let decide =
            |key: String| decision(&rules, identity(n), &format!("/v1/key/generate/{key}")).is_ok();
        let keys = [
            format!("app{}-a", n / 10),
            format!("app{}-a-internal", n / 10),
            format!("app{}-a", n / 10 + 1),
        ];
        assert_eq!(keys.map(decide), [true, false, false]);
    }
}
