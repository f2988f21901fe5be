//! The trust file.

use kesbox_policy::*;
use p256::pkcs8::DecodePublicKey;
use serde_json::{Value, json};

use crate::support::*;

fn error(edit: impl FnOnce(&mut Value)) -> TrustError {
    trust_with(edit).unwrap_err()
}

#[test]
fn it_survives_being_written_and_read() {
    let written = trust().to_json();
    assert_eq!(serde_json::from_str::<Value>(&written).unwrap(), trust_json());
    assert_eq!(Trust::parse(&written.replace('\n', "\r\n")).unwrap().digest(), trust().digest());
    assert!(PRIMARY.public().to_string().starts_with("MCowBQYDK2VwAyEA"));
    assert_eq!(
        PRIMARY.public().fingerprint().replace('-', ""),
        Digest::of(&PRIMARY.public().spki()).to_string()
    );
}

#[test]
fn one_person_cannot_hold_both_roles() {
    let names = || (PRIMARY.name.to_owned(), SECONDARY.name.to_owned());
    assert_eq!(error(|file| file["require_both"] = json!(false)), TrustError::SingleControl);
    let same_key =
        error(|file| file["trusted_signers"][1]["key_versions"]["v7"] = json!(PRIMARY.public()));
    assert_eq!(same_key, TrustError::KeyInBothRoles(names().0, names().1));
    let same_holder = error(|file| {
        file["trusted_signers"][0]["holder"] = json!("Ann Lee");
        file["trusted_signers"][1]["holder"] = json!(" ann  LEE");
    });
    assert_eq!(same_holder, TrustError::HolderInBothRoles(names().0, names().1));
}

#[test]
fn a_compressed_point_is_the_same_key() {
    let point = p256::ecdsa::VerifyingKey::from_public_key_der(&SECONDARY.public().spki()).unwrap();
    let prefix = hex::decode("3039301306072a8648ce3d020106082a8648ce3d030107032200").unwrap();
    let compressed = [&prefix, point.to_sec1_point(true).as_bytes()].concat();
    assert_eq!(
        PublicKey::from_spki(&compressed).unwrap().to_string(),
        SECONDARY.public().to_string()
    );
}

#[test]
fn a_key_that_anyone_could_sign_for_is_refused() {
    let neutral_point =
        hex::decode(format!("302a300506032b657003210001{}", "00".repeat(31))).unwrap();
    assert_eq!(PublicKey::from_spki(&neutral_point), Err(TrustError::PublicKey));
}

#[test]
fn mistakes_are_named() {
    let misspelt = error(|file| file["min_key_versions"]["primray"] = json!(3));
    assert_eq!(misspelt, TrustError::UnknownMinimum("primray".into()));
    let roleless = error(|file| file["trusted_signers"][0]["name"] = json!("ann"));
    assert_eq!(roleless, TrustError::SignerName("ann".into()));
    let twice = error(|file| file["trusted_signers"][1]["name"] = json!(PRIMARY.name));
    assert_eq!(twice, TrustError::RepeatedSigner(PRIMARY.name.into()));

    for (from, to, expected) in [
        ("min_key_versions", "min_key_version", "unknown field `min_key_version`"),
        ("\"secondary\": 1", "\"primary\": 1", "duplicate key `primary`"),
        ("\"v3\"", "\"v2\"", "duplicate key `v2`"),
        ("\"v3\"", "\"v03\"", "is not a key version"),
        ("MCow", "MCo", "SubjectPublicKeyInfo"),
    ] {
        let message = Trust::parse(&trust().to_json().replace(from, to)).unwrap_err().to_string();
        assert!(message.contains(expected) && message.contains("at line"), "{message}");
    }
}

#[test]
fn an_empty_one_verifies_nothing() {
    let error =
        Trust::parse("{}").unwrap().verify(&signed(candidate(&manifest(1))), PROD).unwrap_err();
    assert!(matches!(
        error,
        BundleError::Signature { fault: SignatureFault::UnknownSigner(_), .. }
    ));
}
