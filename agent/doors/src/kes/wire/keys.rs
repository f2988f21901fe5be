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
}

/// `/v1/key/list/` and `/v1/policy/list/`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Names {
    pub names: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub continue_at: Option<String>,
}

/// `/v1/key/versions/`: the live and the deleted versions. Purge replies with those it destroyed.
#[derive(Debug, Serialize, Deserialize)]
pub struct KeyVersions {
    pub name: String,
    pub versions: Vec<KeyVersion>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct KeyVersion {
    /// The random ID by which a purge names this version.
    pub id: String,
    pub state: VersionState,
    pub algorithm: String,
    pub created_at: Timestamp,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub created_by: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deleted_at: Option<Timestamp>,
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

/// The body of `/v1/key/purge/`, and of `/v1/key/restore/`, where no versions means all.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct VersionChoice {
    #[serde(default)]
    pub versions: Vec<String>,
}
