//! The trust file as plain data, and the checks that make it a [`Trust`](super::Trust).

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::marker::PhantomData;

use serde::{Deserialize, Deserializer, Serialize, de};

use super::{KeyVersion, PublicKey, Role, TrustError};
use crate::text::{is_plain_text, is_valid_name};

/// The largest trust file, in bytes.
pub const MAX_TRUST_SIZE: u64 = 1 << 20;

/// A trust file that may be edited freely. [`Trust::new`](super::Trust::new) checks it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TrustFile {
    pub trusted_signers: Vec<Signer>,
    pub require_both: bool,
    /// By role or by signer. Where both apply, the higher counts.
    #[serde(deserialize_with = "without_repeats")]
    pub min_key_versions: BTreeMap<String, u32>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Signer {
    /// Its last word is the signer's role.
    pub name: String,
    /// The person who holds the keys.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub holder: Option<String>,
    #[serde(deserialize_with = "without_repeats")]
    pub key_versions: BTreeMap<KeyVersion, PublicKey>,
}

impl Default for TrustFile {
    fn default() -> Self {
        Self { trusted_signers: Vec::new(), require_both: true, min_key_versions: BTreeMap::new() }
    }
}

impl Signer {
    pub fn is_held_by(&self, name: &str) -> bool {
        self.holder.as_deref().is_some_and(|holder| is_same_person(holder, name))
    }
}

/// Letter case and spaces make no difference.
pub(crate) fn is_same_person(one: &str, another: &str) -> bool {
    person(one) == person(another)
}

impl TrustFile {
    pub(super) fn check(&self) -> Result<(), TrustError> {
        if !self.require_both {
            return Err(TrustError::SingleControl);
        }
        let mut names = BTreeSet::new();
        let (mut keys, mut holders) = (Owners::default(), Owners::default());
        for signer in &self.trusted_signers {
            let name = &signer.name;
            let role = Role::of_signer(name).filter(|_| is_valid_name(name));
            let role = role.ok_or_else(|| TrustError::SignerName(name.clone()))?;
            if !names.insert(name) {
                return Err(TrustError::RepeatedSigner(name.clone()));
            }
            for key in signer.key_versions.values() {
                keys.claim(key.to_string(), role, name, TrustError::KeyInBothRoles)?;
            }
            if let Some(holder) = &signer.holder {
                if holder.trim().is_empty() || !is_plain_text(holder) {
                    return Err(TrustError::Holder(holder.clone()));
                }
                holders.claim(person(holder), role, name, TrustError::HolderInBothRoles)?;
            }
        }
        // A misspelt name would leave the old key trusted.
        let is_known = |name: &&String| names.contains(name) || name.parse::<Role>().is_ok();
        match self.min_key_versions.keys().find(|name| !is_known(name)) {
            Some(name) => Err(TrustError::UnknownMinimum(name.clone())),
            None => Ok(()),
        }
    }
}

fn person(name: &str) -> String {
    name.to_lowercase().split_whitespace().collect()
}

/// The first signer seen with each key or holder.
#[derive(Default)]
struct Owners<'a>(BTreeMap<String, (Role, &'a str)>);

impl<'a> Owners<'a> {
    fn claim(
        &mut self,
        thing: String,
        role: Role,
        signer: &'a str,
        shared: fn(String, String) -> TrustError,
    ) -> Result<(), TrustError> {
        let (first_role, first) = *self.0.entry(thing).or_insert((role, signer));
        if first_role == role { Ok(()) } else { Err(shared(first.to_owned(), signer.to_owned())) }
    }
}

/// Reads a map, refusing a repeated key: a reader would see the first value and we the last.
fn without_repeats<'de, D, K, V>(deserializer: D) -> Result<BTreeMap<K, V>, D::Error>
where
    D: Deserializer<'de>,
    K: Deserialize<'de> + Ord + fmt::Display,
    V: Deserialize<'de>,
{
    struct Visitor<K, V>(PhantomData<(K, V)>);

    impl<'de, K, V> de::Visitor<'de> for Visitor<K, V>
    where
        K: Deserialize<'de> + Ord + fmt::Display,
        V: Deserialize<'de>,
    {
        type Value = BTreeMap<K, V>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("an object")
        }

        fn visit_map<A: de::MapAccess<'de>>(self, mut entries: A) -> Result<Self::Value, A::Error> {
            let mut map = BTreeMap::new();
            while let Some((key, value)) = entries.next_entry()? {
                if map.contains_key(&key) {
                    return Err(de::Error::custom(format_args!("duplicate key `{key}`")));
                }
                map.insert(key, value);
            }
            Ok(map)
        }
    }

    deserializer.deserialize_map(Visitor(PhantomData))
}
