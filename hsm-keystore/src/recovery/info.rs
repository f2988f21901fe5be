//! What a store says, in the clear, about its recovery key.

use std::fmt;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::{FORMAT, RecoveryError, check_format};
use crate::crypto::HmacKey;

/// The public description of a recovery key.
///
/// It comes from the store, so believe it only once a [`Sealer`](super::Sealer) or a
/// [`RecoveryKey`](super::RecoveryKey) has been made from it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RecoveryInfo {
    format: u8,
    #[serde(with = "hex")]
    pub(super) public_key: [u8; 32],
    threshold: u8,
    pub(super) holders: Vec<Holder>,
    /// The root secrets of the keys that this one replaced, sealed to it end to end, so that a
    /// store stays recoverable while its seals are being renewed.
    #[serde(with = "hex")]
    pub(super) predecessors: Vec<u8>,
    #[serde(with = "hex")]
    tag: [u8; 32],
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Holder {
    pub public_key: String,
    /// Lets an error name the share that is wrong.
    #[serde(with = "hex")]
    pub share_digest: [u8; 32],
}

/// Names a recovery key: the first 16 bytes of the SHA-256 of its public key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fingerprint(#[serde(with = "hex")] pub(super) [u8; 16]);

impl RecoveryInfo {
    pub fn fingerprint(&self) -> Fingerprint {
        Fingerprint::of(&self.public_key)
    }

    pub fn threshold(&self) -> u8 {
        self.threshold
    }

    /// The custodians' public keys, in the order of their shares.
    pub fn custodians(&self) -> impl ExactSizeIterator<Item = &str> {
        self.holders.iter().map(|holder| holder.public_key.as_str())
    }

    pub(super) fn new(
        public_key: [u8; 32],
        threshold: u8,
        holders: Vec<Holder>,
        predecessors: Vec<u8>,
        sealing_secret: &HmacKey,
    ) -> Self {
        let untagged =
            Self { format: FORMAT, public_key, threshold, holders, predecessors, tag: [0; 32] };
        Self { tag: sealing_secret.sign(&untagged.tagged_bytes()), ..untagged }
    }

    pub(super) fn check_format(&self) -> Result<(), RecoveryError> {
        check_format(self.format)
    }

    pub(super) fn verify(&self, sealing_secret: &HmacKey) -> Result<(), RecoveryError> {
        self.check_format()?;
        let authentic = sealing_secret.verify(&self.tagged_bytes(), &self.tag);
        if authentic { Ok(()) } else { Err(RecoveryError::InfoNotAuthentic) }
    }

    fn tagged_bytes(&self) -> Vec<u8> {
        let Self { format, public_key, threshold, holders, predecessors, tag: _ } = self;
        let fields = ("kesbox recovery info", format, public_key, threshold, holders, predecessors);
        postcard::to_stdvec(&fields).expect("plain data always serialises")
    }
}

impl Fingerprint {
    pub(super) fn of(public_key: &[u8; 32]) -> Self {
        Self(*Sha256::digest(public_key).first_chunk().expect("SHA-256 gives 32 bytes"))
    }
}

impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}
