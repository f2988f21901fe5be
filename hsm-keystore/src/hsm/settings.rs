//! Which key to use, how to reach it and how it wraps.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{HsmError, KeyUri};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HsmSettings {
    pub key: KeyUri,
    pub worker: Worker,
    pub mechanism: Mechanism,
    /// Whether its keys may leave the token under another key. YubiHSM 2 backs up no others.
    pub is_exportable: bool,
    /// How long one operation may take before the worker is replaced.
    pub timeout: Duration,
    /// How many operations run at once.
    pub sessions: usize,
}

/// Who starts the process that loads the vendor's library.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Worker {
    /// We do. `module` is a path, or a name in the system's usual module folders.
    Child { module: PathBuf, pin_file: PathBuf, env: BTreeMap<String, String> },
    /// systemd does, for each connection to this socket. We never see the module or the PIN.
    Socket(PathBuf),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Mechanism {
    AesGcm(IvSource),
    RsaOaep(OaepHash),
}

/// Who makes a GCM IV, and where it is found afterwards.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum IvSource {
    Caller,
    /// The token overwrites the twelve zero bytes that we pass.
    WrittenBack,
    /// We pass no IV, and the token puts one after the tag.
    Appended,
    /// Google's own mechanism, which writes the IV back.
    Google,
}

/// Stored in records: add variants only at the end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum OaepHash {
    Sha256,
    Sha1,
}

impl HsmSettings {
    pub const MAX_SESSIONS: usize = 256;
    pub const MAX_TIMEOUT: Duration = Duration::from_secs(600);
    /// Short enough for service to return within 5 s of an HSM that hung.
    pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(3);

    pub fn new(key: KeyUri, worker: Worker) -> Self {
        let timeout = Self::DEFAULT_TIMEOUT;
        Self {
            key,
            worker,
            mechanism: Mechanism::default(),
            is_exportable: false,
            timeout,
            sessions: 32,
        }
    }

    pub(super) fn validate(&self) -> Result<(), HsmError> {
        let problem = if !(1..=Self::MAX_SESSIONS).contains(&self.sessions) {
            format!("hsm.sessions must be between 1 and {}", Self::MAX_SESSIONS)
        } else if self.timeout.is_zero() || self.timeout > Self::MAX_TIMEOUT {
            format!("hsm.timeout must be above zero and at most {:?}", Self::MAX_TIMEOUT)
        } else {
            return Ok(());
        };
        Err(HsmError::Misconfigured(problem))
    }
}

impl Mechanism {
    /// Every mechanism, best first.
    pub const ALL: [Self; 6] = [
        Self::AesGcm(IvSource::Caller),
        Self::AesGcm(IvSource::WrittenBack),
        Self::AesGcm(IvSource::Appended),
        Self::AesGcm(IvSource::Google),
        Self::RsaOaep(OaepHash::Sha256),
        Self::RsaOaep(OaepHash::Sha1),
    ];

    fn name(self) -> &'static str {
        match self {
            Self::AesGcm(IvSource::Caller) => "aes-gcm",
            Self::AesGcm(IvSource::WrittenBack) => "aes-gcm-token-iv",
            Self::AesGcm(IvSource::Appended) => "aes-gcm-appended-iv",
            Self::AesGcm(IvSource::Google) => "aes-gcm-google",
            Self::RsaOaep(OaepHash::Sha256) => "rsa-oaep-sha256",
            Self::RsaOaep(OaepHash::Sha1) => "rsa-oaep-sha1",
        }
    }
}

impl Default for Mechanism {
    fn default() -> Self {
        Self::AesGcm(IvSource::Caller)
    }
}

impl fmt::Display for Mechanism {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Mechanism {
    type Err = HsmError;

    fn from_str(text: &str) -> Result<Self, HsmError> {
        // CloudHSM writes the IV back, like others.
        let text =
            if text.eq_ignore_ascii_case("aes-gcm-cloudhsm") { "aes-gcm-token-iv" } else { text };
        Self::ALL.into_iter().find(|known| known.name().eq_ignore_ascii_case(text)).ok_or_else(
            || {
                let known = Self::ALL.map(Self::name).join(", ");
                HsmError::Misconfigured(format!("unknown mechanism {text:?}; use one of {known}"))
            },
        )
    }
}
