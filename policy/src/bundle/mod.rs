//! Bundles: the one artifact that a node takes its rules from.
//!
//! A [`Candidate`] is content with a digest. An [`UnverifiedBundle`] adds whatever signatures an
//! archive claims. Only a [`Trust`](crate::Trust) makes a [`VerifiedBundle`] of it.

mod archive;
mod candidate;
mod checksums;
mod error;
mod keys;
mod manifest;
mod succession;
mod verify;

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

pub use candidate::Candidate;
pub use error::{BundleError, MAX_ARCHIVE_SIZE, MAX_UNPACKED_SIZE};
pub(crate) use keys::KeyRules;
pub use keys::{DeletedVersion, KeyRule, Period, Purge};
pub use manifest::{Manifest, Unblock};
pub use succession::Succession;
pub use verify::{Endorsement, Expected, VerifiedBundle};

use crate::identity::Digest;
use crate::trust::{Role, Signature};

const CHECKSUMS: &str = "checksums.txt";
const MAX_SIGNATURE_SIZE: usize = 1024;

/// Files by their path in the archive.
type Files = BTreeMap<String, Vec<u8>>;

/// A well-formed bundle with no, one or two signatures, none of them checked. Cloning is cheap.
#[derive(Debug, Clone)]
pub struct UnverifiedBundle {
    candidate: Candidate,
    /// Each with its file as found, so that replacing one leaves the other's bytes alone.
    signatures: BTreeMap<Role, (Signature, Vec<u8>)>,
    /// A node stores, logs and serves the same archive, and compressing is the slowest step.
    archive: OnceLock<Arc<[u8]>>,
}

impl UnverifiedBundle {
    /// Unpacks an archive in memory and recomputes its checksums.
    pub fn read(archive: &[u8]) -> Result<Self, BundleError> {
        let mut files = archive::unpack(archive)?;
        let listed = files.remove(CHECKSUMS).ok_or(BundleError::MissingFile(CHECKSUMS.into()))?;
        let mut signatures = BTreeMap::new();
        for role in Role::BOTH {
            let path = signature_path(role);
            if let Some(file) = files.remove(path) {
                if file.len() > MAX_SIGNATURE_SIZE {
                    let reason = format!("it is over the limit of {MAX_SIGNATURE_SIZE} bytes");
                    return Err(BundleError::malformed(path, reason));
                }
                signatures.insert(role, (parse_json(path, &file)?, file));
            }
        }
        let checksums = checksums::check(&files, &listed)?;
        Ok(Self {
            candidate: Candidate::new(files, checksums)?,
            signatures,
            archive: OnceLock::new(),
        })
    }

    /// The same bytes for the same content and signatures, on any machine.
    pub fn to_archive(&self) -> Vec<u8> {
        let pack = || {
            let mut files: BTreeMap<_, _> = self.candidate.files().collect();
            files.insert(CHECKSUMS, self.candidate.checksums().as_bytes());
            files.extend(
                self.signatures.iter().map(|(&role, (_, file))| (signature_path(role), &**file)),
            );
            archive::pack(&files).into()
        };
        self.archive.get_or_init(pack).to_vec()
    }

    pub fn candidate(&self) -> &Candidate {
        &self.candidate
    }

    pub fn manifest(&self) -> &Manifest {
        self.candidate.manifest()
    }

    pub fn digest(&self) -> &Digest {
        self.candidate.digest()
    }

    /// What the archive claims as this role's signature.
    pub fn signature(&self, role: Role) -> Option<&Signature> {
        self.signatures.get(&role).map(|(signature, _)| signature)
    }

    /// Attaches or replaces one role's signature. The digest and the other role's stay as they are.
    #[must_use]
    pub fn with_signature(&self, role: Role, signature: Signature) -> Self {
        let mut bundle = Self { archive: OnceLock::new(), ..self.clone() };
        let file = to_json(&signature);
        bundle.signatures.insert(role, (signature, file));
        bundle
    }
}

impl PartialEq for UnverifiedBundle {
    fn eq(&self, other: &Self) -> bool {
        self.digest() == other.digest() && self.signatures == other.signatures
    }
}

impl From<Candidate> for UnverifiedBundle {
    fn from(candidate: Candidate) -> Self {
        Self { candidate, signatures: BTreeMap::new(), archive: OnceLock::new() }
    }
}

fn signature_path(role: Role) -> &'static str {
    match role {
        Role::Primary => "signatures/primary.sig",
        Role::Secondary => "signatures/secondary.sig",
    }
}

fn parse_json<T: serde::de::DeserializeOwned>(path: &str, file: &[u8]) -> Result<T, BundleError> {
    serde_json::from_slice(file).map_err(|error| BundleError::malformed(path, error))
}

fn to_json(value: &impl serde::Serialize) -> Vec<u8> {
    crate::text::pretty_json(value).into_bytes()
}
