//! Files in a folder named `secrets`. Bundles are shown to signers and logged, so these travel
//! encrypted with age to each appliance's own key.

// X25519 keys are short enough to pass on a command line; the post-quantum ones are not.
#![allow(deprecated)]

use std::io::Write;
use std::str::FromStr;

use age::secrecy::ExposeSecret;
use anyhow::{Context, Result, anyhow};
use zeroize::Zeroizing;

const SUFFIX: &str = ".age";

/// The private half, which never leaves the appliance.
pub struct SealingKey(age::x25519::Identity);

#[derive(Clone)]
pub struct SealingRecipient(age::x25519::Recipient);

pub(super) fn is_secret(path: &str) -> bool {
    path.split('/').rev().skip(1).any(|folder| folder == "secrets")
}

/// Returns the path and content for a bundle. A file that its owner has encrypted stays as it is.
pub fn seal(path: &str, secret: &[u8], to: &[SealingRecipient]) -> Result<(String, Vec<u8>)> {
    if path.ends_with(SUFFIX) {
        return Ok((path.to_owned(), secret.to_vec()));
    }
    let encryptor = age::Encryptor::with_recipients(to.iter().map(|recipient| &recipient.0 as _));
    let encryptor = encryptor.map_err(|_| {
        anyhow!(
            "{path} is a secret; give each appliance's sealing key with --seal-to, \
             or leave the file out to keep the one that they have"
        )
    })?;
    let mut writer = encryptor.wrap_output(Vec::new())?;
    writer.write_all(secret)?;
    Ok((format!("{path}{SUFFIX}"), writer.finish()?))
}

impl SealingKey {
    pub fn generate() -> Self {
        Self(age::x25519::Identity::generate())
    }

    pub fn expose(&self) -> Zeroizing<String> {
        self.0.to_string().expose_secret().to_owned().into()
    }

    pub fn recipient(&self) -> String {
        self.0.to_public().to_string()
    }

    /// Undoes [`seal`].
    pub fn open<'a>(&self, path: &'a str, sealed: &[u8]) -> Result<(&'a str, Vec<u8>)> {
        let opened = path.strip_suffix(SUFFIX).zip(age::decrypt(&self.0, sealed).ok());
        opened.with_context(|| {
            format!("{path} is not sealed to this appliance, whose key is {}", self.recipient())
        })
    }
}

impl FromStr for SealingKey {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        text.parse().map(Self).map_err(|_| anyhow!("the sealing key is damaged"))
    }
}

impl FromStr for SealingRecipient {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let key = text.trim().parse().map(Self);
        key.map_err(|_| anyhow!("not a sealing key; `kesbox appliance status` shows one"))
    }
}
