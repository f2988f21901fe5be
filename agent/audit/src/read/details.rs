//! The details of the changes that decide who is served.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use jiff::Timestamp;
use kesbox_policy::{Attestation, Identity, PolicySource};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::entry::Entry;

#[derive(Deserialize)]
pub struct Configuration {
    pub root: Option<Identity>,
    /// With one, the policies come from its bundles.
    pub fleet: Option<String>,
    pub policies: BTreeMap<String, PolicySource>,
}

#[derive(Deserialize)]
pub struct Block {
    pub identity: Identity,
    #[serde(rename = "block")]
    pub id: String,
    pub at: Timestamp,
}

#[derive(Deserialize)]
pub struct BlockSource {
    /// Absent in the first release, where only the node that was asked logs a block.
    pub from_store: Option<bool>,
}

#[derive(Deserialize)]
pub struct Unblock {
    /// Given where the node learnt of it from the store, and may never load that bundle.
    pub lifted_by: Option<u64>,
}

#[derive(Deserialize)]
pub struct Signatures {
    pub signatures: [Attestation; 2],
}

pub fn details_of<T: DeserializeOwned>(entry: &Entry) -> Result<T> {
    serde_json::from_str(entry.details.map_or("null", |details| details.get()))
        .with_context(|| format!("the details of the change of {} cannot be read", entry.time))
}

/// The block that a change begins or ends.
pub fn block_in(entry: &Entry) -> Result<Option<Block>> {
    #[derive(Deserialize)]
    struct Details {
        block: Block,
    }
    let is_of_a_block =
        matches!(entry.action, Some("block" | "unblock")) && entry.details.is_some();
    is_of_a_block.then(|| details_of(entry).map(|Details { block }| block)).transpose()
}
