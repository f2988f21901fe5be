//! Why a trust file, or a part of one, is refused.

use crate::text::{MAX_TEXT_LENGTH, Quoted};

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum TrustError {
    #[error("{0}")]
    Syntax(String),
    #[error("a public key must be the base64 SubjectPublicKeyInfo of a sound Ed25519 or P-256 key")]
    PublicKey,
    #[error("{} is not a key version; write v1, v2 and so on", Quoted(.0))]
    KeyVersion(String),
    #[error("{} is not a role; the roles are primary and secondary", Quoted(.0))]
    Role(String),
    #[error("require_both cannot be false: one person alone must never change a policy")]
    SingleControl,
    #[error("signer {} must be named with A-Z a-z 0-9 _ - and end in -primary or -secondary", Quoted(.0))]
    SignerName(String),
    #[error("signer {} is listed twice; put all its key versions in one entry", Quoted(.0))]
    RepeatedSigner(String),
    #[error("holder {} must be one line of 1 to {MAX_TEXT_LENGTH} visible bytes", Quoted(.0))]
    Holder(String),
    #[error("{0} and {1} have the same public key, so one person could give both signatures")]
    KeyInBothRoles(String, String),
    #[error("{0} and {1} have the same holder, so one person could give both signatures")]
    HolderInBothRoles(String, String),
    #[error("min_key_versions names {}, which is neither a role nor a listed signer", Quoted(.0))]
    UnknownMinimum(String),
}
