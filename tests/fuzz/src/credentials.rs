//! The small texts that name or hold keys. Every parser is given the same input.

use std::fmt::Display;
use std::str::FromStr;

use kesbox::appliance::protocol::{Code, Fingerprint};
use kesbox::artifacts::Location;
use kesbox::client::ApiKey;
use kesbox::signing::SignerFile;
use kesbox::tls::{certificate, pem};
use kesbox_keystore::hsm::{KeyUri, Pin, TokenUri};
use kesbox_keystore::recovery::{Custodian, PrivateKey};
use kesbox_policy::{Identity, KeyVersion, PublicKey, Role, Trust};

use crate::support::{Scratch, accepted};

pub fn check(input: &[u8]) -> bool {
    let Ok(text) = str::from_utf8(input) else { return false };
    let scratch = Scratch::new();
    let file = scratch.write("input", input);
    // Nearly any line is a PIN or a folder, so these two do not count as accepting it.
    accepted(Pin::read(&file));
    accepted(text.parse::<Location>());
    [
        reads_what_it_prints::<Identity>(text),
        reads_what_it_prints::<KeyVersion>(text),
        reads_what_it_prints::<PublicKey>(text),
        reads_what_it_prints::<KeyUri>(text),
        reads_what_it_prints::<TokenUri>(text),
        reads_what_it_prints::<Custodian>(text),
        reads_what_it_prints::<Code>(text),
        reads_what_it_prints::<Fingerprint>(text),
        check_api_key(text),
        check_trust(text),
        check_certificates(text),
        check_private_key(text),
        accepted(PrivateKey::parse(text, || None)).is_some(),
        accepted(SignerFile::read(&file)).map(|signer| signer.role()).is_some(),
    ]
    .contains(&true)
}

fn reads_what_it_prints<T: FromStr<Err: Display> + Display>(text: &str) -> bool {
    let read = |text: &str| accepted(text.parse::<T>()).map(|value| value.to_string());
    read(text).inspect(|printed| assert_eq!(read(printed).as_ref(), Some(printed))).is_some()
}

fn check_api_key(text: &str) -> bool {
    let Some(key) = accepted(text.parse::<ApiKey>()) else { return false };
    assert!(key.expose().ends_with(text.trim()));
    true
}

fn check_trust(text: &str) -> bool {
    let Some(trust) = accepted(Trust::parse(text)) else { return false };
    assert_eq!(Trust::parse(&trust.to_json()).as_ref(), Ok(&trust));
    let [primary, secondary] = Role::BOTH.map(|role| {
        let signers = trust.file().trusted_signers.iter();
        let own = signers.filter(|signer| Role::of_signer(&signer.name).unwrap() == role);
        Vec::from_iter(own.flat_map(|signer| signer.key_versions.values()))
    });
    assert!(trust.file().require_both && !primary.iter().any(|key| secondary.contains(key)));
    true
}

/// A client's certificate is read before anything is known about the client.
fn check_certificates(text: &str) -> bool {
    accepted(pem::parse_certificates(text)).into_iter().flatten().any(|der| {
        let has_identity = accepted(certificate::identity_of(&der)).is_some();
        assert_eq!(has_identity, certificate::expiry_of(&der).is_ok());
        has_identity
    })
}

fn check_private_key(text: &str) -> bool {
    // PKCS#8's key derivation is a library's, and as slow as the file asks for.
    let password = || {
        anyhow::ensure!(!text.contains("ENCRYPTED PRIVATE KEY"), "no password");
        Ok(String::from("password").into())
    };
    accepted(pem::parse_private_key(text, password)).is_some()
}
