//! Replies and requests of the key routes.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// `/v1/key/describe/`, and the reply to rotate and restore.
#[derive(Debug, Serialize, Deserialize)]
pub struct KeyInfo {
    pub name: String,
    pub algorithm: String,
    pub created_at: Timestamp,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub created_by: String,
    /// A describe leaves out this and what follows, unless it is asked for details.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub version: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub version_created_at: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub version_created_by: Option<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub protected: bool,
}

/// `/v1/key/list/` and `/v1/policy/list/`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Names {
    pub names: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub continue_at: Option<String>,
}

/// `/v1/key/versions/`: the live and the deleted versions. Retire and purge reply with theirs.
#[derive(Debug, Serialize, Deserialize)]
pub struct KeyVersions {
    pub name: String,
    pub versions: Vec<KeyVersion>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct KeyVersion {
    /// Counts from 1 for each name, and is never used twice. The first release sent none.
    #[serde(default)]
    pub number: u32,
    pub id: String,
    pub state: VersionState,
    pub algorithm: String,
    pub created_at: Timestamp,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub created_by: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deleted_at: Option<Timestamp>,
    /// The ID that a purge entry must name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deletion: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_used_at: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum VersionState {
    /// Encrypts and decrypts.
    Current,
    /// Only decrypts.
    Previous,
    Deleted,
}

/// Numbers or IDs, for retire, purge and restore. A restore of none undoes the latest deletion.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct VersionChoice {
    #[serde(default)]
    pub versions: Vec<String>,
}
