//! What Vault says of a Transit key, and the ciphertexts that it made.

use kesbox_jobs::migrate::{Description, Export};
use kesbox_keystore::MOST_VAULT_VERSIONS;
use kesbox_keystore::crypto::{Cipher, MasterKey, transit};

pub fn check(input: &[u8]) -> bool {
    check_ciphertext(input);
    let parsed = serde_json::from_slice::<(Description, Export, Export)>(input);
    let Ok((description, masters, hmacs)) = parsed else { return false };
    description.notes();
    let Ok(key) = description.with_secrets(&masters, &hmacs) else { return false };
    assert!((1..=MOST_VAULT_VERSIONS).contains(&key.versions.len()));
    assert!(!key.versions.contains_key(&0));
    true
}

/// No guess opens, and a joined pair splits into the same two.
fn check_ciphertext(input: &[u8]) {
    let (first, second) = input.split_at(input.first().map_or(0, |&at| at as usize % input.len()));
    assert_eq!(transit::split(&transit::join(first.to_vec(), second)), (first, second));
    for (cipher, is_derived) in [(Cipher::Aes256, true), (Cipher::ChaCha20, false)] {
        let (key, mut out) = (MasterKey::from_bytes(cipher, &[1; 32]), vec![2]);
        let context = transit::without_context(input);
        assert!(transit::open(&key, is_derived, second, &context, &mut out).is_err());
        assert_eq!(out, [2]);
    }
}
