//! Every reason to refuse a bundle, and the limits among them.

use std::{fmt, io};

use crate::fault::PolicyError;
use crate::identity::Digest;
use crate::policy::MAX_POLICIES;
use crate::text::{Quoted, escaped};
use crate::trust::{Role, SignatureFault};

/// The largest bundle, in bytes.
pub const MAX_ARCHIVE_SIZE: u64 = 4 << 20;
/// The most bytes that a bundle may inflate to.
pub const MAX_UNPACKED_SIZE: u64 = 32 << 20;
/// The policies, and room for the other files and for folders.
pub(super) const MAX_ENTRIES: usize = MAX_POLICIES + 16;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum BundleError {
    #[error("the bundle is over the limit of {} MiB", MAX_ARCHIVE_SIZE >> 20)]
    TooLarge,
    #[error("the bundle inflates past the limit of {} MiB", MAX_UNPACKED_SIZE >> 20)]
    InflatesPastLimit,
    #[error("the bundle has more than {MAX_ENTRIES} entries")]
    TooManyFiles,
    #[error("the bundle is damaged or not a .tar.gz archive: {0}")]
    Damaged(String),
    #[error("the bundle has data after the end of its archive")]
    TrailingData,
    #[error("{} in the bundle is a link or another special entry, not a regular file", Quoted(.0))]
    NotRegularFile(String),
    #[error("{} in the bundle is not a plain relative path", Quoted(.0))]
    UnsafePath(String),
    #[error("{} is repeated in the bundle", Quoted(.0))]
    RepeatedFile(String),
    #[error("{} is missing from the bundle", Quoted(.0))]
    MissingFile(String),
    #[error("{} was added to the bundle: checksums.txt does not list it", Quoted(.0))]
    AddedFile(String),
    #[error("{} was changed: it does not match checksums.txt", Quoted(.0))]
    ChangedFile(String),
    #[error("{} has no place in a policy bundle", Quoted(.0))]
    ForeignFile(String),
    #[error("{path} is malformed: {reason}")]
    Malformed { path: String, reason: String },
    #[error("the bundle has format {0}, which this release does not read; upgrade kesbox")]
    UnknownFormat(u32),
    #[error("the manifest's {field} {reason}")]
    Manifest { field: &'static str, reason: String },
    #[error(transparent)]
    Policy(#[from] PolicyError),
    #[error("the bundle is not signed; it needs a primary and a secondary signature")]
    Unsigned,
    #[error("the bundle has no {0} signature; the {0} signer must run `kesbox bundle sign`")]
    MissingSignature(Role),
    #[error("both signatures are by the same signer, {}; two people must sign", Quoted(.0))]
    SameSigner(String),
    #[error("the {role} signature {fault}")]
    Signature { role: Role, fault: SignatureFault },
    #[error("the bundle is of kind {}, not {}", Quoted(.found), Quoted(.expected))]
    WrongKind { found: String, expected: String },
    #[error("the bundle is for fleet {}, not {}", Quoted(.found), Quoted(.expected))]
    WrongFleet { found: String, expected: String },
    #[error("bundle version {version} is older than version {last}; sign a higher version")]
    Older { version: u64, last: u64 },
    #[error(
        "version {version} is already taken by a different bundle, {last}; sign a higher version"
    )]
    VersionReused { version: u64, last: Digest },
    #[error("bundle version {version} rises too far; sign a version of at most {highest}")]
    VersionLeap { version: u64, highest: u64 },
    #[error(
        "the manifest's author is {}, but the primary signer is {}; the author signs first",
        Quoted(.author), Quoted(.holder)
    )]
    NotByAuthor { author: String, holder: String },
}

impl BundleError {
    pub(super) fn malformed(path: &str, reason: impl fmt::Display) -> Self {
        Self::Malformed { path: path.to_owned(), reason: escaped(&reason) }
    }
}

impl From<io::Error> for BundleError {
    fn from(error: io::Error) -> Self {
        Self::Damaged(escaped(&error))
    }
}
