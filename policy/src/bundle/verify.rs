//! Verification: the only way to a bundle that may be served or published.

use serde::{Deserialize, Serialize};

use super::{BundleError, Candidate, Manifest, UnverifiedBundle};
use crate::identity::{Digest, Identity};
use crate::rules::Rules;
use crate::trust::{Attestation, Role, Signature, Trust};

/// What the caller means to use a bundle for. Two people signed it for one purpose only.
#[derive(Debug, Clone, Copy)]
pub struct Expected<'a> {
    pub kind: &'a str,
    /// `None` for tools that serve every fleet. A node always names its own.
    pub fleet: Option<&'a str>,
}

/// A bundle of the expected kind and fleet that two different trusted signers have signed.
#[derive(Debug, Clone)]
pub struct VerifiedBundle {
    bundle: UnverifiedBundle,
    attestations: [Attestation; 2],
    /// Present for a policy bundle.
    pub(super) rules: Option<Rules>,
}

/// A bundle's digest and signatures alone: enough to tell that its content is worth reading.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Endorsement {
    digest: Digest,
    primary: Signature,
    secondary: Signature,
}

impl<'a> Expected<'a> {
    pub const fn policy(fleet: Option<&'a str>) -> Self {
        Self { kind: Manifest::POLICY, fleet }
    }

    /// Checks the purpose, and compiles a policy bundle.
    fn admit(self, candidate: &Candidate) -> Result<Option<Rules>, BundleError> {
        candidate.require_kind(self.kind)?;
        let found = &candidate.manifest().fleet;
        if let Some(fleet) = self.fleet.filter(|fleet| fleet != found) {
            return Err(BundleError::WrongFleet {
                found: found.clone(),
                expected: fleet.to_owned(),
            });
        }
        (self.kind == Manifest::POLICY).then(|| candidate.preview()).transpose()
    }
}

impl Trust {
    /// Checks both signatures, then the kind and fleet. Policies are parsed last, so that only
    /// what two people signed reaches the rule compiler.
    pub fn verify(
        &self,
        bundle: &UnverifiedBundle,
        expected: Expected,
    ) -> Result<VerifiedBundle, BundleError> {
        let attestations = self.attest_both(bundle, bundle.digest())?;
        let rules = expected.admit(bundle.candidate())?;
        Ok(VerifiedBundle { bundle: bundle.clone(), attestations, rules })
    }

    /// Checks the primary signature alone, and the rest as [`verify`](Self::verify) does.
    pub fn verify_primary(
        &self,
        bundle: &UnverifiedBundle,
        expected: Expected,
    ) -> Result<Attestation, BundleError> {
        let primary = self.verify_signature(bundle, Role::Primary)?;
        expected.admit(bundle.candidate())?;
        Ok(primary)
    }

    /// Checks one role's signature and nothing else.
    pub fn verify_signature(
        &self,
        bundle: &UnverifiedBundle,
        role: Role,
    ) -> Result<Attestation, BundleError> {
        self.attest_one(bundle, role, bundle.digest())
    }

    /// Hashes the files again and checks both signatures against this trust.
    pub fn reverify(&self, verified: &VerifiedBundle) -> Result<(), BundleError> {
        let bundle = &verified.bundle;
        self.attest_both(bundle, &bundle.candidate().recompute_digest()).map(drop)
    }

    /// Whether two trusted signers have signed that digest. It says nothing of any content.
    pub fn accepts(&self, Endorsement { digest, primary, secondary }: &Endorsement) -> bool {
        self.attest(Role::Primary, digest, primary).is_ok()
            && self.attest(Role::Secondary, digest, secondary).is_ok()
    }

    fn attest_both(
        &self,
        bundle: &UnverifiedBundle,
        digest: &Digest,
    ) -> Result<[Attestation; 2], BundleError> {
        match Role::BOTH.map(|role| bundle.signature(role)) {
            [None, None] => Err(BundleError::Unsigned),
            [Some(first), Some(second)] if first.signer == second.signer => {
                Err(BundleError::SameSigner(first.signer.clone()))
            }
            // A `Trust` has no key or holder under both roles, so two roles are two people.
            _ => Ok([
                self.attest_one(bundle, Role::Primary, digest)?,
                self.attest_one(bundle, Role::Secondary, digest)?,
            ]),
        }
    }

    fn attest_one(
        &self,
        bundle: &UnverifiedBundle,
        role: Role,
        digest: &Digest,
    ) -> Result<Attestation, BundleError> {
        let signature = bundle.signature(role).ok_or(BundleError::MissingSignature(role))?;
        self.attest(role, digest, signature).map_err(|fault| BundleError::Signature { role, fault })
    }
}

impl UnverifiedBundle {
    /// `None` while a signature is missing.
    pub fn endorsement(&self) -> Option<Endorsement> {
        let [primary, secondary] = Role::BOTH.map(|role| self.signature(role).cloned());
        Some(Endorsement { digest: *self.digest(), primary: primary?, secondary: secondary? })
    }
}

impl VerifiedBundle {
    /// The content and signatures, to store or to re-sign.
    pub fn bundle(&self) -> &UnverifiedBundle {
        &self.bundle
    }

    pub fn manifest(&self) -> &Manifest {
        self.bundle.manifest()
    }

    pub fn digest(&self) -> &Digest {
        self.bundle.digest()
    }

    /// Who signed, and with which keys: the primary, then the secondary.
    pub fn attestations(&self) -> &[Attestation; 2] {
        &self.attestations
    }

    /// The rules to serve. The node's root identity counts only if the manifest names it too.
    /// A bundle of another kind grants nothing.
    pub fn rules(&self, configured_root: Option<Identity>) -> Rules {
        self.rules.as_ref().map_or_else(Rules::refuse_all, |rules| {
            rules.signed(*self.digest(), self.manifest(), configured_root)
        })
    }
}
