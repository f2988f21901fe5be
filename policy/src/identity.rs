//! The two SHA-256 values that name things: identities and bundle digests.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use sha2::{Digest as _, Sha256};

use crate::text::Quoted;

/// Text that should have been a SHA-256 value.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{} is not {what}: that takes 64 hexadecimal digits", Quoted(.text))]
pub struct NotAHash {
    what: &'static str,
    text: String,
}

macro_rules! sha256_name {
    ($(#[$doc:meta])* $name:ident, $what:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name([u8; 32]);

        impl $name {
            pub const fn from_bytes(bytes: [u8; 32]) -> Self {
                Self(bytes)
            }

            pub const fn as_bytes(&self) -> &[u8; 32] {
                &self.0
            }
        }

        impl FromStr for $name {
            type Err = NotAHash;

            /// Takes either letter case, and ignores surrounding white space.
            fn from_str(text: &str) -> Result<Self, NotAHash> {
                let mut bytes = [0; 32];
                hex::decode_to_slice(text.trim(), &mut bytes)
                    .map_err(|_| NotAHash { what: $what, text: text.to_owned() })?;
                Ok(Self(bytes))
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                let mut digits = [0; 64];
                hex::encode_to_slice(self.0, &mut digits).map_err(|_| fmt::Error)?;
                f.pad(str::from_utf8(&digits).map_err(|_| fmt::Error)?)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }

        impl Serialize for $name {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
            }
        }
    };
}

sha256_name!(
    /// Who is calling: the SHA-256 of a public key. Shown as lower-case hex.
    Identity,
    "an identity"
);

sha256_name!(
    /// The name of a bundle: the SHA-256 of its `checksums.txt`. Shown as lower-case hex.
    Digest,
    "a digest"
);

impl Identity {
    /// The identity of a DER `SubjectPublicKeyInfo`, exactly as the certificate encodes it.
    pub fn of_public_key(spki_der: &[u8]) -> Self {
        Self(Sha256::digest(spki_der).into())
    }
}

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        Self(Sha256::digest(bytes).into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ABC: &str = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";

    #[test]
    fn is_the_sha256_in_lower_case_hex() {
        assert_eq!(Identity::of_public_key(b"abc").to_string(), ABC);
        assert_eq!(format!(" {}\r\n", ABC.to_uppercase()).parse(), Ok(Digest::of(b"abc")));
    }

    #[test]
    fn other_text_is_no_identity() {
        for text in ["", "_", "disabled", "foobar123", &ABC[1..], &format!("{ABC}0")] {
            assert!(text.parse::<Identity>().is_err(), "{text}");
        }
    }
}
