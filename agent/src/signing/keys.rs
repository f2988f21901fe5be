//! A signer's private keys, wherever they are kept.

use std::path::PathBuf;

use anyhow::Result;
use kesbox_keystore::hsm::Pin;
use kesbox_policy::{Digest, KeyVersion, PublicKey};
use serde::{Deserialize, Serialize};

use super::token::{KeyType, TokenKeys};
use super::transit::TransitKeys;
use crate::vault::{Vault, VaultSettings};

/// What keeps a signer's keys, and never gives them out.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase", deny_unknown_fields)]
pub enum KeyHome {
    /// A PKCS#11 token, with one key pair for each version.
    Token { module: PathBuf, uri: String, algorithm: KeyType },
    /// A Transit engine of the Vault that the `VAULT_*` variables name.
    Vault { mount: String },
}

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

impl KeyHome {
    /// Logs in for the signer `name`. `pin` is called only for a token.
    pub fn open(&self, name: &str, pin: impl FnOnce() -> Result<Pin>) -> Result<Box<dyn Keys>> {
        Ok(match self {
            Self::Token { module, uri, algorithm } => {
                Box::new(TokenKeys::open(module, uri, *algorithm, name, pin)?)
            }
            Self::Vault { mount } => {
                Box::new(TransitKeys::new(Vault::new(&VaultSettings::from_env()?)?, mount, name))
            }
        })
    }
}
