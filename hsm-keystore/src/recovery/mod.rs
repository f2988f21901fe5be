//! The offline recovery key, which opens every stored secret when the HSM is gone.
//!
//! One random root secret is split among custodians and then forgotten. Two things derive from it:
//! an HPKE key pair, and a *sealing secret* that nodes keep wrapped by the HSM. A seal needs both
//! the public key and the sealing secret, so being able to write the store is not enough to make
//! one. Opening a seal needs the private key, which no node has.

mod custodian;
mod info;
mod key;
mod seal;
mod share;

pub use custodian::{Custodian, PrivateKey};
pub use info::{Fingerprint, RecoveryInfo};
pub use key::{Kit, RecoveryKey};
pub use seal::Sealer;
pub use share::{Purpose, Share, ShareFile};

/// The version of shares, seals and [`RecoveryInfo`] that this release writes.
const FORMAT: u8 = 1;

/// Shamir's scheme over bytes has 255 places.
pub const MAX_CUSTODIANS: usize = 255;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum RecoveryError {
    #[error(
        "not a usable public key; give an age key (age1…), an ssh-ed25519 key, or an ssh-rsa key \
         of 2048 to 4096 bits"
    )]
    NotAPublicKey,
    #[error("this is a private key; give its public half, and keep the private one to yourself")]
    PrivateKeyGiven,
    #[error("not a usable private key: {0}")]
    NotAPrivateKey(&'static str),
    #[error("the passphrase is wrong, or none could be read")]
    Passphrase,
    #[error("{0} custodians were given; there must be from 1 to {MAX_CUSTODIANS}")]
    CustodianCount(usize),
    #[error("the threshold is {threshold}; it must be from 1 to the {custodians} custodians given")]
    Threshold { threshold: u8, custodians: usize },
    #[error("custodians {0} and {1} have the same public key; each needs their own")]
    SameCustodian(usize, usize),
    #[error("cannot encrypt to this public key: {0}")]
    Encryption(String),
    #[error("none of the private keys given opens this share")]
    NoMatchingKey,
    #[error("this is not a recovery share, or it is damaged")]
    NotAShare,
    #[error("share {number} belongs to recovery key {found}, but this store's is {expected}")]
    OtherRecoveryKey { number: u8, found: Fingerprint, expected: Fingerprint },
    #[error(
        "share {0} is not the one that was issued: it, or the store's record of it, was altered"
    )]
    WrongShare(u8),
    #[error(
        "{need} different shares are needed, and {have} given; ask another custodian for theirs"
    )]
    TooFewShares { have: usize, need: u8 },
    #[error("the store's description of its recovery key was altered or replaced")]
    InfoNotAuthentic,
    #[error("its recovery seal is damaged, forged, or belongs to something else")]
    SealNotAuthentic,
    #[error("recovery format {0} is not known to this release; use a newer kesbox")]
    Format(u8),
}

fn check_format(format: u8) -> Result<(), RecoveryError> {
    if format == FORMAT { Ok(()) } else { Err(RecoveryError::Format(format)) }
}
