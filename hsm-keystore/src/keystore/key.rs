//! Keys in the clear, ready to use.

use std::sync::Arc;

use zeroize::Zeroizing;

use super::error::{KeyError, Result};
use super::format::{Id, Record, VersionInfo};
use super::usage::LastUse;
use crate::crypto::{Ciphertext, HmacKey, MasterKey};

/// The live versions of one name.
#[derive(Debug)]
pub struct Key {
    /// The edit of the record that it was made from.
    pub(super) edit: Id,
    current: Live,
    /// Oldest first, the current one included.
    versions: Vec<Live>,
    /// The version whose HMAC key is in force.
    hmac: Option<Arc<Version>>,
}

#[derive(Clone, Debug)]
pub(super) struct Live {
    pub version: Arc<Version>,
    pub last_use: Arc<LastUse>,
}

#[derive(Debug)]
pub struct Version {
    pub info: VersionInfo,
    pub master: MasterKey,
    /// Keys from old KES releases have none.
    pub hmac: Option<HmacKey>,
}

impl Key {
    /// Appends the ciphertext to `out`, and returns the number of the version that made it.
    pub fn seal(&self, plaintext: &[u8], context: &[u8], out: &mut Vec<u8>) -> u32 {
        self.current.version.master.seal(plaintext, context, out);
        self.current.used()
    }

    /// See [`MasterKey::generate_each`]. `take` also gets the version's number, which is returned.
    pub fn generate_each<'a>(
        &self,
        length: usize,
        contexts: impl ExactSizeIterator<Item = &'a [u8]>,
        mut take: impl FnMut(&[u8], &[u8], u32),
    ) -> u32 {
        let number = self.current.used();
        self.current
            .version
            .master
            .generate_each(length, contexts, |key, sealed| take(key, sealed, number));
        number
    }

    pub fn hmac(&self, message: &[u8]) -> Result<[u8; 32]> {
        let key = self.hmac.as_ref().and_then(|version| version.hmac.as_ref());
        key.map(|key| key.sign(message)).ok_or(KeyError::NoHmacKey)
    }

    /// The states come from `record`, since cached versions have those of an earlier edit.
    pub(super) fn new(record: &Record, versions: Vec<Live>) -> Result<Self> {
        let find =
            |info: &VersionInfo| versions.iter().find(|live| live.version.info.id == info.id);
        let current = record.current().and_then(find).ok_or(KeyError::NotFound)?.clone();
        let mut sources = record.hmac_sources().filter_map(|stored| find(&stored.info));
        let hmac =
            sources.find(|live| live.version.hmac.is_some()).map(|live| live.version.clone());
        Ok(Self { edit: record.edit.id, current, versions, hmac })
    }

    /// Appends the plaintext to `out`, and returns the number of the live version that opened it.
    pub fn open(&self, ciphertext: &Ciphertext, context: &[u8], out: &mut Vec<u8>) -> Option<u32> {
        let is_hinted = |live: &&Live| live.version.master.is_hinted_by(ciphertext);
        let newest_first = || self.versions.iter().rev();
        let mut all =
            newest_first().filter(is_hinted).chain(newest_first().filter(|it| !is_hinted(it)));
        all.find(|live| live.version.master.open(ciphertext, context, out).is_ok()).map(Live::used)
    }

    pub(super) fn version(&self, id: Id) -> Option<Arc<Version>> {
        self.versions.iter().map(|live| &live.version).find(|it| it.info.id == id).cloned()
    }
}

impl Live {
    #[inline]
    fn used(&self) -> u32 {
        self.last_use.note();
        self.version.info.number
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
