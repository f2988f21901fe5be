//! `/v1/node/status`. A `fault` is absent while all is well.

mod bundles;
mod standbys;

use std::collections::BTreeMap;

use jiff::Timestamp;
use kesbox_policy::Identity;
use serde::{Deserialize, Serialize};

pub use self::bundles::{Block, Blocked, BundleStatus, LoadedBundle};
pub use self::standbys::ConfiguredHsm;
use kesbox_audit::AuditStatus;

#[derive(Debug, Serialize, Deserialize)]
pub struct NodeStatus {
    pub version: String,
    pub started_at: Timestamp,
    /// Why `/v1/ready` fails.
    pub not_ready: Option<String>,
    /// Why the configuration on disk is not the one in force.
    pub reload_fault: Option<String>,
    /// By the name of each [`Fault`]. As text, since a later release may know more of them.
    #[serde(default)]
    pub faults: BTreeMap<String, String>,
    pub hsm: HsmStatus,
    pub store: StoreStatus,
    /// Absent if no continuous copy is kept.
    pub copy: Option<CopyStatus>,
    #[serde(default)]
    pub keys: KeysStatus,
    #[serde(default)]
    pub clients: ClientsStatus,
    #[serde(default)]
    pub disks: Vec<DiskStatus>,
    /// Absent under inline policies.
    pub bundles: Option<BundleStatus>,
    pub audit: AuditStatus,
    pub certificate_expiry: Timestamp,
    pub ca_expiry: Option<Timestamp>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct HsmStatus {
    /// Why none of the HSMs works.
    pub fault: Option<String>,
    #[serde(default)]
    pub configured: Vec<ConfiguredHsm>,
    /// Key versions that are not wrapped under each of the store's wrapping keys.
    #[serde(default)]
    pub versions_missing_a_copy: u64,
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
    #[serde(default)]
    pub format: Option<u8>,
    /// Whether a replacement of the store key has begun and not finished.
    #[serde(default)]
    pub accepts_earlier_key: bool,
    pub versions_in_no_backup: u64,
    pub last_backup: Option<Timestamp>,
    /// The recovery key's fingerprint, if the store has one.
    pub recovery_key: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct CopyStatus {
    /// Absent on a node that lacks `backup.to`, though its store keeps a copy.
    pub place: Option<String>,
    /// Absent while no sound copy is known.
    pub writes_behind: Option<u64>,
    pub checked_at: Option<Timestamp>,
    pub repairs: u64,
}

/// Each list holds only the first few of its count.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct KeysStatus {
    /// Keys that have missed the rotation that the bundle schedules.
    pub overdue_count: u64,
    pub overdue: Vec<String>,
    /// Names that were deleted and created again, each with the versions that can be restored.
    pub reused_count: u64,
    pub reused: BTreeMap<String, Vec<u32>>,
}

impl KeysStatus {
    /// One entry of `reused` in words.
    pub fn reuse(name: &str, versions: &[u32]) -> String {
        let numbers = Vec::from_iter(versions.iter().map(u32::to_string)).join(", ");
        format!(
            "key '{name}' was deleted and created again; its earlier data opens only after \
             `kesbox key restore {name}` (deleted versions that can be restored: {numbers})"
        )
    }
}

/// Known clients whose certificates are near their end, or past it. The list holds the first few.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct ClientsStatus {
    pub expiring_count: u64,
    pub expiring: Vec<ExpiringClient>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ExpiringClient {
    pub identity: Identity,
    pub label: Option<String>,
    pub expiry: Timestamp,
    /// It is the CA's certificate in the bundle that ends, so the remedy needs the signers.
    pub is_of_issuer: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct DiskStatus {
    /// `state` or `store`.
    pub holds: String,
    pub free_bytes: u64,
    pub size_bytes: u64,
}

/// Each with its cause in words.
pub type Faults = BTreeMap<Fault, String>;

/// What stops changes or endangers keys, though the node may still be ready.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    HsmMissing,
    CopiesMissing,
    KeysUnreadable,
    StoreHung,
    StoreFull,
    StoreReadOnly,
    StoreUnwritable,
    MemoryUnwritable,
    DiskNearlyFull,
    NoRoomForChanges,
    MovingFromKes,
    CopyFailing,
}

impl Fault {
    pub const ALL: [Self; 12] = [
        Self::HsmMissing,
        Self::CopiesMissing,
        Self::KeysUnreadable,
        Self::StoreHung,
        Self::StoreFull,
        Self::StoreReadOnly,
        Self::StoreUnwritable,
        Self::MemoryUnwritable,
        Self::DiskNearlyFull,
        Self::NoRoomForChanges,
        Self::MovingFromKes,
        Self::CopyFailing,
    ];

    /// In `status`, `doctor`, the metric's label and the alerts.
    pub fn name(self) -> &'static str {
        match self {
            Self::HsmMissing => "hsm_missing",
            Self::CopiesMissing => "copies_missing",
            Self::KeysUnreadable => "keys_unreadable",
            Self::StoreHung => "store_hung",
            Self::StoreFull => "store_full",
            Self::StoreReadOnly => "store_read_only",
            Self::StoreUnwritable => "store_unwritable",
            Self::MemoryUnwritable => "memory_unwritable",
            Self::DiskNearlyFull => "disk_nearly_full",
            Self::NoRoomForChanges => "no_room_for_changes",
            Self::MovingFromKes => "moving_from_kes",
            Self::CopyFailing => "copy_failing",
        }
    }
}
