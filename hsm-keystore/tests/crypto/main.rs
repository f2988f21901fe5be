//! Data-key cryptography, KES's stored keys and the recovery key, none of which needs a token.

mod kes_vectors;
mod properties;
mod recovery;

use kesbox_keystore::crypto::{Ciphertext, MasterKey, NotAuthentic};

fn open(key: &MasterKey, ciphertext: &[u8], context: &[u8]) -> Result<Vec<u8>, NotAuthentic> {
    let mut plaintext = Vec::new();
    key.open(&Ciphertext::parse(ciphertext)?, context, &mut plaintext).map(|()| plaintext)
}

fn seal(key: &MasterKey, plaintext: &[u8], context: &[u8]) -> Vec<u8> {
    let mut ciphertext = Vec::new();
    key.seal(plaintext, context, &mut ciphertext);
    ciphertext
}

/// Every copy of `bytes` that differs in one bit.
fn bit_flips(bytes: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    (0..bytes.len() * 8).map(|bit| {
        let mut flipped = bytes.to_vec();
        flipped[bit / 8] ^= 1 << (bit % 8);
        flipped
    })
}
