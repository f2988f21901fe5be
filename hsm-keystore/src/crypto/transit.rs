//! What Vault's Transit engine does differently: its two kinds of context, and its ciphertexts.

use std::borrow::Cow;

use hkdf::Hkdf;
use sha2::Sha256;
use zeroize::Zeroizing;

use super::ciphertext::{Nonce, Tag};
use super::message_key::MessageKey;
use super::{MasterKey, NotAuthentic};

/// How much longer than its plaintext a ciphertext of Vault's is. No other form adds less.
pub const OVERHEAD: usize = size_of::<Nonce>() + size_of::<Tag>();

/// Begins the bytes that stand for a `context` and `associated_data` together. Stored ciphertexts
/// depend on it.
const JOINED: &[u8] = b"kesbox transit context 1\0";

/// Whose API a caller speaks. They differ only for a key that was not `derived` in Vault.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Dialect {
    /// The context always binds.
    #[default]
    Kes,
    /// Such a key ignores the context, as it did in Vault.
    Transit,
}

/// A context alone is KES's context, so that either door opens the ciphertext. No two different
/// pairs give the same bytes.
#[inline]
pub fn join(context: Vec<u8>, associated_data: &[u8]) -> Vec<u8> {
    if associated_data.is_empty() && !context.starts_with(JOINED) {
        return context;
    }
    [JOINED, &(context.len() as u64).to_be_bytes(), &context, associated_data].concat()
}

/// Undoes [`join`].
pub fn split(joined: &[u8]) -> (&[u8], &[u8]) {
    let pair = joined.strip_prefix(JOINED).and_then(|rest| {
        let (length, rest) = rest.split_first_chunk()?;
        rest.split_at_checked(u64::from_be_bytes(*length).try_into().ok()?)
    });
    pair.unwrap_or((joined, &[]))
}

/// What [`join`] gives for the associated data alone.
pub fn without_context(joined: &[u8]) -> Cow<'_, [u8]> {
    join(Vec::new(), split(joined).1).into()
}

/// Opens `nonce ‖ body ‖ tag`, and appends the plaintext to `out`, which a failure leaves as it was.
pub fn open(
    master: &MasterKey,
    is_derived: bool,
    ciphertext: &[u8],
    joined: &[u8],
    out: &mut Vec<u8>,
) -> Result<(), NotAuthentic> {
    let (nonce, rest) = ciphertext.split_first_chunk().ok_or(NotAuthentic)?;
    let (body, tag) = rest.split_last_chunk().ok_or(NotAuthentic)?;
    let (context, associated_data) = split(joined);
    let mut key = Zeroizing::new(*master.expose());
    if is_derived {
        let kdf = Hkdf::<Sha256>::new(None, master.expose());
        kdf.expand(context, &mut *key).expect("32 bytes are within HKDF's limit");
    } else if !context.is_empty() {
        // Vault bound no context, so this caller's cannot be vouched for.
        return Err(NotAuthentic);
    }
    let start = out.len();
    out.extend_from_slice(body);
    MessageKey::given(master.cipher(), key)
        .decrypt(nonce, associated_data, &mut out[start..], tag)
        .inspect_err(|_| out.truncate(start))
}
