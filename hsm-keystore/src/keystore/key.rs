//! Keys in the clear, ready to use.

use std::borrow::Cow;
use std::sync::Arc;

use zeroize::Zeroizing;

use super::error::{KeyError, Result};
use super::format::{Heritage, Id, Record, VersionInfo};
use super::usage::LastUse;
use crate::crypto::{Ciphertext, Dialect, HmacKey, MasterKey, transit};

/// The live versions of one name, as far as they have been unwrapped.
///
/// With many keys in use, each pointer on the way to a secret is a miss in the CPU's caches. So
/// the current version lies in the key itself.
#[derive(Debug)]
pub struct Key {
    /// The edit of the record that it was made from.
    pub(super) edit: Id,
    current: Live,
    /// Oldest first.
    others: Box<[Live]>,
    is_whole: bool,
    /// Why a version could not be unwrapped.
    pub(super) fault: Option<KeyError>,
    /// The version whose HMAC key is in force. Only a whole key knows which that is.
    hmac: Option<Id>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Need {
    CurrentVersion,
    AllVersions,
}

/// The version that opened a ciphertext.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Opener {
    pub number: u32,
    /// What Transit's ciphertexts call it.
    pub label: u32,
}

/// As much of a [`Version`] as requests need.
#[derive(Clone, Debug)]
pub(super) struct Live {
    id: Id,
    opener: Opener,
    vault: Option<Heritage>,
    ignores_context: bool,
    master: MasterKey,
    pub hmac: Option<HmacKey>,
    last_use: Arc<LastUse>,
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
    pub fn seal(
        &self,
        plaintext: &[u8],
        context: &[u8],
        dialect: Dialect,
        out: &mut Vec<u8>,
    ) -> u32 {
        let version = &self.current;
        version.master.seal(plaintext, &version.bound(context, dialect), out);
        version.used()
    }

    /// See [`MasterKey::generate_each`]. `take` also gets the version's number, which is returned.
    pub fn generate_each<'a>(
        &self,
        length: usize,
        contexts: impl ExactSizeIterator<Item = &'a [u8]>,
        dialect: Dialect,
        mut take: impl FnMut(&[u8], &[u8], u32),
    ) -> u32 {
        let (version, number) = (&self.current, self.current.used());
        let contexts = contexts.map(|context| version.bound(context, dialect));
        version.master.generate_each(length, contexts, |key, sealed| take(key, sealed, number));
        number
    }

    pub fn hmac(&self, message: &[u8]) -> Result<[u8; 32]> {
        let key = self.hmac.and_then(|id| self.version(id)?.hmac.as_ref());
        key.map(|key| key.sign(message)).ok_or(KeyError::NoHmacKey)
    }

    /// The HMAC key that Transit calls version `wanted`, or for 0 the one in force, and its label.
    ///
    /// A rotation keeps the HMAC key, so its label stays too. Vault had one for each version, and
    /// the others of those are served until the one in force is replaced.
    pub fn labelled_hmac_key(&self, wanted: u64) -> Result<(u32, &HmacKey)> {
        let label_of = |version: &Live| version.vault?.hmac_label;
        let in_force = self.hmac.and_then(|id| self.version(id)).ok_or(KeyError::NoHmacKey)?;
        let is_wanted = |label: u32| u64::from(label) == wanted;
        let version = match label_of(in_force) {
            label if wanted == 0 || is_wanted(label.unwrap_or(1)) => Some(in_force),
            Some(_) => self.all().find(|version| label_of(version).is_some_and(is_wanted)),
            None => None,
        };
        let key = version.and_then(|it| Some((label_of(it).unwrap_or(1), it.hmac.as_ref()?)));
        key.ok_or(KeyError::NoSuchHmacKey)
    }

    /// The states come from `record`, since cached versions have those of an earlier edit.
    pub(super) fn new(
        record: &Record,
        mut versions: Vec<Live>,
        fault: Option<KeyError>,
    ) -> Result<Self> {
        let place = |info: &VersionInfo| versions.iter().position(|live| live.id == info.id);
        let current = record.current().and_then(place).ok_or(KeyError::NotFound)?;
        let is_whole = versions.len() == record.live().count();
        let sources = record.hmac_sources().filter_map(|stored| place(&stored.info));
        let hmac = sources.map(|at| &versions[at]).find(|it| is_whole && it.hmac.is_some());
        let (hmac, current) = (hmac.map(|version| version.id), versions.remove(current));
        Ok(Self { edit: record.edit.id, current, others: versions.into(), is_whole, fault, hmac })
    }

    #[inline]
    pub(super) fn meets(&self, need: Need) -> bool {
        self.is_whole || need == Need::CurrentVersion
    }

    pub(super) fn edit_if_whole(&self) -> Option<Id> {
        self.is_whole.then_some(self.edit)
    }

    /// Appends the plaintext to `out`.
    pub fn open(
        &self,
        bytes: &[u8],
        context: &[u8],
        dialect: Dialect,
        out: &mut Vec<u8>,
    ) -> Option<Opener> {
        let own = Ciphertext::parse(bytes).ok();
        let is_hinted =
            |live: &&Live| own.as_ref().is_some_and(|own| live.master.is_hinted_by(own));
        let newest_first = || self.all().rev();
        let mut all =
            newest_first().filter(is_hinted).chain(newest_first().filter(|it| !is_hinted(it)));
        let live = all.find(|live| {
            let (master, context) = (&live.master, live.bound(context, dialect));
            match (live.vault.filter(|heritage| heritage.label.is_some()), &own) {
                (Some(made), _) => {
                    transit::open(master, made.derived, bytes, &context, out).is_ok()
                }
                (None, Some(own)) => master.open(own, &context, out).is_ok(),
                (None, None) => false,
            }
        })?;
        live.used();
        Some(live.opener)
    }

    pub(super) fn version(&self, id: Id) -> Option<&Live> {
        self.all().find(|live| live.id == id)
    }

    fn all(&self) -> impl DoubleEndedIterator<Item = &Live> {
        self.others.iter().chain([&self.current])
    }
}

impl Live {
    pub(super) fn new(Version { info, master, hmac }: Version, last_use: Arc<LastUse>) -> Self {
        let label = info.vault_label().or(info.drafted_as).unwrap_or(info.number);
        let opener = Opener { number: info.number, label };
        let (vault, ignores_context) = (info.vault, info.ignores_context());
        Self { id: info.id, opener, vault, ignores_context, master, hmac, last_use }
    }

    #[inline]
    fn used(&self) -> u32 {
        self.last_use.note();
        self.opener.number
    }

    /// What this version authenticates of a caller's context.
    #[inline]
    fn bound<'a>(&self, context: &'a [u8], dialect: Dialect) -> Cow<'a, [u8]> {
        match self.ignores_context && dialect == Dialect::Transit {
            true => transit::without_context(context),
            false => context.into(),
        }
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
