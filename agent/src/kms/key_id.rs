//! The `key_id` that Kubernetes stores beside each object. Every later release must read it.

use std::fmt;

use kesbox_policy::is_valid_name;
use serde::{Deserialize, Serialize};

const PREFIX: &str = "kesbox1:";

/// One version of one key.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Version {
    pub key: String,
    pub number: u32,
    /// In Unix microseconds. A store that has gone back gives a number to a second version.
    pub created: i64,
}

#[derive(Debug, PartialEq, Eq)]
pub struct KeyId {
    pub version: Version,
    /// How often the version has been the current one. Kubernetes forbids an ID to return.
    pub turn: usize,
}

impl KeyId {
    pub fn parse(text: &str) -> Option<Self> {
        let mut parts = text.strip_prefix(PREFIX)?.split(':');
        let key = parts.next().filter(|key| is_valid_name(key))?.to_owned();
        let (number, created) = (parts.next()?.parse().ok()?, parts.next()?.parse().ok()?);
        let turn = parts.next()?.parse().ok()?;
        let id = Self { version: Version { key, number, created }, turn };
        (id.to_string() == text).then_some(id)
    }
}

impl fmt::Display for KeyId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { version: Version { key, number, created }, turn } = self;
        write!(f, "{PREFIX}{key}:{number}:{created}:{turn}")
    }
}
