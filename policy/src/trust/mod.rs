//! Trust: whose signatures count, under which role and with which keys.

mod error;
mod file;
mod key;

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

pub use error::TrustError;
pub(crate) use file::is_same_person;
pub use file::{MAX_TRUST_SIZE, Signer, TrustFile};
pub use key::{KeyVersion, PublicKey, Signature};

use crate::identity::Digest;
use crate::text::{Quoted, escaped, pretty_json};

/// A checked trust file: no key and no holder appears under both roles.
///
/// While it is being assembled a role may have no signer. Nothing verifies then.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Trust(TrustFile);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    /// Signs first, as the author.
    Primary,
    /// Signs second, as the reviewer.
    Secondary,
}

/// A signature that was found valid, with all that is needed to check it again years later.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attestation {
    pub role: Role,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub holder: Option<String>,
    #[serde(flatten)]
    pub signature: Signature,
    pub public_key: PublicKey,
}

/// Why a signature does not count.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum SignatureFault {
    #[error("is by {}, an unknown signer that the trust file does not list", Quoted(.0))]
    UnknownSigner(String),
    #[error("is by {0}, who has the other role")]
    WrongRole(String),
    #[error("uses {1} of {0}, an unknown key version; add it to the trust file first")]
    UnknownKeyVersion(String, KeyVersion),
    #[error("uses {1} of {0}, a retired key version; sign again with a current key")]
    RetiredKeyVersion(String, KeyVersion),
    #[error("uses {1} of {0}, which is too old: the minimum is {2}; sign again with a current key")]
    KeyVersionTooOld(String, KeyVersion, KeyVersion),
    #[error("is wrong: {1} of {0} did not sign this content")]
    Invalid(String, KeyVersion),
}

impl Trust {
    pub fn new(file: TrustFile) -> Result<Self, TrustError> {
        file.check()?;
        Ok(Self(file))
    }

    pub fn parse(json: &str) -> Result<Self, TrustError> {
        Self::new(serde_json::from_str(json).map_err(|error| TrustError::Syntax(escaped(&error)))?)
    }

    pub fn to_json(&self) -> String {
        pretty_json(&self.0)
    }

    /// The content. To edit it, clone it and pass the result to [`new`](Self::new).
    pub fn file(&self) -> &TrustFile {
        &self.0
    }

    /// Equal for files that differ only in layout, to compare nodes by.
    pub fn digest(&self) -> Digest {
        Digest::of(self.to_json().as_bytes())
    }

    pub fn signer(&self, name: &str) -> Option<&Signer> {
        self.0.trusted_signers.iter().find(|signer| signer.name == name)
    }

    /// The lowest key version of this signer that counts.
    pub fn min_key_version(&self, signer: &str) -> KeyVersion {
        let names = Role::of_signer(signer).map(Role::name).into_iter().chain([signer]);
        let minimums = names.filter_map(|name| self.0.min_key_versions.get(name));
        KeyVersion(minimums.fold(1, |highest, &minimum| minimum.max(highest)))
    }

    /// The public key that a signature by this signer and key version would be checked against.
    pub fn key(&self, name: &str, version: KeyVersion) -> Result<&PublicKey, SignatureFault> {
        let signer = self.signer(name).ok_or_else(|| SignatureFault::UnknownSigner(name.into()))?;
        let minimum = self.min_key_version(name);
        let superseded = || signer.key_versions.keys().any(|&listed| listed > version);
        match signer.key_versions.get(&version) {
            Some(key) if version >= minimum => Ok(key),
            Some(_) => Err(SignatureFault::KeyVersionTooOld(name.into(), version, minimum)),
            None if superseded() => Err(SignatureFault::RetiredKeyVersion(name.into(), version)),
            None => Err(SignatureFault::UnknownKeyVersion(name.into(), version)),
        }
    }

    /// The one place where a bundle's signature is checked.
    pub(crate) fn attest(
        &self,
        role: Role,
        digest: &Digest,
        signature: &Signature,
    ) -> Result<Attestation, SignatureFault> {
        let name = &signature.signer;
        let key = self.key(name, signature.key_version)?;
        if Role::of_signer(name) != Some(role) {
            return Err(SignatureFault::WrongRole(name.clone()));
        }
        if !key.verifies(digest, &signature.signature) {
            return Err(SignatureFault::Invalid(name.clone(), signature.key_version));
        }
        let holder = self.signer(name).and_then(|signer| signer.holder.clone());
        Ok(Attestation { role, holder, signature: signature.clone(), public_key: key.clone() })
    }
}

impl Role {
    pub const BOTH: [Self; 2] = [Self::Primary, Self::Secondary];

    /// A signer's role is the last word of its name.
    pub fn of_signer(name: &str) -> Option<Self> {
        name.rsplit(['-', '_']).next()?.parse().ok()
    }

    pub const fn name(self) -> &'static str {
        match self {
            Self::Primary => "primary",
            Self::Secondary => "secondary",
        }
    }

    pub const fn other(self) -> Self {
        match self {
            Self::Primary => Self::Secondary,
            Self::Secondary => Self::Primary,
        }
    }
}

impl FromStr for Role {
    type Err = TrustError;

    fn from_str(text: &str) -> Result<Self, TrustError> {
        let role = Self::BOTH.into_iter().find(|role| role.name() == text);
        role.ok_or_else(|| TrustError::Role(text.to_owned()))
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl fmt::Display for Attestation {
    /// As in `policy-bundle-primary v3 (Ann)`.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.signature.signer, self.signature.key_version)?;
        self.holder.iter().try_for_each(|holder| write!(f, " ({holder})"))
    }
}
