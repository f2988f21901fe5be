//! Keys in the clear, ready to use.

use std::sync::Arc;

use zeroize::Zeroizing;

use super::error::{KeyError, Result};
use super::format::{Id, VersionInfo};
use crate::crypto::{Ciphertext, DATA_KEY, HmacKey, MasterKey};

/// The live versions of one name.
#[derive(Debug)]
pub struct Key {
    /// The edit of the record that it was made from.
    pub(super) edit: Id,
    current: Arc<Version>,
    /// Oldest first, the current one included.
    versions: Vec<Arc<Version>>,
}

#[derive(Debug)]
pub struct Version {
    pub info: VersionInfo,
    pub master: MasterKey,
    /// Keys from old KES releases have none.
    pub hmac: Option<HmacKey>,
}

impl Key {
    /// Appends the ciphertext to `out`.
    pub fn seal(&self, plaintext: &[u8], context: &[u8], out: &mut Vec<u8>) {
        self.current.master.seal(plaintext, context, out);
    }

    /// See [`MasterKey::generate_each`].
    pub fn generate_each<'a>(
        &self,
        contexts: impl ExactSizeIterator<Item = &'a [u8]>,
        take: impl FnMut(&[u8; DATA_KEY], &[u8]),
    ) {
        self.current.master.generate_each(contexts, take);
    }

    pub fn hmac(&self, message: &[u8]) -> Result<[u8; 32]> {
        self.hmac_key().map(|key| key.sign(message)).ok_or(KeyError::NoHmacKey)
    }

    pub(super) fn new(edit: Id, current: Id, versions: Vec<Arc<Version>>) -> Result<Self> {
        let current = versions.iter().find(|version| version.info.id == current);
        Ok(Self { edit, current: current.ok_or(KeyError::NotFound)?.clone(), versions })
    }

    /// Appends the plaintext to `out`, if any live version opens the ciphertext.
    pub fn open(&self, ciphertext: &Ciphertext, context: &[u8], out: &mut Vec<u8>) -> bool {
        let masters = || self.versions.iter().rev().map(|version| &version.master);
        let hinted = masters().filter(|master| master.is_hinted_by(ciphertext));
        let others = masters().filter(|master| !master.is_hinted_by(ciphertext));
        hinted.chain(others).any(|master| master.open(ciphertext, context, out).is_ok())
    }

    /// The oldest, so that neither a rotation nor a mistaken delete and create changes an HMAC.
    pub(super) fn hmac_key(&self) -> Option<&HmacKey> {
        self.versions.iter().find_map(|version| version.hmac.as_ref())
    }

    pub(super) fn version(&self, id: Id) -> Option<Arc<Version>> {
        self.versions.iter().find(|version| version.info.id == id).cloned()
    }
}

impl Version {
    /// The bytes that are wrapped and sealed: the master key, then the HMAC key if there is one.
    pub(super) fn secret(&self) -> Zeroizing<Vec<u8>> {
        let hmac = self.hmac.as_ref().map_or(&[][..], |hmac| hmac.expose());
        Zeroizing::new([self.master.expose(), hmac].concat())
    }

    pub(super) fn from_secret(info: &VersionInfo, secret: &[u8]) -> Result<Self> {
        let (master, hmac) = match secret.as_chunks() {
            ([master], []) => (master, None),
            ([master, hmac], []) => (master, Some(HmacKey::from_bytes(hmac))),
            _ => return Err(KeyError::Damaged(format!("version {} has the wrong size", info.id))),
        };
        Ok(Self { info: info.clone(), master: MasterKey::from_bytes(info.cipher, master), hmac })
    }
}
