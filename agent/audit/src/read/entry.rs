//! One line of the log, parsed without copying.

use std::borrow::Cow;
use std::sync::LazyLock;

use anyhow::{Result, ensure};
use kesbox_policy::Request;
use memchr::memmem::Finder;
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
    /// The hash of the key that was used, where the identity is that of a name.
    pub client_key: Option<&'a str>,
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
    /// Where a count or a gap ends.
    pub until: Option<&'a str>,
    /// Whose log it is from. Empty only in a file of lines that does not say.
    #[serde(default, borrow)]
    pub node: Cow<'a, str>,
    /// Only in a file of lines. Otherwise see [`Labels`](crate::Labels).
    pub(crate) label: Option<String>,
    /// Whether `node` is the reader's knowledge, and is not in `line`.
    #[serde(skip)]
    pub(crate) lacks_node: bool,

    /// Joins a `change` event to its `outcome`.
    pub id: Option<&'a str>,
    pub action: Option<&'a str>,
    #[serde(default, borrow)]
    pub(super) key: Cow<'a, str>,
    pub uid: Option<u32>,
    #[serde(borrow)]
    pub details: Option<&'a RawValue>,
    pub outcome: Option<&'a str>,
    #[serde(default, borrow)]
    pub error: Cow<'a, str>,
}

impl<'a> Entry<'a> {
    pub(crate) fn parse(line: &'a [u8]) -> Result<Self> {
        let line = str::from_utf8(line)?;
        let mut entry: Self = serde_json::from_str(line)?;
        ensure!(entry.event.is_some() || entry.status.is_some(), "it has no event and no status");
        entry.line = line;
        Ok(entry)
    }

    pub fn is_request(&self) -> bool {
        self.event.is_none()
    }

    /// How many requests it stands for.
    pub fn requests(&self) -> u64 {
        self.count.unwrap_or(self.is_request().into())
    }

    pub fn last_time(&self) -> &'a str {
        self.until.unwrap_or(self.time)
    }

    /// A request that names a version has used the key, whatever came of it afterwards.
    pub fn has_succeeded(&self) -> bool {
        self.status.is_some_and(|status| status < 300)
            || self.key_version.is_some()
            || !self.opened_versions.is_empty()
    }

    /// Whether it is a [`Gap`](crate::Gap) that a query has printed.
    pub fn is_gap(&self) -> bool {
        matches!(self.event, Some("gap" | "counts_only"))
    }

    /// The name of the key that a request, count or change is about.
    pub fn key(&self) -> Option<&str> {
        if self.action.is_some() {
            return Some(&*self.key).filter(|key| !key.is_empty());
        }
        let request = Request::parse(&self.path)?;
        let is_on_a_key = self.path.starts_with("/v1/key/") && !request.operation().is_listing();
        Some(request.argument()).filter(|name| is_on_a_key && !name.is_empty())
    }
}

/// The identity of a request or a count, without the cost of parsing. It is their first field of
/// that name, and text from a client cannot hold a bare quote.
pub fn identity_in(line: &[u8]) -> Option<&[u8]> {
    const FIELD: &[u8] = br#","identity":""#;
    static FINDER: LazyLock<Finder> = LazyLock::new(|| Finder::new(FIELD));
    line[FINDER.find(line)? + FIELD.len()..].get(..64)
}
