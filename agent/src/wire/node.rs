//! `/v1/node/status`. A `fault` is absent while all is well.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::BundleStatus;
use crate::audit::AuditStatus;

#[derive(Debug, Serialize, Deserialize)]
pub struct NodeStatus {
    pub version: String,
    pub started_at: Timestamp,
    /// Why `/v1/ready` fails.
    pub not_ready: Option<String>,
    /// Why the configuration on disk is not the one in force.
    pub reload_fault: Option<String>,
    pub hsm: HsmStatus,
    pub store: StoreStatus,
    /// Absent under inline policies.
    pub bundles: Option<BundleStatus>,
    pub audit: AuditStatus,
    pub certificate_expiry: Timestamp,
    pub ca_expiry: Option<Timestamp>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct HsmStatus {
    pub fault: Option<String>,
    /// Whether `hsm rewrap` has begun and not finished.
    pub rewrapping: bool,
    /// How long cached keys are still served if the HSM or the store stays silent.
    pub lease_seconds: u64,
    pub cached_keys: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct StoreStatus {
    /// Random, and the same on every node of a fleet. Unknown until the store has answered.
    pub id: Option<String>,
    pub fault: Option<String>,
    pub went_back: bool,
    pub versions_in_no_backup: u64,
    pub last_backup: Option<Timestamp>,
    /// The recovery key's fingerprint, if the store has one.
    pub recovery_key: Option<String>,
}
