//! `bundle sign` with tokens.

use std::fs;

use kesbox_harness::{Fleet, Run, Signer};
use kesbox_policy::{Candidate, Manifest, Role};

use super::*;

#[test]
fn either_role_signs_with_either_algorithm() {
    let swapped = Fleet::of(
        Signer::with_token(Fleet::PRIMARY, "ann", "p256"),
        Signer::with_token(Fleet::SECONDARY, "bob", "ed25519"),
    );
    for fleet in [Fleet::create(), swapped] {
        let bundle = unsigned(&fleet, 1);
        prints(&mut fleet.sign(&fleet.primary, &bundle), "still needs the secondary signature");
        refuses(&mut verify(&fleet, &bundle.file), "no secondary signature");
        prints(&mut fleet.sign(&fleet.secondary, &bundle), "It has both signatures");
        verify(&fleet, &bundle.file).succeeds();
    }
}

#[test]
fn the_signer_is_shown_the_content_and_asked() {
    let fleet = Fleet::create();
    let bundle = unsigned(&fleet, 7);
    let mut asking = fleet.primary.equip(fleet.command(&["bundle", "sign"]));
    asking.arg(&bundle.file);
    for answer in ["", "\n", "no\n"] {
        let outcome = asking.run_with_input(answer.as_bytes());
        for shown in [&bundle.digest, "version 7 of fleet prod", "SEC-7", "generate/app-*", APP] {
            assert!(outcome.stdout.contains(shown), "{shown} is not in: {}", outcome.stdout);
        }
        assert!(outcome.failure().contains("nothing was signed"));
    }
    let expecting_another = Bundle { digest: unsigned(&fleet, 8).digest, ..bundle.clone() };
    refuses(&mut fleet.sign(&fleet.primary, &expecting_another), "the bundle's digest is");
    assert!(read(&bundle.file).signature(Role::Primary).is_none());

    asking.run_with_input(b"y\r\n").success();
    assert_eq!(signed_by(&bundle.file, Role::Primary), "policy-bundle-primary v1");
}

#[test]
fn other_kinds_are_shown_inertly_and_signed_but_not_published() {
    let fleet = Fleet::create();
    let manifest = read(&unsigned(&fleet, 1).file).manifest().clone();
    let manifest = Manifest { kind: "settings".into(), ..manifest };
    let files = [("motd", &b"hello\x1b[2J"[..]), ("pin.age", b"sealed"), ("blob", b"\xff")];
    let files = files.map(|(path, content)| (path.to_owned(), content.to_vec()));
    let content = UnverifiedBundle::from(Candidate::of_files(&manifest, files.into()).unwrap());
    let bundle =
        Bundle { file: fleet.path("settings.tar.gz"), digest: content.digest().to_string() };
    fs::write(&bundle.file, content.to_archive()).unwrap();

    refuses(&mut fleet.sign(&fleet.secondary, &bundle), "no primary signature");
    let shown = fleet.sign(&fleet.primary, &bundle).succeeds();
    for text in [r"hello\u{1b}[2J", "6 bytes, SHA-256", "1 bytes, SHA-256", "settings, version 1"] {
        assert!(shown.contains(text), "{text} is not in: {shown}");
    }
    fleet.sign(&fleet.secondary, &bundle).succeeds();
    verify(&fleet, &bundle.file).args(["--kind", "settings"]).succeeds();
    refuses(&mut fleet.publish(&bundle), "of kind \"settings\"");
}

#[test]
fn the_checksums_are_recomputed_before_signing() {
    let fleet = Fleet::create();
    let bundle = unsigned(&fleet, 1);
    tamper(&bundle.file);
    refuses(&mut fleet.sign(&fleet.primary, &bundle), "does not match checksums.txt");
}

#[test]
fn the_secondary_signs_only_what_the_primary_validly_signed() {
    let fleet = Fleet::create();
    let bundle = unsigned(&fleet, 2);
    refuses(&mut fleet.sign(&fleet.secondary, &bundle), "no primary signature");
    borrow_signature(&bundle, Role::Primary, &signed(&fleet, 1));
    refuses(&mut fleet.sign(&fleet.secondary, &bundle), "did not sign this content");

    let strangers =
        Fleet::of(Signer::with_token("eve-primary", "ann", "p256"), fleet.secondary.clone());
    strangers.sign(&strangers.primary, &bundle).succeeds();
    refuses(&mut fleet.sign(&fleet.secondary, &bundle), "unknown signer");
    assert!(read(&bundle.file).signature(Role::Secondary).is_none());
}

#[test]
fn the_secondary_signs_only_after_a_passing_review() {
    let fleet = Fleet::create();
    let (bundle, cases) = (unsigned(&fleet, 1), fleet.path("cases.yaml"));
    fleet.sign(&fleet.primary, &bundle).succeeds();
    let mut sign = fleet.sign(&fleet.secondary, &bundle);
    sign.args(["--store", &fleet.store, "--cases"]).arg(&cases);
    let case = |list| format!("{list}:\n  - {{identity: {APP}, path: /v1/key/generate/app-1}}\n");

    fs::write(&cases, case("must_deny")).unwrap();
    refuses(&mut sign, "the review failed");
    assert!(read(&bundle.file).signature(Role::Secondary).is_none());
    fs::write(&cases, case("must_allow")).unwrap();
    sign.succeeds();
}

#[test]
fn nobody_approves_their_own_change() {
    let fleet = Fleet::create();
    let mut manifest = Fleet::manifest(1, "disabled");
    manifest["author"] = "Bob".into();
    let by_bob = fleet.build(&manifest, policies());
    refuses(&mut fleet.sign(&fleet.primary, &by_bob), "the author signs first");
    manifest["author"] = "zed".into();
    let by_nobody = fleet.build(&manifest, policies());
    // The primary signs under a trust file of her own, which names no holder for her.
    let trust = fs::read_to_string(fleet.trust_file()).unwrap();
    fs::write(fleet.trust_file(), trust.replace("\"holder\": \"ann\",", "")).unwrap();
    fleet.sign(&fleet.primary, &by_bob).succeeds();
    fleet.sign(&fleet.primary, &by_nobody).succeeds();
    fs::write(fleet.trust_file(), trust).unwrap();
    refuses(&mut fleet.sign(&fleet.secondary, &by_bob), "wrote this change and cannot approve it");
    refuses(&mut fleet.sign(&fleet.secondary, &by_nobody), "the author signs first");

    let by_ann = unsigned(&fleet, 2);
    fleet.sign(&fleet.primary, &by_ann).succeeds();
    fs::copy(fleet.primary.pin_file(), fleet.secondary.pin_file()).unwrap();
    refuses(&mut fleet.sign(&fleet.secondary, &by_ann), "PIN");
}

#[test]
fn a_key_that_the_trust_file_does_not_list_signs_nothing() {
    let fleet = Fleet::create();
    let bundle = unsigned(&fleet, 1);
    let namesake = Signer::with_token(Fleet::PRIMARY, "ann", "ed25519");
    refuses(&mut fleet.sign(&namesake, &bundle), "is not the trusted v1");
    let stranger = Signer::with_token("eve-primary", "eve", "ed25519");
    refuses(&mut fleet.sign(&stranger, &bundle), "the trust file does not list");
    assert!(read(&bundle.file).signature(Role::Primary).is_none());
}
