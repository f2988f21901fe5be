//! What a client and an appliance say to each other.
//!
//! After the TLS handshake the client sends the 32 bytes of [`Code::digest`], or zeros. Control
//! admits it with an empty message, and then answers one [`Request`].

use std::collections::BTreeMap;
use std::net::IpAddr;

use jiff::Timestamp;
use kesbox_policy::Digest;
use serde::{Deserialize, Serialize};

pub use super::credentials::{Code, Fingerprint};
use super::remote::Operation;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// Answered with a [`Status`].
    Status,
    /// Followed by signed settings, and answered with the seconds in which to confirm them.
    Enrol(Enrolment),
    /// Likewise, once it is enrolled.
    Apply,
    /// Followed by a signed update and, once that is accepted, by its files.
    Update,
    /// Answered with a [`Verdict`].
    Confirm(Change),
    /// Answered with [`Shares`].
    Shares,
    /// Answered with the sealed disk key; the client then sends the key itself.
    Unlock,
    Reboot,
    Remote(Operation),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Enrolment {
    pub name: String,
    pub store: StoreSetup,
    /// Whether to keep the wrapping key in the built-in SoftHSM.
    pub trial_token: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StoreSetup {
    Create,
    Join,
    /// No store yet: one is to be restored or recovered.
    Empty,
}

/// Something that is undone unless an operator reaches the appliance afterwards.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    Settings(Digest),
    Update(u64),
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Confirmed,
    NotYet(String),
    Undone(String),
}

/// Recovery shares, each encrypted to its custodian, by file name.
#[derive(Serialize, Deserialize)]
pub struct Shares {
    pub store: BTreeMap<String, String>,
    pub disk: BTreeMap<String, String>,
}

#[derive(Serialize, Deserialize)]
pub struct Status {
    /// Why the encrypted state is closed, if it is.
    pub locked: Option<String>,
    /// Absent until the appliance is enrolled.
    pub settings: Option<SettingsStatus>,
    pub on_trial: Option<Change>,
    /// Why the latest settings on trial were undone, if they were, since the last boot.
    pub settings_undone: Option<String>,
    /// Why the custodians' shares of the disk's key could not be issued or checked.
    pub disk_recovery_fault: Option<String>,
    /// Why images other than the confirmed one may still open the disk.
    pub disk_binding_fault: Option<String>,
    pub version: u64,
    /// The version of the latest update, if the appliance went back from it.
    pub rolled_back: Option<u64>,
    pub agent: Health,
    pub agent_says: String,
    pub failed_units: Vec<String>,
    pub addresses: Vec<IpAddr>,
    pub time: Timestamp,
    pub time_synchronised: bool,
    pub free_bytes: u64,
    /// The age key to which secrets in settings are encrypted.
    pub sealing_key: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct SettingsStatus {
    pub name: String,
    pub fleet: String,
    pub version: u64,
    pub digest: Digest,
}

/// How well the agent is doing, from worst to best.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Health {
    Down,
    /// Running, but without its HSM, its store or a policy bundle.
    Up,
    Ready,
}
