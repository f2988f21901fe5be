//! `manifest.json`: what a bundle is, who it is for, and what it permits beyond its policies.

use std::collections::BTreeSet;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{BundleError, KeyRule, Purge, parse_json};
use crate::identity::Identity;
use crate::text::{MAX_TEXT_LENGTH, Quoted, is_plain_text, is_valid_name};

pub(super) const PATH: &str = "manifest.json";
/// A manifest is parsed before any signature is checked, and takes many times its size in memory.
const MAX_SIZE: usize = 1 << 20;

/// An unknown field is an error: nobody should sign, or load, what they cannot be shown.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Manifest {
    pub format: u32,
    pub kind: String,
    pub fleet: String,
    /// Rises with each bundle of a fleet.
    pub version: u64,
    pub created_at: Timestamp,
    pub author: String,
    pub ticket: String,
    /// The root identity, or any other word, such as `disabled`, for none.
    pub root: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source_commit: Option<String>,
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub framework_refs: BTreeSet<String>,
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub keys: BTreeSet<KeyRule>,
    /// The deleted key versions that may be destroyed.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub purge: BTreeSet<Purge>,
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub unblock: BTreeSet<Unblock>,
    /// Lets a store that was rebuilt from a copy serve. Each rebuilding draws a new ID, so no
    /// bundle that was signed before it can name that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resumes: Option<String>,
}

/// Lifts one block. It names the block's random ID, so it cannot lift a later block of the same
/// identity, however long it stays in the sources.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(
    deny_unknown_fields,
    expecting = "`identity` and `block`, as `identity block` printed them"
)]
pub struct Unblock {
    pub identity: Identity,
    pub block: String,
}

impl Manifest {
    /// The format that this release writes.
    pub const FORMAT: u32 = 1;
    /// The `kind` of a bundle of policies.
    pub const POLICY: &'static str = "policy";

    /// A policy bundle's manifest with nothing optional in it.
    pub fn new(
        fleet: &str,
        version: u64,
        created_at: Timestamp,
        author: &str,
        ticket: &str,
        root: Option<Identity>,
    ) -> Self {
        Self {
            format: Self::FORMAT,
            kind: Self::POLICY.to_owned(),
            fleet: fleet.to_owned(),
            version,
            created_at,
            author: author.to_owned(),
            ticket: ticket.to_owned(),
            root: root.map_or_else(|| "disabled".to_owned(), |root| root.to_string()),
            source_commit: None,
            framework_refs: BTreeSet::new(),
            keys: BTreeSet::new(),
            purge: BTreeSet::new(),
            unblock: BTreeSet::new(),
            resumes: None,
        }
    }

    pub fn root_identity(&self) -> Option<Identity> {
        self.root.parse().ok()
    }

    pub(super) fn parse(file: &[u8]) -> Result<Self, BundleError> {
        #[derive(Deserialize)]
        struct Format {
            format: u32,
        }
        if file.len() > MAX_SIZE {
            let reason = format!("it is over the limit of {MAX_SIZE} bytes");
            return Err(BundleError::malformed(PATH, reason));
        }
        match parse_json::<Format>(PATH, file)?.format {
            Self::FORMAT => {}
            other => return Err(BundleError::UnknownFormat(other)),
        }
        let manifest: Self = parse_json(PATH, file)?;
        manifest.check()?;
        Ok(manifest)
    }

    fn check(&self) -> Result<(), BundleError> {
        let refuse = |field, reason| Err(BundleError::Manifest { field, reason });
        for (field, name) in [("kind", &self.kind), ("fleet", &self.fleet)] {
            if !is_valid_name(name) {
                return refuse(
                    field,
                    format!("{} must be 1 to 80 of A-Z a-z 0-9 _ -", Quoted(name)),
                );
            }
        }
        if self.version == 0 {
            return refuse("version", "must be at least 1".to_owned());
        }
        let is_id = |id: &&String| {
            id.len() == 32 && id.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'))
        };
        if let Some(id) = self.resumes.iter().find(|id| !is_id(id)) {
            let rule = "must be the 32 hexadecimal digits that the recovery or the restore printed";
            return refuse("resumes", format!("{} {rule}", Quoted(id)));
        }
        KeyRule::check_all(&self.keys).or_else(|reason| refuse("keys", reason))?;
        self.purge.iter().try_for_each(Purge::check).or_else(|reason| refuse("purge", reason))?;
        let texts = [("author", &self.author), ("ticket", &self.ticket), ("root", &self.root)]
            .into_iter()
            .chain(self.source_commit.iter().map(|text| ("source_commit", text)))
            .chain(self.framework_refs.iter().map(|text| ("framework_refs", text)))
            .chain(self.purge.iter().filter_map(|entry| match entry {
                Purge::Bare(text) => Some(("purge", text)),
                Purge::Version(_) => None,
            }))
            .chain(self.unblock.iter().map(|unblock| ("unblock", &unblock.block)));
        for (field, text) in texts {
            if text.trim().is_empty() || !is_plain_text(text) {
                let rule = format!("must be one line of 1 to {MAX_TEXT_LENGTH} visible bytes");
                return refuse(field, format!("{} {rule}", Quoted(text)));
            }
        }
        Ok(())
    }
}
