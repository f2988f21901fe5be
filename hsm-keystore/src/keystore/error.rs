//! Why an operation on the key store failed.

use crate::hsm::HsmError;
use crate::store::StoreError;

/// One etcd request holds the old and the new record, which at this size fit even with RSA-4096.
pub const MOST_VERSIONS: usize = 400;

/// A name with this many deleted versions cannot be deleted again, so that creating and deleting
/// ends with a key that is live and has room to rotate.
pub const MOST_DELETED: usize = MOST_VERSIONS / 2;

pub(super) type Result<T> = std::result::Result<T, KeyError>;

#[derive(Clone, Debug, thiserror::Error)]
pub enum KeyError {
    /// Only ever said when it is certain, because MinIO answers it by creating a new key.
    #[error("key does not exist")]
    NotFound,
    #[error("key already exists")]
    AlreadyExists,
    #[error("decryption failed: ciphertext is not authentic")]
    NotAuthentic,
    #[error("key does not support HMAC")]
    NoHmacKey,
    #[error("key has no HMAC key with that key_version; leave it out to use the one in force")]
    NoSuchHmacKey,
    #[error("that would change the key's HMAC key")]
    ChangesHmacKey,
    #[error("key has no such deleted version")]
    NothingDeleted,
    #[error("key has reached the limit of {MOST_VERSIONS} versions, deleted ones included")]
    TooManyVersions,
    #[error("key has {MOST_DELETED} deleted versions or more; purge some before deleting it again")]
    TooManyDeleted,
    #[error(
        "key has deleted versions, so nothing can be imported under its name; restore or purge them"
    )]
    HasDeletedVersions,
    /// Nothing was written.
    #[error(
        "{0} needs the store's new format; once every node runs this release, run `kesbox store \
         upgrade`"
    )]
    NeedsUpgrade(&'static str),
    /// It is left as it is.
    #[error("the stored entry {0}, so a newer release wrote it; upgrade kesbox on this node")]
    Newer(String),
    /// Nothing was written.
    #[error("someone else changed it at the same time; try again")]
    Conflict,
    /// Nothing was written. The [`Approver`](super::Approver) knows why.
    #[error("it was refused before it was committed")]
    NotApproved,
    /// Nothing was written to the store.
    #[error(
        "the continuous copy (backup.to) cannot be written, so keys cannot be created or rotated; \
         `kesbox status` says why"
    )]
    NotCopied(#[source] Box<Self>),
    #[error(
        "at least the first {0} versions were destroyed, up to version {1}; see `kesbox key versions`, \
         and purge the rest"
    )]
    PartlyPurged(usize, u32, #[source] Box<Self>),
    /// A fault of the continuous copy or of its place.
    #[error("{0}")]
    Copy(String),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Hsm(#[from] HsmError),
    #[error("{0}")]
    Damaged(String),
    #[error(
        "the key store has gone back: {0}; put the right store back, or run `kesbox store accept` \
         on this node to see what is missing"
    )]
    WentBack(String),
    /// The store, the HSM and the state folder do not belong together, or not for this purpose.
    #[error("{0}")]
    Setup(String),
}

impl KeyError {
    /// Whether a migration should go on with the other keys.
    pub fn concerns_one_key(&self) -> bool {
        matches!(
            self,
            Self::Damaged(_) | Self::Newer(_) | Self::WentBack(_) | Self::TooManyVersions
        )
    }

    /// Whether waiting, or mending the PIN, may be all that it takes.
    pub(super) fn is_outage(&self) -> bool {
        matches!(
            self,
            Self::Store(StoreError::Unreachable(_) | StoreError::Hung(_))
                | Self::Hsm(HsmError::Unavailable(_) | HsmError::PinRejected(_))
        )
    }
}
