//! Bodies of the policy and identity routes.

use std::collections::BTreeMap;

use jiff::Timestamp;
use kesbox_node::status::Block;
use serde::{Deserialize, Serialize};

/// KES sends rules as the keys of an object: `{"/v1/status":{}}`.
pub type RuleSet = BTreeMap<String, NoFields>;

#[derive(Debug, Serialize, Deserialize)]
pub struct NoFields {}

/// `/v1/policy/read/`; `/v1/policy/describe/` leaves the rules out.
#[derive(Debug, Serialize, Deserialize)]
pub struct PolicyInfo {
    pub name: String,
    #[serde(default, skip_serializing_if = "RuleSet::is_empty")]
    pub allow: RuleSet,
    #[serde(default, skip_serializing_if = "RuleSet::is_empty")]
    pub deny: RuleSet,
    pub created_at: Timestamp,
    pub created_by: String,
}

/// `/v1/identity/self/describe`; `/v1/identity/describe/` leaves the identity and rules out.
#[derive(Debug, Serialize, Deserialize)]
pub struct IdentityInfo {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub identity: Option<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub admin: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub policy: Option<String>,
    #[serde(default, skip_serializing_if = "RuleSet::is_empty")]
    pub allow: RuleSet,
    #[serde(default, skip_serializing_if = "RuleSet::is_empty")]
    pub deny: RuleSet,
    pub created_at: Timestamp,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub created_by: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub label: Option<String>,
    /// With this, `created_at` is that bundle's date; without, the server's start.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bundle_version: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub blocked: Option<Block>,
}

/// Stands for the identity in the path of a block whose body names it.
pub const BY_NAME: &str = "named";

/// The optional body of `/v1/identity/block/`.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct BlockRequest {
    /// A label, or an identity's first digits.
    pub name: Option<String>,
    pub force: bool,
}

/// `/v1/identity/list/`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Identities {
    pub identities: Vec<String>,
    #[serde(default)]
    pub continue_at: String,
}
