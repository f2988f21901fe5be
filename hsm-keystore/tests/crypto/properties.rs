use std::collections::HashSet;

use kesbox_keystore::crypto::{Cipher, Ciphertext, HmacKey, MasterKey, NotAuthentic, OVERHEAD};
use kesbox_keystore::kes_file;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use crate::{bit_flips, open, seal};

fn keys() -> impl Strategy<Value = MasterKey> {
    let ciphers = select(&[Cipher::Aes256, Cipher::ChaCha20, Cipher::Untyped]);
    (ciphers, any::<[u8; 32]>()).prop_map(|(cipher, bytes)| MasterKey::from_bytes(cipher, &bytes))
}

fn bytes(most: usize) -> impl Strategy<Value = Vec<u8>> {
    vec(any::<u8>(), 0..=most)
}

fn seeded(cases: u32) -> ProptestConfig {
    let rng_seed = RngSeed::Fixed(7373);
    ProptestConfig { cases, rng_seed, failure_persistence: None, ..Default::default() }
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn what_is_sealed_opens(key in keys(), plaintext in bytes(2000), context in bytes(200)) {
        let ciphertext = seal(&key, &plaintext, &context);
        prop_assert_eq!(ciphertext.len(), plaintext.len() + OVERHEAD);
        prop_assert!(key.is_hinted_by(&Ciphertext::parse(&ciphertext).unwrap()));
        prop_assert_eq!(open(&key, &ciphertext, &context), Ok(plaintext));
    }

    #[test]
    fn output_is_appended_and_only_on_success(key in keys(), plaintext in bytes(99), before in bytes(99)) {
        let mut sealed = before.clone();
        key.seal(&plaintext, b"right", &mut sealed);
        let ciphertext = Ciphertext::parse(sealed.strip_prefix(&before[..]).unwrap()).unwrap();
        let mut out = before.clone();
        prop_assert_eq!(key.open(&ciphertext, b"wrong", &mut out), Err(NotAuthentic));
        prop_assert_eq!(&out, &before);
        key.open(&ciphertext, b"right", &mut out).unwrap();
        prop_assert_eq!(out, [before, plaintext].concat());
    }

    #[test]
    fn noise_is_refused(key in keys(), first in select(&[0x95, b'{', b'C', 0]), rest in bytes(300)) {
        let noise = [vec![first], rest].concat();
        prop_assert_eq!(open(&key, &noise, b""), Err(NotAuthentic));
        prop_assert!(kes_file::parse(&noise).is_err());
    }
}

proptest! {
    #![proptest_config(seeded(16))]

    #[test]
    fn any_change_is_refused(key in keys(), plaintext in bytes(48), context in bytes(16)) {
        let ciphertext = seal(&key, &plaintext, &context);
        for flipped in bit_flips(&ciphertext) {
            prop_assert_eq!(open(&key, &flipped, &context), Err(NotAuthentic));
        }
        for flipped in bit_flips(&context) {
            prop_assert_eq!(open(&key, &ciphertext, &flipped), Err(NotAuthentic));
        }
        for end in 0..ciphertext.len() {
            prop_assert_eq!(open(&key, &ciphertext[..end], &context), Err(NotAuthentic));
        }
        let other = MasterKey::generate(key.cipher());
        prop_assert_eq!(open(&other, &ciphertext, &context), Err(NotAuthentic));
    }
}

#[test]
fn large_messages_round_trip() {
    let plaintext: Vec<u8> = (0..512 * 1024 + 5).map(|n| (n % 251) as u8).collect();
    for key in [Cipher::Aes256, Cipher::ChaCha20].map(MasterKey::generate) {
        assert!(open(&key, &seal(&key, &plaintext, b"c"), b"c").unwrap() == plaintext);
    }
}

#[test]
fn the_hint_tells_versions_apart_and_fixes_no_bit_of_the_iv() {
    let [key, other] = [1, 2].map(|byte| MasterKey::from_bytes(Cipher::Aes256, &[byte; 32]));
    let sealed: Vec<_> = (0..2000).map(|_| seal(&key, b"", b"")).collect();
    assert!(sealed.iter().all(|bytes| !other.is_hinted_by(&Ciphertext::parse(bytes).unwrap())));

    let iv = |bytes: &Vec<u8>| u128::from_be_bytes(bytes[16..32].try_into().unwrap());
    let ivs: HashSet<u128> = sealed.iter().map(iv).collect();
    assert_eq!(ivs.len(), sealed.len());
    for bit in 0..128 {
        // Nine standard deviations either way.
        let ones = ivs.iter().filter(|iv| *iv >> bit & 1 == 1).count();
        assert!((800..1200).contains(&ones), "bit {bit} is set in {ones} of 2000");
    }
}

#[test]
fn keys_do_not_print() {
    let bytes = [0xab; 32];
    let keys = (MasterKey::from_bytes(Cipher::Aes256, &bytes), HmacKey::from_bytes(&bytes));
    let printed = format!("{keys:?} {keys:x?}");
    assert!(!printed.contains("171, 171") && !printed.contains("ab, ab"), "{printed}");
}
