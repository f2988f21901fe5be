//! `signer init`, `signer trust` and `signer show` with tokens.

use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};
use kesbox_harness::{Fleet, Run, Signer, Token, kesbox};
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::{prints, refuses};

#[test]
fn the_trust_file_is_assembled_from_public_halves_with_matching_fingerprints() {
    let fleet = Fleet::create();
    let trust: Value = serde_json::from_slice(&fs::read(fleet.trust_file()).unwrap()).unwrap();
    assert_eq!(trust["require_both"], true);
    let listing = fleet.command(&["signer", "show"]).succeeds();
    let people = [(&fleet.primary, "ann", "Ed25519"), (&fleet.secondary, "bob", "P-256")];
    for (entry, (signer, holder, algorithm)) in
        trust["trusted_signers"].as_array().unwrap().iter().zip(people)
    {
        assert_eq!(
            (&entry["name"], &entry["holder"]),
            (&signer.name.clone().into(), &holder.into())
        );
        let key = BASE64_STANDARD.decode(entry["key_versions"]["v1"].as_str().unwrap()).unwrap();
        let own = kesbox().args(["signer", "show", "--signer"]).arg(signer.file()).succeeds();
        for output in [&own, &listing] {
            let line = output.lines().find(|line| line.contains(holder)).unwrap();
            assert!(line.contains(algorithm), "{line}");
            assert!(line.replace('-', "").ends_with(&hex::encode(Sha256::digest(&key))), "{line}");
        }
        assert!(!fs::read_to_string(signer.file()).unwrap().contains("pin-of-"));

        let objects = (signer.tool("pkcs11-tool"))
            .args(["--module", Token::MODULE, "--token-label", holder, "--login"])
            .args(["--pin", &format!("pin-of-{holder}"), "--list-objects", "--type", "privkey"])
            .succeeds();
        assert!(objects.contains("always sensitive, never extractable"), "{objects}");
    }
}

#[test]
fn one_token_or_one_person_cannot_hold_both_roles() {
    let fleet = Fleet::create();
    let mut init = kesbox();
    init.args(["signer", "init", "--name", "ann-secondary", "--token", "pkcs11:token=ann"])
        .args(["--module", Token::MODULE, "--pin-file"])
        .args([fleet.primary.pin_file(), fleet.path("second.json")])
        .env("SOFTHSM2_CONF", fleet.primary.token.as_ref().unwrap().conf());
    refuses(&mut init, "one PIN would give both signatures");
    assert!(!fleet.path("second.json").exists());

    let before = fs::read(fleet.trust_file()).unwrap();
    refuses(&mut fleet.trust(&Signer::with_token("ann-secondary", "Ann", "p256")), "same holder");
    let namesake = Signer::with_token(Fleet::PRIMARY, "ann", "ed25519");
    refuses(&mut fleet.trust(&namesake), "is trusted with another key");
    assert_eq!(fs::read(fleet.trust_file()).unwrap(), before);
}

#[test]
fn a_deleted_signer_file_is_written_again_and_an_existing_one_is_kept() {
    let ann = Signer::with_token(Fleet::PRIMARY, "ann", "ed25519");
    let init = |name: &str| {
        let mut command = kesbox();
        command
            .args(["signer", "init", "--name", name, "--holder", "ann"])
            .args(["--token", "pkcs11:token=ann", "--module", Token::MODULE, "--pin-file"])
            .args([ann.pin_file(), ann.file()])
            .env("SOFTHSM2_CONF", ann.token.as_ref().unwrap().conf());
        command
    };
    let original = fs::read(ann.file()).unwrap();
    refuses(&mut init(Fleet::PRIMARY), "exists already");
    fs::remove_file(ann.file()).unwrap();
    refuses(&mut init("ann"), "end in -primary or -secondary");
    init(Fleet::PRIMARY).succeeds();
    assert_eq!(fs::read(ann.file()).unwrap(), original);
}

#[test]
fn signer_files_are_read_as_people_save_them_and_damage_is_named() {
    let fleet = Fleet::create();
    let (file, trust) = (fleet.primary.file(), fs::read(fleet.trust_file()).unwrap());
    let text = fs::read_to_string(&file).unwrap();
    fs::write(&file, format!("\u{feff}{}\r\n", text.replace('\n', "\r\n"))).unwrap();
    prints(&mut fleet.trust(&fleet.primary), "Compare each fingerprint");

    fs::write(&file, text.replace("\"holder\"", "\"holdr\"")).unwrap();
    refuses(&mut fleet.trust(&fleet.primary), "signer.json: unknown field `holdr`");
    fs::write(&file, text.replace("\"format\": 1", "\"format\": 2")).unwrap();
    refuses(&mut fleet.trust(&fleet.primary), "it has format 2");
    assert_eq!(fs::read(fleet.trust_file()).unwrap(), trust);

    fs::write(fleet.trust_file(), &trust[..100]).unwrap();
    refuses(&mut fleet.trust(&fleet.secondary), "trust.json");
    assert_eq!(fs::read(fleet.trust_file()).unwrap(), trust[..100]);
}
