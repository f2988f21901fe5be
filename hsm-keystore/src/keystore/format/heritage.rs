//! What a key that was taken over from Vault keeps of its ways there. Only format 2 has this.

use serde::{Deserialize, Serialize};

/// Each version of such a key has one, those that kesbox has added since included.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Heritage {
    /// Vault's number for a version that Vault made. Such a version only decrypts, and only Vault's
    /// form. Its own number is the same, unless the name had used that number already.
    pub label: Option<u32>,
    /// Vault's number for the version's HMAC key, unless kesbox made that.
    pub hmac_label: Option<u32>,
    /// If not, Transit's `context` is ignored. Its callers need not send the same one twice, so a
    /// later version that heeded it would make ciphertexts that they cannot open.
    pub derived: bool,
}
