//! What can go wrong, as callers see it and as the worker reports it.

use serde::{Deserialize, Serialize};

/// Why the HSM did not do what was asked.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum HsmError {
    /// An outage. Reconnection goes on in the background.
    #[error("the HSM is unavailable: {0}")]
    Unavailable(String),
    /// The HSM works and refuses this record.
    #[error("the HSM refuses the record: it is damaged, was moved, or was wrapped by another key")]
    RecordRefused,
    /// The HSM works, but does not open the canary.
    #[error(
        "{0} is not the key that wraps this store's records; attach the right token, or correct \
         hsm.key"
    )]
    WrongKey(String),
    #[error("{0}")]
    PinRejected(String),
    #[error("{0}")]
    Misconfigured(String),
}

/// A failure of the token, before the canary has said who is to blame.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Fault {
    /// The connection or login is gone; only a new worker helps.
    Broken(String),
    /// Either the input is bad or the token is sick. Tokens use the same codes for both.
    Ambiguous(String),
    /// The token has run out of something that it may get back.
    Exhausted(String),
    Pin(String),
    Misconfigured(String),
    /// The library shows no such key. Some show only the keys that were there when they started.
    NoKey(String),
}

impl From<Fault> for HsmError {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::Broken(why) | Fault::Ambiguous(why) | Fault::Exhausted(why) => {
                Self::Unavailable(why)
            }
            Fault::Pin(why) => Self::PinRejected(why),
            Fault::Misconfigured(why) | Fault::NoKey(why) => Self::Misconfigured(why),
        }
    }
}
