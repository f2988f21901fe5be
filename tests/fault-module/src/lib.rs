//! A PKCS#11 module that passes calls to SoftHSM2, and misbehaves on request.
//!
//! The variable [`FOLDER_VARIABLE`] names a folder. Before each call the module reads [`Faults`]
//! from [`FAULTS_FILE`] there, and adds a byte for the call to [`CALLS_FILE`].

mod control;
mod exports;

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub const FOLDER_VARIABLE: &str = "KESBOX_FAULT_FOLDER";
pub const FAULTS_FILE: &str = "faults.json";
pub const CALLS_FILE: &str = "calls";
pub const SOFTHSM: &str = "/usr/lib/softhsm/libsofthsm2.so";

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Faults {
    /// Added to each [`Call`].
    pub latency: Duration,
    pub fault: Option<Fault>,
    /// Limits `fault` to one kind of call.
    pub only: Option<Call>,
    pub gcm: Gcm,
    /// The token makes the same IV every time.
    pub repeat_iv: bool,
    /// RSA keys stop at 2,048 bits.
    pub small_rsa: bool,
    /// Key handles now mean the key with this label, as after a token was swapped unnoticed.
    pub impostor: Option<String>,
    /// A process that starts now never sees a key, like one that caches the list of an empty token.
    pub lists_no_keys: bool,
    /// As on NetHSM: each session needs its own login, and a wrong PIN has another code.
    pub login_per_session: bool,
    /// As openCryptoki does, the token gives its time in a form that PKCS#11 does not have.
    pub odd_clock: bool,
    /// As on YubiHSM and NetHSM, what a key may do cannot be changed.
    pub fixed_attributes: bool,
    /// `CKF_` flags added to the token's.
    pub token_flags: u64,
}

/// The calls that would cross the network to a real HSM. Length queries are not among them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Call {
    Initialize,
    Login,
    Find,
    Encrypt,
    Decrypt,
    Sign,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fault {
    /// Calls wait until the fault is lifted, and then go on.
    Pause,
    /// Calls never return, as when a firewall has dropped the connection.
    Hang,
    /// The library takes its process down.
    Crash,
    /// Calls return this `CKR_` code.
    Code(u64),
    /// Calls succeed with random output.
    Garbage,
    /// The library prints to standard output, and otherwise works.
    Chatter,
}

/// Whose AES-GCM to imitate, going by the vendors' manuals.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Gcm {
    #[default]
    SoftHsm,
    /// CloudHSM and nShield: the token overwrites a zero IV.
    WrittenBack,
    /// Luna in FIPS mode: no IV goes in, and 16 bytes follow the tag.
    Appended,
    /// Google's own mechanism, which writes the IV back only during `C_Encrypt`. Any failure to
    /// decrypt is `CKR_DEVICE_ERROR`.
    Google,
    Absent,
}
