//! One line of the log, parsed without copying.

use std::borrow::Cow;

use anyhow::{Result, ensure};
use kesbox_policy::Request;
use serde::Deserialize;
use serde_json::value::RawValue;

/// The fields of all kinds of record. Those that a record lacks are `None` or empty.
/// Its text comes from clients and files, so it must be escaped before it is shown.
#[derive(Debug, Deserialize)]
pub struct Entry<'a> {
    /// The record as it is stored, without its newline.
    #[serde(skip)]
    pub line: &'a str,
    /// RFC 3339 in UTC, with six decimals.
    pub time: &'a str,
    /// `None` for a request.
    pub event: Option<&'a str>,
    pub identity: Option<&'a str>,
    pub address: Option<&'a str>,
    #[serde(default, borrow)]
    pub method: Cow<'a, str>,
    #[serde(default, borrow)]
    pub path: Cow<'a, str>,
    /// The path's whole length, if it has been cut.
    pub path_length: Option<u64>,
    pub status: Option<u16>,
    pub duration_us: Option<u64>,
    /// The key version that encrypted or decrypted.
    pub key_version: Option<u32>,
    /// The versions that decrypted in a rewrap or a bulk call.
    #[serde(default)]
    pub opened_versions: Vec<u32>,
    #[serde(default, borrow)]
    pub rule: Cow<'a, str>,
    pub policy_bundle_sha256: Option<&'a str>,
    /// How many requests a `counted` event stands for.
    pub count: Option<u64>,

    /// Joins a `change` event to its `outcome`.
    pub id: Option<&'a str>,
    pub action: Option<&'a str>,
    #[serde(default, borrow)]
    key: Cow<'a, str>,
    pub uid: Option<u32>,
    #[serde(borrow)]
    pub details: Option<&'a RawValue>,
    pub outcome: Option<&'a str>,
    #[serde(default, borrow)]
    pub error: Cow<'a, str>,
}

impl<'a> Entry<'a> {
    pub(super) fn parse(line: &'a [u8]) -> Result<Self> {
        let line = str::from_utf8(line)?;
        let mut entry: Self = serde_json::from_str(line)?;
        ensure!(entry.event.is_some() || entry.status.is_some(), "it has no event and no status");
        entry.line = line;
        Ok(entry)
    }

    pub fn is_request(&self) -> bool {
        self.event.is_none()
    }

    /// The name of the key that a request or change is about.
    pub fn key(&self) -> Option<&str> {
        if !self.is_request() {
            return Some(&*self.key).filter(|key| !key.is_empty());
        }
        let request = Request::parse(&self.path)?;
        let is_on_a_key = self.path.starts_with("/v1/key/") && !request.operation().is_listing();
        is_on_a_key.then(|| request.argument())
    }
}
