//! Stored values: a format byte, a tag that binds the value to its store and path, and JSON.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

use super::Id;
use crate::crypto::HmacKey;
use crate::keystore::error::{KeyError, Result};

const FORMAT: u8 = 1;
const TAG: usize = 32;

/// Makes and checks tags with the store key, which only the HSM or the recovery key gives up.
pub struct Authenticator {
    store: Id,
    key: HmacKey,
}

/// A SHA-256 hash.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Digest(#[serde(with = "hex")] pub [u8; 32]);

impl Authenticator {
    pub fn new(store: Id, key: &[u8]) -> Result<Self> {
        let wrong_size = |_| KeyError::Damaged("the store key has the wrong length".into());
        Ok(Self { store, key: HmacKey::from_bytes(key.try_into().map_err(wrong_size)?) })
    }

    pub fn store(&self) -> Id {
        self.store
    }

    pub fn expose(&self) -> &[u8; 32] {
        self.key.expose()
    }

    pub fn encode(&self, path: &str, value: &impl Serialize) -> Vec<u8> {
        let json = serde_json::to_vec(value).expect("stored types always serialise");
        [&[FORMAT][..], &self.key.sign(&self.message(path, &json)), &json].concat()
    }

    pub fn decode<T: DeserializeOwned>(&self, path: &str, stored: &[u8]) -> Result<T> {
        let (tag, json) = split(path, stored)?;
        if !self.key.verify(&self.message(path, json), tag) {
            return Err(damaged(path, "was altered, or belongs somewhere else"));
        }
        parse(path, json)
    }

    /// Recognises a secret without revealing it, even to someone who guesses it.
    pub fn fingerprint(&self, secret: &[u8]) -> Digest {
        let message = [&self.store.binding("fingerprint ")[..], &Digest::of(secret).0].concat();
        Digest(self.key.sign(&message))
    }

    fn message(&self, path: &str, json: &[u8]) -> Vec<u8> {
        let place = self.store.binding(&format!("value {} {path}", path.len()));
        [&place, json].concat()
    }
}

/// Reads a value without checking its tag. It is for getting to the header and its store key.
pub fn peek<T: DeserializeOwned>(path: &str, stored: &[u8]) -> Result<T> {
    parse(path, split(path, stored)?.1)
}

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        Self(Sha256::digest(bytes).into())
    }
}

fn split<'a>(path: &str, stored: &'a [u8]) -> Result<(&'a [u8], &'a [u8])> {
    match stored.split_first() {
        Some((&FORMAT, rest)) if rest.len() >= TAG => Ok(rest.split_at(TAG)),
        Some((&FORMAT, _)) | None => Err(damaged(path, "is cut short")),
        Some(_) => Err(damaged(path, "was altered, or needs a later release of kesbox")),
    }
}

fn parse<T: DeserializeOwned>(path: &str, json: &[u8]) -> Result<T> {
    serde_json::from_slice(json).map_err(|_| damaged(path, "cannot be read"))
}

fn damaged(path: &str, fault: &str) -> KeyError {
    KeyError::Damaged(format!("the stored entry {path:?} {fault}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_opens_only_unchanged_at_its_own_path_in_its_own_store() {
        let own = Authenticator::new(Id::random(), &[7; 32]).unwrap();
        let stored = own.encode("key/live/a", &["some", "value"]);
        let opens = |with: &Authenticator, path, bytes: &[u8]| {
            with.decode::<Vec<String>>(path, bytes).is_ok()
        };
        assert!(opens(&own, "key/live/a", &stored));
        assert!(!opens(&own, "key/live/b", &stored));
        assert!(!opens(&own, "key/deleted/a", &stored));
        for other in [(Id::random(), [7; 32]), (own.store, [8; 32])] {
            assert!(!opens(&Authenticator::new(other.0, &other.1).unwrap(), "key/live/a", &stored));
        }
        for bit in 0..stored.len() * 8 {
            let mut flipped = stored.clone();
            flipped[bit / 8] ^= 1 << (bit % 8);
            assert!(!opens(&own, "key/live/a", &flipped), "bit {bit}");
            assert!(!opens(&own, "key/live/a", &stored[..bit / 8]), "length {}", bit / 8);
        }
    }
}
