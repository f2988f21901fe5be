//! Stored values: a format byte, a tag that binds the value to its store and path, and JSON.
//!
//! The store key that makes the tags is replaced whenever someone who could have it is removed, and
//! each one's time is an epoch. Format 1 knew only one key, so it is simply epoch 0.

use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use zeroize::Zeroizing;

use super::{Blob, Digest, Epoch, Header, Id, path};
use crate::crypto::{Cipher, Ciphertext, HmacKey, MasterKey};
use crate::keystore::error::{KeyError, Result};

pub const NEWEST_FORMAT: u8 = 2;
const TAG: usize = 32;

/// Makes and checks tags with the store key, which only the HSM or the recovery key gives up.
#[derive(Clone)]
pub struct Authenticator {
    store: Id,
    epoch: u32,
    /// The key of `epoch`, and then that of each earlier one.
    keys: Arc<[HmacKey]>,
    oldest_accepted: u32,
}

impl Authenticator {
    pub fn for_new_store() -> Self {
        Self {
            store: Id::random(),
            epoch: 1,
            keys: [HmacKey::generate()].into(),
            oldest_accepted: 1,
        }
    }

    /// From an unchecked header and the key that it holds. Believe it once
    /// [`Authenticator::decode_header`] has passed that header.
    pub fn of(header: &Header, key: &[u8]) -> Result<Self> {
        let altered = || damaged(path::HEADER, ALTERED);
        let (key, epoch) =
            (HmacKey::from_bytes(key.try_into().map_err(|_| altered())?), header.epoch());
        let mut earlier = Zeroizing::new(Vec::new());
        if let Some(Epoch { earlier_keys, .. }) = &header.epoch {
            let sealed = Ciphertext::parse(&earlier_keys.0).map_err(|_| altered())?;
            let opened = cipher(&key).open(&sealed, &earlier_binding(header.store), &mut earlier);
            opened.map_err(|_| altered())?;
        }
        let keys = [key].into_iter().chain(earlier.as_chunks().0.iter().map(HmacKey::from_bytes));
        let oldest_accepted = header.epoch.as_ref().map_or(0, |epoch| epoch.oldest_accepted);
        Ok(Self { store: header.store, epoch, keys: keys.collect(), oldest_accepted })
    }

    /// The next epoch, with a new key. It still accepts what this one does.
    pub fn successor(&self) -> Self {
        let keys = [HmacKey::generate()].into_iter().chain(self.keys.iter().cloned()).collect();
        Self { epoch: self.epoch + 1, keys, ..self.clone() }
    }

    /// With 0, it reads a backup from any epoch.
    pub fn accepting_from(&self, oldest_accepted: u32) -> Self {
        Self { oldest_accepted, ..self.clone() }
    }

    /// What the header needs for [`Authenticator::of`].
    pub fn describe(&self) -> Epoch {
        let earlier = Vec::from_iter(self.keys[1..].iter().map(|key| &key.expose()[..]));
        let (earlier, mut sealed) = (Zeroizing::new(earlier.concat()), Vec::new());
        cipher(&self.keys[0]).seal(&earlier, &earlier_binding(self.store), &mut sealed);
        Epoch {
            number: self.epoch,
            earlier_keys: Blob(sealed),
            oldest_accepted: self.oldest_accepted,
        }
    }

    pub fn store(&self) -> Id {
        self.store
    }

    pub fn epoch(&self) -> u32 {
        self.epoch
    }

    pub fn format(&self) -> u8 {
        format_of(self.epoch)
    }

    /// Compares in constant time.
    pub fn is_under(&self, key: &HmacKey) -> bool {
        self.keys[0] == *key
    }

    pub fn expose(&self) -> &[u8; 32] {
        self.keys[0].expose()
    }

    pub fn encode(&self, path: &str, value: &impl Serialize) -> Vec<u8> {
        let json = serde_json::to_vec(value).expect("stored types always serialise");
        let tag = self.keys[0].sign(&self.message(self.epoch, path, &json));
        [&[self.format()][..], &tag, &json].concat()
    }

    pub fn decode<T: Serialize + DeserializeOwned>(&self, path: &str, stored: &[u8]) -> Result<T> {
        match self.decode_dated(path, stored)? {
            (value, epoch) if epoch >= self.oldest_accepted => Ok(value),
            _ => Err(damaged(path, "is under a store key that has been replaced")),
        }
    }

    /// A header says which epochs count, so it must be of the latest itself.
    pub fn decode_header(&self, stored: &[u8]) -> Result<Header> {
        self.accepting_from(self.epoch).decode(path::HEADER, stored)
    }

    /// Reads a value of any epoch, and says which. Those who were removed can forge the earlier.
    pub fn decode_dated<T: Serialize + DeserializeOwned>(
        &self,
        path: &str,
        stored: &[u8],
    ) -> Result<(T, u32)> {
        let (format, tag, json) = split(path, stored)?;
        let mut keys = (0..=self.epoch).rev().zip(&*self.keys);
        let maker = keys.find(|(epoch, key)| {
            format_of(*epoch) == format && key.verify(&self.message(*epoch, path, json), tag)
        });
        let (epoch, _) = maker.ok_or_else(|| damaged(path, ALTERED))?;
        let value = if format == 1 { parse(path, json)? } else { parse_whole(path, json)? };
        Ok((value, epoch))
    }

    /// For an unchecked header of this epoch or an earlier one.
    pub fn as_of(&self, header: &Header) -> Result<Self> {
        let key = self.key_of(header.epoch()).ok_or_else(|| damaged(path::HEADER, ALTERED))?;
        Self::of(header, key.expose())
    }

