//! A signer's private keys, wherever they are kept.

use anyhow::Result;
use kesbox_policy::{Digest, KeyVersion, PublicKey};

/// The versions of one signer's key, ready for use.
pub trait Keys {
    /// Creates a version, or finds it if an interrupted command has created it already.
    fn create(&self, version: KeyVersion) -> Result<PublicKey>;

    /// `None` if the signer has no key yet.
    fn newest_version(&self) -> Result<Option<KeyVersion>>;

    fn public_key(&self, version: KeyVersion) -> Result<PublicKey>;

    /// Signs a digest. The caller checks the result against the trusted public key.
    fn sign(&self, version: KeyVersion, digest: &Digest) -> Result<[u8; 64]>;

    /// Makes every version below `kept` unable to sign.
    fn disable_below(&self, kept: KeyVersion) -> Result<()>;

    fn disable_all(&self) -> Result<()>;
}
