//! The signed part of a bundle: its manifest and policies, named by their digest.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use super::{
    BundleError, CHECKSUMS, Files, Manifest, UnverifiedBundle, archive, checksums, manifest,
    parse_json, to_json,
};
use crate::identity::Digest;
use crate::policy::{Policy, PolicySource};
use crate::rules::Rules;

/// Content that nobody has vouched for. Cloning is cheap.
#[derive(Clone)]
pub struct Candidate(Arc<Content>);

struct Content {
    files: Files,
    checksums: String,
    digest: Digest,
    manifest: Manifest,
}

impl Candidate {
    /// Checks policies and writes them in their one spelling, so that the digest depends on
    /// neither order, letter case nor layout.
    pub fn build(
        manifest: &Manifest,
        policies: BTreeMap<String, PolicySource>,
    ) -> Result<Self, BundleError> {
        let rules = Rules::new(manifest.root_identity(), policies)?;
        let file = |policy: &Policy| {
            (format!("policies/{}.json", policy.name()), to_json(policy.source()))
        };
        Self::of_files(manifest, rules.policies().map(file).collect())
    }

    /// A bundle of any kind, from its files other than the manifest.
    pub fn of_files(
        manifest: &Manifest,
        mut files: BTreeMap<String, Vec<u8>>,
    ) -> Result<Self, BundleError> {
        for path in files.keys() {
            if !archive::is_plain_path(path) {
                return Err(BundleError::UnsafePath(path.clone()));
            }
            if path == manifest::PATH || path == CHECKSUMS || path.starts_with("signatures/") {
                return Err(BundleError::RepeatedFile(path.clone()));
            }
        }
        files.insert(manifest::PATH.to_owned(), to_json(manifest));
        let checksums = checksums::compute(&files);
        let candidate = Self::new(files, checksums)?;
        // Reading it back applies the size limits now, and not after two people have signed.
        UnverifiedBundle::read(&UnverifiedBundle::from(candidate.clone()).to_archive())?;
        Ok(candidate)
    }

    pub fn manifest(&self) -> &Manifest {
        &self.0.manifest
    }

    pub fn digest(&self) -> &Digest {
        &self.0.digest
    }

    /// The text whose SHA-256 is the digest.
    pub(super) fn checksums(&self) -> &str {
        &self.0.checksums
    }

    /// The path and content of every file that the digest covers, in path order.
    pub fn files(&self) -> impl Iterator<Item = (&str, &[u8])> {
        self.0.files.iter().map(|(path, content)| (path.as_str(), content.as_slice()))
    }

    /// What these policies would decide, with the manifest's root. For review, not for serving:
    /// the rules name no bundle.
    pub fn preview(&self) -> Result<Rules, BundleError> {
        self.require_kind(Manifest::POLICY)?;
        let mut sources = BTreeMap::new();
        for (path, content) in self.files().filter(|(path, _)| *path != manifest::PATH) {
            let name = path.strip_prefix("policies/").and_then(|name| name.strip_suffix(".json"));
            let name = name.ok_or_else(|| BundleError::ForeignFile(path.to_owned()))?;
            sources.insert(name.to_owned(), parse_json(path, content)?);
        }
        Ok(Rules::new(self.manifest().root_identity(), sources)?)
    }

    pub(super) fn new(files: Files, checksums: String) -> Result<Self, BundleError> {
        let file =
            files.get(manifest::PATH).ok_or(BundleError::MissingFile(manifest::PATH.into()))?;
        let manifest = Manifest::parse(file)?;
        let digest = Digest::of(checksums.as_bytes());
        Ok(Self(Arc::new(Content { files, checksums, digest, manifest })))
    }

    /// The digest, hashed afresh from the files.
    pub(super) fn recompute_digest(&self) -> Digest {
        Digest::of(checksums::compute(&self.0.files).as_bytes())
    }

    pub(super) fn require_kind(&self, expected: &str) -> Result<(), BundleError> {
        let found = &self.manifest().kind;
        if found == expected {
            return Ok(());
        }
        Err(BundleError::WrongKind { found: found.clone(), expected: expected.to_owned() })
    }
}

impl fmt::Debug for Candidate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Candidate").field(self.digest()).finish()
    }
}
