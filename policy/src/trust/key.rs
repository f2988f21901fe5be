//! Signers' public keys, their versions, and their signatures.

use std::fmt;
use std::str::FromStr;

use base64::prelude::{BASE64_STANDARD, Engine};
use p256::ecdsa::signature::hazmat::PrehashVerifier;
use p256::pkcs8::{DecodePublicKey, EncodePublicKey};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use sha2::{Digest as _, Sha256};

use super::TrustError;
use crate::identity::Digest;

/// An Ed25519 or P-256 public key. As text it is a base64 `SubjectPublicKeyInfo`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct PublicKey(Key);

#[derive(Debug, Clone, PartialEq, Eq)]
enum Key {
    Ed25519(ed25519_dalek::VerifyingKey),
    P256(p256::ecdsa::VerifyingKey),
}

/// Which of a signer's keys: `v1`, `v2` and so on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct KeyVersion(pub u32);

/// A `.sig` file: a claim, until a [`Trust`](super::Trust) has checked it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Signature {
    pub signer: String,
    pub key_version: KeyVersion,
    /// Ed25519 over the digest's 32 bytes, or P-256 (r ‖ s) with them as the hash.
    #[serde(serialize_with = "to_base64", deserialize_with = "from_base64")]
    pub signature: [u8; 64],
}

impl PublicKey {
    pub fn from_spki(der: &[u8]) -> Result<Self, TrustError> {
        match ed25519_dalek::VerifyingKey::from_public_key_der(der) {
            // Anyone can make a signature that a key of small order accepts.
            Ok(key) if key.is_weak() => Err(TrustError::PublicKey),
            Ok(key) => Ok(Self(Key::Ed25519(key))),
            Err(_) => p256::ecdsa::VerifyingKey::from_public_key_der(der)
                .map(|key| Self(Key::P256(key)))
                .map_err(|_| TrustError::PublicKey),
        }
    }

    /// The DER `SubjectPublicKeyInfo`, in one form however the key was given.
    pub fn spki(&self) -> Vec<u8> {
        let document = match &self.0 {
            Key::Ed25519(key) => key.to_public_key_der(),
            Key::P256(key) => key.to_public_key_der(),
        };
        document.expect("a valid key has an encoding").into_vec()
    }

    pub fn algorithm(&self) -> &'static str {
        match self.0 {
            Key::Ed25519(_) => "Ed25519",
            Key::P256(_) => "P-256",
        }
    }

    /// The SHA-256 of [`spki`](Self::spki) in hex, grouped for two people to compare aloud.
    pub fn fingerprint(&self) -> String {
        Sha256::digest(self.spki()).chunks(4).map(hex::encode).collect::<Vec<_>>().join("-")
    }

    pub fn verifies(&self, digest: &Digest, signature: &[u8; 64]) -> bool {
        let digest = digest.as_bytes();
        match &self.0 {
            Key::Ed25519(key) => key.verify_strict(digest, &signature.into()).is_ok(),
            Key::P256(key) => p256::ecdsa::Signature::from_slice(signature)
                .is_ok_and(|signature| key.verify_prehash(digest, &signature).is_ok()),
        }
    }
}

impl FromStr for PublicKey {
    type Err = TrustError;

    fn from_str(text: &str) -> Result<Self, TrustError> {
        Self::from_spki(&BASE64_STANDARD.decode(text.trim()).map_err(|_| TrustError::PublicKey)?)
    }
}

impl fmt::Display for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&BASE64_STANDARD.encode(self.spki()))
    }
}

impl FromStr for KeyVersion {
    type Err = TrustError;

    fn from_str(text: &str) -> Result<Self, TrustError> {
        let version = text.strip_prefix('v').and_then(|number| number.parse().ok()).map(Self);
        // One spelling only, so that `v01` cannot stand beside `v1`.
        version
            .filter(|version| version.0 > 0 && version.to_string() == text)
            .ok_or_else(|| TrustError::KeyVersion(text.to_owned()))
    }
}

impl fmt::Display for KeyVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("v{}", self.0))
    }
}

macro_rules! stored_as_text {
    ($($name:ident),*) => {$(
        impl TryFrom<String> for $name {
            type Error = TrustError;

            fn try_from(text: String) -> Result<Self, TrustError> {
                text.parse()
            }
        }

        impl From<$name> for String {
            fn from(value: $name) -> Self {
                value.to_string()
            }
        }
    )*};
}

stored_as_text!(PublicKey, KeyVersion);

fn to_base64<S: Serializer>(bytes: &[u8; 64], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&BASE64_STANDARD.encode(bytes))
}

fn from_base64<'de, D: Deserializer<'de>>(deserializer: D) -> Result<[u8; 64], D::Error> {
    let bytes = BASE64_STANDARD.decode(String::deserialize(deserializer)?).ok();
    bytes
        .and_then(|bytes| bytes.try_into().ok())
        .ok_or_else(|| de::Error::custom("a signature is the base64 of 64 bytes"))
}
