//! What Vault says of a Transit key, and whether kesbox can take it over.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use kesbox_keystore::crypto::{Cipher, HmacKey, MasterKey};
use kesbox_keystore::{MOST_VAULT_VERSIONS, VaultKey, VaultVersion};
use kesbox_policy::Quoted;
use serde::Deserialize;
use serde::de::IgnoredAny;
use zeroize::Zeroizing;

/// It leaves a name more numbers than it can ever use.
const HIGHEST_NUMBER: u32 = 1_000_000_000;
/// Vault's word for "each version has its own". The earlier schemes held for a whole key.
const CONVERGENCE_BY_VERSION: i64 = -1;

/// The `data` of `keys/NAME`.
#[derive(Deserialize)]
pub struct Description {
    #[serde(rename = "type")]
    kind: String,
    derived: bool,
    pub exportable: bool,
    latest_version: u32,
    min_decryption_version: u32,
    kdf: Option<String>,
    convergent_encryption_version: Option<i64>,
    #[serde(default)]
    convergent_encryption: bool,
    #[serde(default)]
    min_available_version: u32,
    #[serde(default)]
    auto_rotate_period: u64,
    #[serde(default)]
    keys: BTreeMap<u32, Date>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Date {
    Unix(i64),
    /// Asymmetric keys have an object here.
    Other(IgnoredAny),
}

/// The `data` of `export/encryption-key/NAME` or `export/hmac-key/NAME`.
#[derive(Deserialize)]
pub struct Export {
    keys: BTreeMap<u32, Zeroizing<String>>,
}

impl Description {
    /// Finds all that is wrong with a key and can be told without exporting it.
    pub fn check(&self, may_end_convergence: bool) -> Result<()> {
        self.cipher()?;
        ensure!(
            !self.derived || self.kdf.as_deref() == Some("hkdf_sha256"),
            "it derives its keys with {}, and kesbox has only hkdf_sha256",
            Quoted(self.kdf.as_deref().unwrap_or_default())
        );
        if self.convergent_encryption {
            ensure!(
                self.convergent_encryption_version == Some(CONVERGENCE_BY_VERSION),
                "it uses an early scheme of convergent encryption, which kesbox does not read"
            );
            ensure!(
                may_end_convergence,
                "it is convergent, and in kesbox equal plaintexts never give equal ciphertexts; \
                 if no program compares its ciphertexts, pass --end-convergence"
            );
        }
        let (oldest, latest) = (self.oldest(), self.latest_version);
        ensure!(
            (oldest..=HIGHEST_NUMBER).contains(&latest),
            "its latest version is {latest}, which is not from {oldest} to {HIGHEST_NUMBER}"
        );
        ensure!(
            ((latest - oldest) as usize) < MOST_VAULT_VERSIONS,
            "it has more than {MOST_VAULT_VERSIONS} versions in use; rewrap the oldest data, and \
             raise its min_decryption_version"
        );
        Ok(())
    }

    /// What the operator must know before that Vault is given up.
    pub fn notes(&self) -> Vec<String> {
        let (oldest, period) = (self.oldest(), self.auto_rotate_period);
        let held_back = (self.min_available_version.max(1) < oldest).then(|| {
            format!(
                "Vault holds back its versions below {oldest}; if data under them must open \
                 again, lower min_decryption_version and repeat this"
            )
        });
        let rotated = (period > 0).then(|| {
            format!(
                "Vault rotates it every {period}s; here that takes rotate_every in the manifest"
            )
        });
        held_back.into_iter().chain(rotated).collect()
    }

    /// A rotation between the three reads is left for the next run.
    pub fn with_secrets(&self, masters: &Export, hmacs: &Export) -> Result<VaultKey> {
        self.check(true)?;
        let version = |number| {
            let created_at = match self.keys.get(&number) {
                Some(Date::Unix(seconds)) => Timestamp::from_second(*seconds).ok(),
                _ => None,
            };
            let master = MasterKey::from_bytes(self.cipher()?, &*masters.secret(number, "key")?);
            let hmac = HmacKey::from_bytes(&*hmacs.secret(number, "HMAC key")?);
            Ok((number, VaultVersion { master, hmac, created_at }))
        };
        let versions = (self.oldest()..=self.latest_version).map(version).collect::<Result<_>>()?;
        Ok(VaultKey { is_derived: self.derived, versions })
    }

    fn oldest(&self) -> u32 {
        self.min_decryption_version.max(1)
    }

    fn cipher(&self) -> Result<Cipher> {
        match &*self.kind {
            "aes256-gcm96" => Ok(Cipher::Aes256),
            "chacha20-poly1305" => Ok(Cipher::ChaCha20),
            other => bail!(
                "its type is {}, and kesbox has only aes256-gcm96 and chacha20-poly1305",
                Quoted(other)
            ),
        }
    }
}

impl Export {
    fn secret(&self, number: u32, what: &str) -> Result<Zeroizing<[u8; 32]>> {
        let text = self.keys.get(&number);
        let bytes = text.and_then(|text| BASE64_STANDARD.decode(&**text).ok()).map(Zeroizing::new);
        let secret = bytes.and_then(|bytes| bytes[..].try_into().ok()).map(Zeroizing::new);
        secret.with_context(|| format!("Vault gave no {what} of 32 bytes for version {number}"))
    }
}
