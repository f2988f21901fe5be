//! Signing keys in Vault's Transit engine. Vault's key versions are ours.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use ed25519_dalek::VerifyingKey;
use ed25519_dalek::pkcs8::EncodePublicKey;
use kesbox_policy::{Digest, KeyVersion, PublicKey, Quoted};
use reqwest::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};

use super::Keys;
use crate::vault::{Vault, VaultRefusal};

const KEY_TYPE: &str = "ed25519";

pub struct TransitKeys {
    vault: Vault,
    key_path: String,
    sign_path: String,
}

#[derive(Deserialize)]
struct KeyInfo {
    #[serde(rename = "type")]
    key_type: String,
    latest_version: u32,
    /// Objects for a signing key, but bare numbers for other types.
    keys: BTreeMap<u32, Value>,
    derived: bool,
    exportable: bool,
    allow_plaintext_backup: bool,
    #[serde(default)]
    imported_key: bool,
}

impl TransitKeys {
    pub fn new(vault: Vault, mount: &str, name: &str) -> Self {
        let (key_path, sign_path) =
            (format!("{mount}/keys/{name}"), format!("{mount}/sign/{name}"));
        Self { vault, key_path, sign_path }
    }

    fn info(&self) -> Result<Option<KeyInfo>> {
        self.vault.read(&self.key_path, "")
    }

    fn existing(&self) -> Result<KeyInfo> {
        self.info()?.with_context(|| format!("Vault has no key {}", self.key_path))
    }

    fn rotate(&self) -> Result<()> {
        self.vault.write(&format!("{}/rotate", self.key_path), &json!({}))
    }

    /// Vault answers a create for an existing name with success, whatever that key is like.
    fn require_suitable(&self, info: &KeyInfo) -> Result<()> {
        let (path, key_type) = (&self.key_path, Quoted(&info.key_type));
        ensure!(
            info.key_type == KEY_TYPE && !info.derived,
            "{path} must be a plain {KEY_TYPE} key, but is derived or of type {key_type}; \
             choose another name"
        );
        ensure!(
            !(info.exportable || info.allow_plaintext_backup || info.imported_key),
            "{path} is exportable or was imported, so it may exist outside Vault; \
             choose another name"
        );
        Ok(())
    }
}

impl Keys for TransitKeys {
    fn create(&self, version: KeyVersion) -> Result<PublicKey> {
        match self.info()? {
            None if version.0 == 1 => {
                self.vault.write(&self.key_path, &json!({"type": KEY_TYPE}))?
            }
            Some(info) if info.latest_version + 1 == version.0 => self.rotate()?,
            _ => {}
        }
        self.public_key(version)
    }

    fn newest_version(&self) -> Result<Option<KeyVersion>> {
        Ok(self.info()?.map(|info| KeyVersion(info.latest_version)))
    }

    fn public_key(&self, version: KeyVersion) -> Result<PublicKey> {
        let info = self.existing()?;
        self.require_suitable(&info)?;
        let encoded = info.keys.get(&version.0).and_then(|key| key["public_key"].as_str());
        let encoded = encoded.with_context(|| {
            format!("{} has no {version}; is the trust file the current one?", self.key_path)
        })?;
        let key = VerifyingKey::try_from(&*BASE64_STANDARD.decode(encoded)?)?;
        Ok(PublicKey::from_spki(key.to_public_key_der()?.as_bytes())?)
    }

    fn sign(&self, version: KeyVersion, digest: &Digest) -> Result<[u8; 64]> {
        #[derive(Deserialize)]
        struct Signed {
            signature: String,
        }
        // Plain Ed25519 over the digest: since 1.19 Vault refuses `prehashed` for this type.
        // The version goes as text, the form in which a policy's `allowed_parameters` matches it.
        let request = json!({"input": input(digest), "key_version": version.0.to_string()});
        let signed: Signed =
            self.vault.call(&self.sign_path, &request).map_err(|error| {
                match error.downcast_ref::<VaultRefusal>() {
                    Some(refusal) if refusal.status == StatusCode::FORBIDDEN => error.context(
                        "signing needs a valid Vault login, the role's group, \
                     and an open approval for this digest",
                    ),
                    _ => error,
                }
            })?;
        let encoded = signed.signature.strip_prefix(&format!("vault:{version}:"));
        encoded
            .and_then(|encoded| BASE64_STANDARD.decode(encoded).ok()?.try_into().ok())
            .with_context(|| format!("Vault did not return an Ed25519 signature by {version}"))
    }

    fn disable_below(&self, KeyVersion(kept): KeyVersion) -> Result<()> {
        // The minimums alone could be lowered again; trimming deletes the keys.
        let minimums = json!({"min_encryption_version": kept, "min_decryption_version": kept});
        self.vault.write(&format!("{}/config", self.key_path), &minimums)?;
        self.vault
            .write(&format!("{}/trim", self.key_path), &json!({"min_available_version": kept}))
    }

    /// A Transit key always keeps one version, so leave it a fresh one that nobody trusts.
    fn disable_all(&self) -> Result<()> {
        self.rotate()?;
        self.disable_below(KeyVersion(self.existing()?.latest_version))
    }
}

/// A digest as Transit takes it, and as a policy lists it.
pub(super) fn input(digest: &Digest) -> String {
    BASE64_STANDARD.encode(digest.as_bytes())
}
