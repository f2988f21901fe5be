//! The first and the last step of a rotation: a new key version, and the end of the old ones.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use kesbox_keystore::hsm::Pin;
use kesbox_policy::{KeyVersion, PublicKey, Role, Signature, Trust};

use super::trust::{remove_versions_below, require_other_role_at_rest};
use super::{BlockingArtifacts, Keys, SignerFile, add_signer, current_key, remove_signer};

/// Makes the signer's next key version, and returns a trust that accepts old and new.
/// After an interruption, a second call finds the same new key.
pub fn rotate(
    signer: &mut SignerFile,
    trust: &Trust,
    pin: impl FnOnce() -> Result<Pin>,
) -> Result<Trust> {
    require_other_role_at_rest(trust, signer.name())?;
    let (current, trusted) = current_key(trust, signer.name())?;
    let keys = signer.open(pin)?;
    require_key(&*keys, signer.name(), current, trusted)?;
    let next = KeyVersion(current.0.checked_add(1).context("no key version is left")?);
    signer.signer.key_versions.insert(next, keys.create(next)?);
    add_signer(trust, signer.public_half())
}

/// Which of a signer's key versions go.
#[derive(Clone, Copy, PartialEq)]
pub enum Scope {
    AllButNewest,
    All,
}

/// The end of some key versions: first they are untrusted, then disabled.
pub struct Retirement {
    name: String,
    kept: Option<KeyVersion>,
    remaining: Trust,
    versions: BTreeMap<KeyVersion, PublicKey>,
}

impl Retirement {
    pub fn plan(signer: &SignerFile, trust: &Trust, scope: Scope) -> Result<Self> {
        let name = signer.name();
        let (kept, remaining) = match scope {
            Scope::AllButNewest => {
                let (newest, _) = current_key(trust, name)?;
                (Some(newest), remove_versions_below(trust, name, newest)?)
            }
            Scope::All if trust.signer(name).is_none() => (None, trust.clone()),
            Scope::All => (None, remove_signer(trust, name)?),
        };
        // The signer file lists a version until it is disabled, so an interrupted run resumes.
        let mut versions = signer.public_half().key_versions.clone();
        versions
            .extend(trust.signer(name).into_iter().flat_map(|entry| entry.key_versions.clone()));
        versions.retain(|version, _| kept.is_none_or(|kept| *version < kept));
        match kept {
            Some(kept) if versions.is_empty() => bail!(
                "{name} has no version older than {kept}; \
                 rotate first, or retire the whole signer with --all"
            ),
            None if versions.is_empty() => bail!("{name} is retired already"),
            _ => Ok(Self { name: name.to_owned(), kept, remaining, versions }),
        }
    }

    /// The trust without the retired versions.
    pub fn remaining_trust(&self) -> &Trust {
        &self.remaining
    }

    /// Refuses while a stored bundle carries a signature by one of the versions, or might.
    pub fn require_unneeded(&self, artifacts: &BlockingArtifacts) -> Result<()> {
        let mut needing = Vec::new();
        for digest in artifacts.digests()? {
            let bundle = artifacts.fetch(&digest)?.with_context(|| {
                format!("cannot tell who signed the stored bundle {digest}; restore or remove it")
            })?;
            let mut signatures = Role::BOTH.into_iter().filter_map(|role| bundle.signature(role));
            if signatures.any(|signature| self.covers(signature)) {
                needing.push(digest);
            }
        }
        if let Some(first) = needing.first() {
            bail!(
                "the retiring key of {} is still needed by {} stored bundle(s), such as {first}; \
                 run `kesbox bundle resign` first, unless the key is --compromised or --lost",
                self.name,
                needing.len()
            );
        }
        Ok(())
    }

    /// Disables the versions where they are kept, and takes them off the signer file. Returns false
    /// if none is there, as after they have been destroyed with a vendor's tool.
    pub fn disable(
        &self,
        signer: &mut SignerFile,
        pin: impl FnOnce() -> Result<Pin>,
    ) -> Result<bool> {
        let keys = signer.open(pin)?;
        let witness = match self.kept {
            Some(_) => Some(current_key(&self.remaining, &self.name)?),
            None => (keys.newest_version()?)
                .and_then(|newest| self.versions.range(..=newest).next_back())
                .map(|(version, known)| (*version, known)),
        };
        if let Some((version, known)) = witness {
            require_key(&*keys, &self.name, version, known)?;
            self.kept.map_or_else(|| keys.disable_all(), |kept| keys.disable_below(kept))?;
        }
        signer.signer.key_versions.retain(|version, _| !self.versions.contains_key(version));
        Ok(witness.is_some())
    }

    fn covers(&self, signature: &Signature) -> bool {
        signature.signer == self.name && self.versions.contains_key(&signature.key_version)
    }
}

/// Makes sure that the token or Vault at hand is the signer's, before anything in it is changed.
fn require_key(keys: &dyn Keys, name: &str, version: KeyVersion, known: &PublicKey) -> Result<()> {
    ensure!(
        keys.public_key(version)? == *known,
        "the {version} of {name} found here is not the trusted one; \
         check that this is the right token or Vault"
    );
    Ok(())
}
