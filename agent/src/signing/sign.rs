//! One person's signature on a bundle.

use anyhow::{Result, ensure};
use kesbox_policy::{
    Expected, KeyVersion, Manifest, PublicKey, Quoted, Role, Signature, Trust, UnverifiedBundle,
};

use super::{Keys, SignerFile, current_key};

/// A bundle that this signer may sign. Making one needs no PIN, so refusals come first.
pub struct SigningRequest<'a> {
    bundle: &'a UnverifiedBundle,
    pub(super) key: TrustedKey<'a>,
}

impl<'a> SigningRequest<'a> {
    pub fn new(
        bundle: &'a UnverifiedBundle,
        trust: &'a Trust,
        signer: &'a SignerFile,
    ) -> Result<Self> {
        let key = TrustedKey::of(signer, trust)?;
        let manifest = bundle.manifest();
        let holder = trust.signer(signer.name()).and_then(|own| own.holder.clone());
        let primary_holder = match signer.role() {
            Role::Primary => holder,
            Role::Secondary => {
                let expected = Expected { kind: &manifest.kind, fleet: None };
                let primary = trust.verify_primary(bundle, expected)?;
                ensure!(
                    !trust
                        .signer(signer.name())
                        .is_some_and(|own| own.is_held_by(&manifest.author)),
                    "{} wrote this change and cannot approve it; ask another secondary signer",
                    Quoted(&manifest.author)
                );
                primary.holder
            }
        };
        // Nobody should sign what no node would take. Content that has both signatures already
        // gains nothing from another, and may be in force.
        if !has_both_signatures(bundle, trust) {
            if manifest.kind == Manifest::POLICY {
                bundle.candidate().preview()?.check_denials()?;
            }
            manifest.check_author(primary_holder.as_deref())?;
        }
        Ok(Self { bundle, key })
    }

    pub fn key_version(&self) -> KeyVersion {
        self.key.version
    }

    /// The bundle with this role's signature added or replaced.
    pub fn sign(&self, keys: &dyn Keys) -> Result<UnverifiedBundle> {
        self.key.sign(self.bundle, keys)
    }
}

pub fn has_both_signatures(bundle: &UnverifiedBundle, trust: &Trust) -> bool {
    bundle.endorsement().is_some_and(|endorsement| trust.accepts(&endorsement))
}

/// The version of a signer's key that the trust file says to use.
pub(super) struct TrustedKey<'a> {
    pub signer: &'a SignerFile,
    pub version: KeyVersion,
    public: &'a PublicKey,
}

impl<'a> TrustedKey<'a> {
    pub fn of(signer: &'a SignerFile, trust: &'a Trust) -> Result<Self> {
        let (version, public) = current_key(trust, signer.name())?;
        Ok(Self { signer, version, public })
    }

    pub fn sign(&self, bundle: &UnverifiedBundle, keys: &dyn Keys) -> Result<UnverifiedBundle> {
        let (name, key_version) = (self.signer.name(), self.version);
        let signature = keys.sign(key_version, bundle.digest())?;
        ensure!(
            self.public.verifies(bundle.digest(), &signature),
            "the key that signed is not the trusted {key_version} of {name} ({}); \
             check that this is the right token or Vault",
            self.public.fingerprint()
        );
        let signature = Signature { signer: name.to_owned(), key_version, signature };
        Ok(bundle.with_signature(self.signer.role(), signature))
    }
}
