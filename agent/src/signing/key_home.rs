//! Where a signer's private keys are kept.

use std::path::PathBuf;

use anyhow::Result;
use kesbox_keystore::hsm::Pin;
use serde::{Deserialize, Serialize};

use super::Keys;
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
