//! The file that describes one signer. It holds no secret, and is also the signer's public half.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use kesbox_keystore::hsm::Pin;
use kesbox_policy::{
    KeyVersion, MAX_TRUST_SIZE, Quoted, Role, Signer, Trust, TrustFile, is_valid_name,
};
use serde::{Deserialize, Serialize};

use super::{KeyHome, Keys};
use crate::files::{self, Access};
use crate::inert::Inert;

const FORMAT: u32 = 1;

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SignerFile {
    format: u32,
    /// The entry for the trust file.
    pub(super) signer: Signer,
    pub(super) key: KeyHome,
}

impl SignerFile {
    /// Makes a signer's first key. If the key exists already, its newest version is taken.
    pub fn init(
        name: &str,
        holder: Option<&str>,
        key: KeyHome,
        pin: impl FnOnce() -> Result<Pin>,
    ) -> Result<Self> {
        let (name, holder) = (name.to_owned(), holder.map(str::to_owned));
        let signer = Signer { name, holder, key_versions: BTreeMap::new() };
        let mut file = Self { format: FORMAT, signer, key };
        file.check()?;
        let keys = file.open(pin)?;
        let version = keys.newest_version()?.unwrap_or(KeyVersion(1));
        file.signer.key_versions.insert(version, keys.create(version)?);
        Ok(file)
    }

    pub fn read(path: &Path) -> Result<Self> {
        let text = files::read_text(path, MAX_TRUST_SIZE)?;
        Self::parse(&text).with_context(|| format!("signer file {}", path.display()))
    }

    pub fn write(&self, path: &Path) -> Result<()> {
        let json = serde_json::to_string_pretty(self)? + "\n";
        files::write(path, json.as_bytes(), Access::Everyone)
    }

    /// Logs in to the token or prepares for Vault. `pin` is called only for a token.
    pub fn open(&self, pin: impl FnOnce() -> Result<Pin>) -> Result<Box<dyn Keys>> {
        self.key.open(self.name(), pin)
    }

    pub fn public_half(&self) -> &Signer {
        &self.signer
    }

    pub fn name(&self) -> &str {
        &self.signer.name
    }

    pub fn role(&self) -> Role {
        Role::of_signer(self.name()).expect("checked when the file was made or read")
    }

    fn parse(text: &str) -> Result<Self> {
        #[derive(Deserialize)]
        struct Format {
            format: u32,
        }
        // The file may come from someone else, and serde's messages quote it.
        let inert = |error: serde_json::Error| anyhow!("{}", Inert(error));
        let Format { format } = serde_json::from_str(text).map_err(inert)?;
        ensure!(format == FORMAT, "it has format {format}, and this release reads {FORMAT}");
        let file: Self = serde_json::from_str(text).map_err(inert)?;
        file.check()?;
        Ok(file)
    }

    fn check(&self) -> Result<()> {
        if let KeyHome::Vault { mount } = &self.key {
            // The mount also goes into the text of Vault policies.
            let is_plain = mount.split('/').all(is_valid_name);
            ensure!(is_plain, "{} is not a mount like transit or team/transit", Quoted(mount));
        }
        Trust::new(TrustFile { trusted_signers: vec![self.signer.clone()], ..Default::default() })?;
        Ok(())
    }
}
