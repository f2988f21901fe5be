//! Signing keys in a PKCS#11 token. Version N of signer NAME is the key pair labelled `NAME-vN`.

use std::path::Path;

use anyhow::{Context, Result, bail};
use kesbox_keystore::hsm::signing_token::{Algorithm, SigningToken};
use kesbox_keystore::hsm::{Pin, TokenUri};
use kesbox_policy::{Digest, KeyVersion, PublicKey, Quoted, Role};
use serde::{Deserialize, Serialize};

use super::Keys;

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum KeyType {
    Ed25519,
    P256,
}

pub struct TokenKeys {
    token: SigningToken,
    algorithm: Algorithm,
    name: String,
}

impl TokenKeys {
    pub fn open(
        module: &Path,
        uri: &str,
        key_type: KeyType,
        name: &str,
        pin: impl FnOnce() -> Result<Pin>,
    ) -> Result<Self> {
        let uri: TokenUri = uri.parse()?;
        let algorithm = match key_type {
            KeyType::Ed25519 => Algorithm::Ed25519,
            KeyType::P256 => Algorithm::P256,
        };
        let token = SigningToken::open(module, &uri, &pin()?)?;
        Ok(Self { token, algorithm, name: name.to_owned() })
    }

    fn label(&self, version: KeyVersion) -> String {
        format!("{}-{version}", self.name)
    }

    /// The signer and version of every signing key in the token.
    fn contents(&self) -> Result<Vec<(String, KeyVersion)>> {
        let parse = |label: &String| {
            let (name, version) = label.rsplit_once('-')?;
            Some((name.to_owned(), version.parse().ok()?))
        };
        Ok(self.token.labels()?.iter().filter_map(parse).collect())
    }

    fn versions(&self) -> Result<impl Iterator<Item = KeyVersion>> {
        let own = self.contents()?.into_iter().filter(|(name, _)| *name == self.name);
        Ok(own.map(|(_, version)| version))
    }

    fn disable(&self, mut versions: impl Iterator<Item = KeyVersion>) -> Result<()> {
        Ok(versions.try_for_each(|version| self.token.disable(&self.label(version)))?)
    }
}

impl Keys for TokenKeys {
    fn create(&self, version: KeyVersion) -> Result<PublicKey> {
        let other_role = Role::of_signer(&self.name).context("the signer has no role")?.other();
        let has_other_role = |(name, _): &(String, _)| Role::of_signer(name) == Some(other_role);
        if let Some((other, _)) = self.contents()?.into_iter().find(has_other_role) {
            bail!(
                "this token holds a key of {}, so one PIN would give both signatures; \
                 each role needs a token of its own",
                Quoted(&other)
            );
        }
        Ok(PublicKey::from_spki(&self.token.create_key(&self.label(version), self.algorithm)?)?)
    }

    fn newest_version(&self) -> Result<Option<KeyVersion>> {
        Ok(self.versions()?.max())
    }

    fn public_key(&self, version: KeyVersion) -> Result<PublicKey> {
        let label = self.label(version);
        let key = self.token.public_key(&label)?.with_context(|| {
            format!("the token has no key {label}; check the token and the trust file")
        })?;
        Ok(PublicKey::from_spki(&key)?)
    }

    fn sign(&self, version: KeyVersion, digest: &Digest) -> Result<[u8; 64]> {
        Ok(self.token.sign(&self.label(version), digest.as_bytes())?)
    }

    fn disable_below(&self, kept: KeyVersion) -> Result<()> {
        self.disable(self.versions()?.filter(|version| *version < kept))
    }

    fn disable_all(&self) -> Result<()> {
        self.disable(self.versions()?)
    }
}
