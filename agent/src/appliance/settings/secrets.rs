//! Files in a folder named `secrets`. Bundles are shown to signers and logged, so these travel
//! encrypted with age to each appliance's own key.
//!
//! Whoever enrols an appliance chooses its signers, so encryption to the appliance alone would let
//! them use a secret under signers of their own. Each secret therefore names its signers and its
//! path, in a stanza of the age header. Only someone who can open the file can change that header.

// X25519 keys are short enough to pass on a command line; the post-quantum ones are not.
#![allow(deprecated)]

use std::cell::RefCell;
use std::collections::HashSet;
use std::io::Write;
use std::str::FromStr;

use age::secrecy::ExposeSecret;
use age::{DecryptError, EncryptError};
use age_core::format::{FileKey, Stanza};
use anyhow::{Context, Result, anyhow, ensure};
use kesbox_policy::{Quoted, Trust};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use super::paths::{SEALED_SUFFIX, own_path};
use crate::appliance::signers::Signers;

const BINDING_TAG: &str = "kesbox-secret-1";

/// The private half, which never leaves the appliance.
pub struct SealingKey(age::x25519::Identity);

#[derive(Clone)]
pub struct SealingRecipient(age::x25519::Recipient);

/// Where a secret may be used, and under whose signatures.
#[derive(Serialize, Deserialize)]
pub(super) struct Binding {
    path: String,
    signers: Signers,
}

/// Opens a file as its key does, and keeps the binding that it meets on the way.
struct Opener<'a> {
    key: &'a age::x25519::Identity,
    binding: RefCell<Option<Vec<u8>>>,
}

/// Returns the path and content for a bundle. A file that its owner has sealed stays as it is.
pub fn seal(
    path: &str,
    secret: &[u8],
    trust: &Trust,
    to: &[SealingRecipient],
) -> Result<(String, Vec<u8>)> {
    if path.ends_with(SEALED_SUFFIX) {
        return Ok((path.to_owned(), secret.to_vec()));
    }
    ensure!(
        !to.is_empty(),
        "{path} is a secret; give each appliance's sealing key with --seal-to, \
         or leave the file out to keep the one that they have"
    );
    let binding = Binding { path: own_path(path).to_owned(), signers: Signers::of(trust) };
    let recipients = to.iter().map(|recipient| &recipient.0 as &dyn age::Recipient);
    let encryptor = age::Encryptor::with_recipients(recipients.chain([&binding as _]))?;
    let mut writer = encryptor.wrap_output(Vec::new())?;
    writer.write_all(secret)?;
    Ok((format!("{path}{SEALED_SUFFIX}"), writer.finish()?))
}

impl Binding {
    /// One of `signed_under`, the trust files that accept the bundle, must have only these signers.
    pub fn require_fits(&self, path: &str, signed_under: &[&Trust]) -> Result<()> {
        ensure!(self.path == own_path(path), "{path} was sealed as {}", Quoted(&self.path));
        ensure!(
            signed_under.iter().any(|trust| Signers::of(trust).are_among(&self.signers)),
            "{path} was sealed for other signers than those in trust.json; have its owner seal it \
             again, or leave the file out to keep the one that the appliance has"
        );
        Ok(())
    }
}

impl age::Recipient for Binding {
    fn wrap_file_key(&self, _: &FileKey) -> Result<(Vec<Stanza>, HashSet<String>), EncryptError> {
        let body = serde_json::to_vec(self).expect("plain data always serialises");
        Ok((vec![Stanza { tag: BINDING_TAG.into(), args: Vec::new(), body }], HashSet::new()))
    }
}

impl age::Identity for Opener<'_> {
    fn unwrap_stanza(&self, stanza: &Stanza) -> Option<Result<FileKey, DecryptError>> {
        self.key.unwrap_stanza(stanza)
    }

    fn unwrap_stanzas(&self, stanzas: &[Stanza]) -> Option<Result<FileKey, DecryptError>> {
        let binding = stanzas.iter().find(|stanza| stanza.tag == BINDING_TAG);
        self.binding.replace(binding.map(|stanza| stanza.body.clone()));
        self.key.unwrap_stanzas(stanzas)
    }
}

impl SealingRecipient {
    /// With no binding, for an order's input, which its signers name by its hash.
    pub fn encrypt(&self, content: &[u8]) -> Result<Vec<u8>> {
        Ok(age::encrypt(&self.0, content)?)
    }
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

    /// Undoes [`SealingRecipient::encrypt`].
    pub fn decrypt(&self, sealed: &[u8]) -> Result<Vec<u8>> {
        age::decrypt(&self.0, sealed).context("it is not encrypted to this key")
    }

    /// Undoes [`seal`]. The caller must check the binding, which a plain age file lacks.
    pub(super) fn open<'a>(
        &self,
        path: &'a str,
        sealed: &[u8],
    ) -> Result<(&'a str, Vec<u8>, Option<Binding>)> {
        let opener = Opener { key: &self.0, binding: RefCell::default() };
        let opened = path.strip_suffix(SEALED_SUFFIX).zip(age::decrypt(&opener, sealed).ok());
        let (plain_path, secret) = opened.with_context(|| {
            format!("{path} is not sealed to this appliance, whose key is {}", self.recipient())
        })?;
        let binding = opener.binding.take().map(|json| serde_json::from_slice(&json));
        Ok((plain_path, secret, binding.transpose().with_context(|| path.to_owned())?))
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
