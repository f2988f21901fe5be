//! KES's data-key cryptography: sealing under a master key, and HMAC.

mod ciphertext;
mod draws;
mod hmac_key;
mod master_key;
mod message_key;
pub mod transit;

use getrandom::SysRng;
use getrandom::rand_core::UnwrapErr;
use serde::{Deserialize, Serialize};

pub use ciphertext::{Ciphertext, OVERHEAD};
pub use draws::drawing_once;
pub use hmac_key::HmacKey;
pub use master_key::{DATA_KEY, MasterKey};
pub use transit::Dialect;

/// The cipher of a master key. Stored records depend on the names and the order of the variants.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Cipher {
    Aes256,
    ChaCha20,
    /// A key that old KES releases stored without an algorithm. They chose one by CPU for each
    /// message, so it opens whatever a ciphertext's label names, and is AES-256 otherwise.
    Untyped,
}

/// The only reason ever given for a ciphertext that does not open.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("decryption failed: ciphertext is not authentic")]
pub struct NotAuthentic;

impl Cipher {
    /// Reads any of KES's four spellings.
    pub fn from_label(label: &str) -> Option<Self> {
        match label {
            "AES256" | "AES256-GCM_SHA256" => Some(Self::Aes256),
            "ChaCha20" | "XCHACHA20-POLY1305" => Some(Self::ChaCha20),
            _ => None,
        }
    }

    /// The `algorithm` that the API reports.
    pub fn name(self) -> &'static str {
        match self {
            Self::Aes256 | Self::Untyped => "AES256",
            Self::ChaCha20 => "ChaCha20",
        }
    }
}

/// Bytes straight from the kernel, which reseeds when a virtual machine is restored or cloned. A
/// generator in the process would be part of the snapshot, and would repeat its keys and nonces.
pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    fill_random(&mut bytes);
    bytes
}

/// [`random`] for a length that is not known in advance.
fn fill_random(bytes: &mut [u8]) {
    getrandom::fill(bytes).expect("Linux gives random bytes once it has booted");
}

/// [`random`] for libraries that take a generator.
pub(crate) fn kernel() -> UnwrapErr<SysRng> {
    UnwrapErr(SysRng)
}
