//! Why a request was not served. Each door has its own words and statuses for these.

use kesbox_keystore::KeyError;
use kesbox_policy::Rate;

use crate::rules::RulesError;

pub type Result<T, E = Failure> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("the audit log cannot be written")]
    Unaudited(#[source] Option<anyhow::Error>),
    #[error("the server is stopping")]
    Stopping,
    #[error("tls: client certificate is required")]
    NoCertificate,
    #[error("prohibited by policy")]
    Prohibited,
    /// To the caller this is [`Failure::Prohibited`]. The reason is for the log alone.
    #[error("prohibited by policy")]
    NoRescue(#[source] anyhow::Error),
    /// It has no rules, or the lease has ended because they are not the fleet's latest.
    #[error("this node has no valid policy")]
    NoRules(#[source] Option<anyhow::Error>),
    /// The lease has ended because the store cannot be read.
    #[error("the lease has ended")]
    Lapsed(#[source] KeyError),
    #[error("the name, identity or listing prefix is not valid")]
    InvalidName,
    #[error("this identity is past its rate of {1} for {0}")]
    TooOften(&'static str, Rate),
    #[error("{0}")]
    Busy(&'static str),
    #[error("the disk is nearly full, so keys cannot be changed")]
    NoRoom,
    #[error(
        "a move from KES is under way, so keys cannot be created or rotated; \
         once KES has stopped, end it with `kesbox migrate --finish`"
    )]
    MovingFromKes,
    #[error("{0}")]
    Invalid(&'static str),
    /// The caller may make the call, but the active bundle forbids this effect of it.
    #[error("{0}")]
    Forbidden(String),
    /// The request does not fit the key's present state.
    #[error("{0}")]
    Mismatch(String),
    #[error(transparent)]
    Key(#[from] KeyError),
    #[error(transparent)]
    Rules(#[from] RulesError),
}
