//! Moving stored bundles to a signer's newest key.
//!
//! The re-signer keeps no state: the store shows what is left to do, so a second run resumes.

use anyhow::{Result, ensure};
use kesbox_policy::{
    Digest, Expected, KeyVersion, Quoted, Role, Trust, UnverifiedBundle, VerifiedBundle,
};

use super::sign::TrustedKey;
use super::{BlockingArtifacts, Keys, SignerFile};

/// Replaces one role's signature on bundles that two people have already signed.
pub struct Resigner<'a> {
    pub(super) key: TrustedKey<'a>,
    /// The signer whose signatures are replaced.
    replaced: &'a str,
    trust: &'a Trust,
    artifacts: &'a BlockingArtifacts,
}

/// What a stored bundle needs.
pub enum Step {
    Resign(Box<Due>),
    /// It carries the newest key's signature, or another signer's.
    Nothing,
    /// It does not verify, and so gets no signature.
    Refuse(anyhow::Error),
}

/// A stored bundle with two valid signatures, one of them by a key that is going.
pub struct Due(VerifiedBundle);

impl<'a> Resigner<'a> {
    /// Replaces the signer's own older signatures, or else those of `replaced`, who has the
    /// same role.
    pub fn new(
        signer: &'a SignerFile,
        replaced: Option<&'a str>,
        trust: &'a Trust,
        artifacts: &'a BlockingArtifacts,
    ) -> Result<Self> {
        let key = TrustedKey::of(signer, trust)?;
        let (replaced, role) = (replaced.unwrap_or(signer.name()), signer.role());
        ensure!(
            trust.signer(replaced).is_some() && Role::of_signer(replaced) == Some(role),
            "{} is not a trusted {role} signer, so {} cannot replace it",
            Quoted(replaced),
            signer.name()
        );
        Ok(Self { key, replaced, trust, artifacts })
    }

    pub fn key_version(&self) -> KeyVersion {
        self.key.version
    }

    /// Reads and verifies one stored bundle. An error is the store's, not the bundle's.
    pub fn examine(&self, digest: &Digest) -> Result<Step> {
        let verified = match self.artifacts.fetch(digest)?.and_then(|bundle| self.verify(&bundle)) {
            Ok(verified) => verified,
            Err(reason) => return Ok(Step::Refuse(reason)),
        };
        let is_due = verified.bundle().signature(self.key.signer.role()).is_some_and(|old| {
            let is_newest =
                old.signer == self.key.signer.name() && old.key_version == self.key.version;
            old.signer == self.replaced && !is_newest
        });
        Ok(if is_due { Step::Resign(Box::new(Due(verified))) } else { Step::Nothing })
    }

    /// Signs, verifies the result and writes it over the stored bundle.
    pub fn resign(&self, due: &Due, keys: &dyn Keys) -> Result<()> {
        self.artifacts.put(&self.verify(&self.key.sign(due.0.bundle(), keys)?)?)
    }

    /// One trust file serves every fleet and kind in a store.
    fn verify(&self, bundle: &UnverifiedBundle) -> Result<VerifiedBundle> {
        Ok(self.trust.verify(bundle, Expected { kind: &bundle.manifest().kind, fleet: None })?)
    }
}
