//! The stored form of a wrapped secret: a format byte, then a [`Record`] in postcard.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use sha2::{Digest, Sha256};

use super::OaepHash;

/// The longest secret that can be wrapped.
pub const MAX_SECRET_LEN: usize = 4096;
/// Leaves room for the longest secret, a 16,384-bit RSA block and a label.
pub(super) const MAX_RECORD_LEN: usize = 8192;
const FORMAT: u8 = 1;

/// A secret that only the token can open, and only for the binding that it was wrapped with.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Wrapped(Vec<u8>);

/// A wrapped known answer. A token that opens it works and holds the right key.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Canary(pub(super) Wrapped);

impl Wrapped {
    /// Takes any bytes; damage shows when they are unwrapped.
    pub fn from_bytes(bytes: Vec<u8>) -> Self {
        Self(bytes)
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}

impl Canary {
    pub(super) const ANSWER: &[u8] = b"kesbox known answer";
}

/// The digest of what a secret is bound to, so that the token sees a short, fixed length.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Binding([u8; 32]);

impl Binding {
    /// No caller's binding hashes to this, so no other record can pass for a canary.
    pub const CANARY: Self = Self([0; 32]);

    pub fn of(binding: &[u8]) -> Self {
        Self(Sha256::digest(binding).into())
    }

    /// What the cipher authenticates beside the secret.
    pub fn associated_data(self, key_label: &[u8]) -> [u8; 32] {
        let hash = Sha256::new_with_prefix(b"kesbox wrapped record\0").chain_update([FORMAT]);
        hash.chain_update(self.0).chain_update(key_label).finalize().into()
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct Record {
    /// The label that the wrapping key had. It tells people which key to look for; only the
    /// cipher decides whether a key is the right one.
    pub key_label: Vec<u8>,
    pub body: Body,
}

/// Add variants only at the end.
#[derive(Serialize, Deserialize)]
pub(super) enum Body {
    AesGcm(GcmBody),
    RsaOaep(OaepBody),
}

/// The same whoever made the IV, so a key can move between devices.
#[derive(Serialize, Deserialize)]
pub(super) struct GcmBody {
    pub iv: Vec<u8>,
    pub tag_len: u8,
    /// Ends with the tag.
    pub ciphertext: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct OaepBody {
    pub hash: OaepHash,
    /// A one-time AES key, under the RSA key.
    pub encrypted_key: Vec<u8>,
    /// The secret, under the one-time key.
    pub ciphertext: Vec<u8>,
    /// The token's P-256 signature over the fields above and the associated data.
    pub signature: Vec<u8>,
}

impl Record {
    pub fn encode(&self) -> Wrapped {
        Wrapped(postcard::to_extend(self, vec![FORMAT]).expect("bytes and enums always encode"))
    }

    /// Accepts only the one spelling that [`Self::encode`] gives.
    pub fn decode(wrapped: &Wrapped) -> Option<Self> {
        let bytes = wrapped.0.strip_prefix(&[FORMAT]).filter(|b| b.len() < MAX_RECORD_LEN)?;
        let record: Self = postcard::from_bytes(bytes).ok()?;
        (record.encode() == *wrapped).then_some(record)
    }

    pub fn iv(&self) -> Option<&[u8]> {
        match &self.body {
            Body::AesGcm(body) => Some(&body.iv),
            Body::RsaOaep(_) => None,
        }
    }
}

impl Serialize for Wrapped {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() {
            STANDARD.encode(&self.0).serialize(serializer)
        } else {
            self.0.serialize(serializer)
        }
    }
}

impl<'de> Deserialize<'de> for Wrapped {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if deserializer.is_human_readable() {
            let text = String::deserialize(deserializer)?;
            STANDARD.decode(text).map(Self).map_err(serde::de::Error::custom)
        } else {
            Vec::deserialize(deserializer).map(Self)
        }
    }
}
