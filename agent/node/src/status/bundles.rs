//! Replies about signed bundles and blocked identities.

use jiff::Timestamp;
use kesbox_policy::{Attestation, Digest, Identity};
use serde::{Deserialize, Serialize};

/// The `bundles` part of `/v1/node/status`. A `fault` is absent while all is well.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BundleStatus {
    pub fleet: String,
    pub active: Option<LoadedBundle>,
    /// The digest of the trust in force.
    pub trust: Digest,
    pub blocked: Vec<Block>,
    /// Why the latest poll brought no acceptable bundle.
    pub artifact_fault: Option<String>,
    /// Why the node and the key store disagree on the last bundle or the blocks.
    pub record_fault: Option<String>,
    /// Why the trust file on disk is not the one in force.
    pub trust_fault: Option<String>,
    /// The active bundle's deny rules that forbid less than they appear to.
    pub rule_fault: Option<String>,
    pub last_good_poll: Option<Timestamp>,
    /// This and the next two count from the node's start.
    pub failed_polls: u64,
    pub loads: u64,
    pub trust_changes: u64,
}

/// The active bundle, and the reply of `/v1/bundle/push`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LoadedBundle {
    pub digest: Digest,
    pub version: u64,
    pub author: String,
    pub ticket: String,
    pub signatures: Vec<Attestation>,
    pub loaded_at: Timestamp,
}

/// The reply of `/v1/identity/block/`: the block, and whose access it has ended.
#[derive(Debug, Serialize, Deserialize)]
pub struct Blocked {
    #[serde(flatten)]
    pub block: Block,
    #[serde(default)]
    pub admin: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub policy: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub label: Option<String>,
    /// The client, named by its issuer, that has used the blocked key and may use another.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key_of: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Block {
    pub identity: Identity,
    /// The random ID that a bundle must name to lift this block.
    pub block: String,
    pub at: Timestamp,
    pub by: Identity,
}