    /// Encrypts a file of the continuous copy.
    pub fn conceal(&self, name: &str, content: &[u8]) -> Vec<u8> {
        let mut sealed = Vec::new();
        cipher(&self.keys[0]).seal(
            content,
            &self.store.binding(&format!("file {name}")),
            &mut sealed,
        );
        sealed
    }

    pub fn disclose(&self, epoch: u32, name: &str, sealed: &[u8]) -> Option<Vec<u8>> {
        let (binding, mut content) = (self.store.binding(&format!("file {name}")), Vec::new());
        let sealed = Ciphertext::parse(sealed).ok()?;
        cipher(self.key_of(epoch)?).open(&sealed, &binding, &mut content).ok().map(|()| content)
    }

    fn key_of(&self, epoch: u32) -> Option<&HmacKey> {
        self.keys.get(self.epoch.checked_sub(epoch)? as usize)
    }

    /// Recognises a secret without revealing it, even to someone who guesses it. There is one
    /// fingerprint for each epoch, the latest first.
    pub fn fingerprints(&self, secret: &[u8]) -> impl Iterator<Item = Digest> + use<'_> {
        let message = [&self.store.binding("fingerprint ")[..], &Digest::of(secret).0].concat();
        self.keys.iter().map(move |key| Digest(key.sign(&message)))
    }

    fn message(&self, epoch: u32, path: &str, json: &[u8]) -> Vec<u8> {
        let place = match epoch {
            0 => format!("value {} {path}", path.len()),
            _ => format!("format 2 epoch {epoch} value {} {path}", path.len()),
        };
        [&self.store.binding(&place), json].concat()
    }
}

/// Reads a value without checking its tag. It is for getting to the header and its store key.
pub fn peek<T: DeserializeOwned>(path: &str, stored: &[u8]) -> Result<T> {
    parse(path, split(path, stored)?.2)
}

const ALTERED: &str = "was altered, or belongs somewhere else";

fn format_of(epoch: u32) -> u8 {
    if epoch == 0 { 1 } else { NEWEST_FORMAT }
}

/// It keys each message by the HMAC of 16 bytes, and no tag is over so short a text.
fn cipher(key: &HmacKey) -> MasterKey {
    MasterKey::from_bytes(Cipher::Aes256, key.expose())
}

fn earlier_binding(store: Id) -> Vec<u8> {
    store.binding("earlier store keys")
}

fn split<'a>(path: &str, stored: &'a [u8]) -> Result<(u8, &'a [u8], &'a [u8])> {
    match stored
        .split_first()
        .and_then(|(format, rest)| Some((*format, rest.split_at_checked(TAG)?)))
    {
        Some((format @ 1..=NEWEST_FORMAT, (tag, json))) => Ok((format, tag, json)),
        // Every format is to keep this shape, so that rubbish does not pass for one.
        Some((format @ 1.., (_, [b'{', .., b'}']))) => {
            Err(KeyError::Newer(format!("{path:?} is in format {format}")))
        }
        Some(_) => Err(damaged(path, ALTERED)),
        None => Err(damaged(path, "is cut short")),
    }
}

fn parse<T: DeserializeOwned>(path: &str, json: &[u8]) -> Result<T> {
    serde_json::from_slice(json).map_err(|_| damaged(path, "cannot be read"))
}

/// For authentic JSON, which only kesbox can have written. A later release may add fields and
/// variants without a new format, because this one refuses what it would drop in a rewrite.
fn parse_whole<T: Serialize + DeserializeOwned>(path: &str, json: &[u8]) -> Result<T> {
    let is_whole = |value: &T| {
        serde_json::to_vec(value).is_ok_and(|again| again == json)
            || (serde_json::to_value(value).ok().zip(serde_json::from_slice(json).ok()))
                .is_some_and(|(kept, stored)| has_fields_of(&kept, &stored))
    };
    let unknown = || KeyError::Newer(format!("{path:?} uses a feature that is unknown here"));
    serde_json::from_slice(json).ok().filter(is_whole).ok_or_else(unknown)
}

fn has_fields_of(kept: &Value, stored: &Value) -> bool {
    match stored {
        Value::Object(fields) => fields
            .iter()
            .all(|(name, field)| kept.get(name).is_some_and(|kept| has_fields_of(kept, field))),
        Value::Array(items) => items
            .iter()
            .enumerate()
            .all(|(at, item)| kept.get(at).is_some_and(|kept| has_fields_of(kept, item))),
        _ => true,
    }
}

fn damaged(path: &str, fault: &str) -> KeyError {
    KeyError::Damaged(format!("the stored entry {path:?} {fault}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_opens_only_unchanged_at_its_own_path_in_its_own_store() {
        let own = Authenticator::for_new_store();
        let stored = own.encode("key/live/a", &["some", "value"]);
        let opens = |with: &Authenticator, path, bytes: &[u8]| {
            with.decode::<Vec<String>>(path, bytes).is_ok()
        };
        assert!(opens(&own, "key/live/a", &stored));
        assert!(!opens(&own, "key/live/b", &stored));
        assert!(!opens(&own, "key/deleted/a", &stored));
        let others = [
            Authenticator { store: Id::random(), ..own.clone() },
            Authenticator { keys: [HmacKey::generate()].into(), ..own.clone() },
            Authenticator { epoch: 2, ..own.clone() },
            own.successor().accepting_from(2),
        ];
        assert!(!others.iter().any(|other| opens(other, "key/live/a", &stored)));
        assert!(opens(&own.successor(), "key/live/a", &stored));
        for bit in 0..stored.len() * 8 {
            let mut flipped = stored.clone();
            flipped[bit / 8] ^= 1 << (bit % 8);
            assert!(!opens(&own, "key/live/a", &flipped), "bit {bit}");
            assert!(!opens(&own, "key/live/a", &stored[..bit / 8]), "length {}", bit / 8);
        }
    }
}
