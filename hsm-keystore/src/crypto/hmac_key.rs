//! HMAC-SHA-256 under a key in locked memory.

use hmac::block_api::HmacCore;
use hmac::digest::block_api::CoreProxy;
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;
use subtle::ConstantTimeEq;
use zeroize::Zeroizing;

use super::random;
use crate::secret::Locked;

#[derive(Clone, Debug)]
pub struct HmacKey(Locked<Prepared>);

#[derive(Clone)]
struct Prepared {
    bytes: [u8; 32],
    /// The hash states after the two key blocks, which halve the work for a short message.
    keyed: HmacCore<Sha256>,
}

impl HmacKey {
    pub fn generate() -> Self {
        Self::from_bytes(&Zeroizing::new(random()))
    }

    pub fn from_bytes(bytes: &[u8; 32]) -> Self {
        let keyed = HmacCore::new_from_slice(bytes).expect("HMAC takes a key of any length");
        Self(Locked::new(Prepared { bytes: *bytes, keyed }))
    }

    pub fn expose(&self) -> &[u8; 32] {
        &self.0.bytes
    }

    pub fn sign(&self, message: &[u8]) -> [u8; 32] {
        let mut mac = Hmac::<Sha256>::compose(self.0.keyed.clone(), Default::default());
        mac.update(message);
        mac.finalize().into_bytes().into()
    }

    /// Compares in constant time.
    #[must_use]
    pub fn verify(&self, message: &[u8], tag: &[u8]) -> bool {
        self.sign(message).as_slice().ct_eq(tag).into()
    }
}

impl PartialEq for HmacKey {
    fn eq(&self, other: &Self) -> bool {
        self.expose().ct_eq(other.expose()).into()
    }
}

impl Eq for HmacKey {}
