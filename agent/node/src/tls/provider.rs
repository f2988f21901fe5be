//! TLS's cryptography, which takes fresh bytes from the kernel for every handshake.
//!
//! AWS-LC draws ephemeral keys, signing nonces and ticket keys from a generator in each thread,
//! which a restored or cloned virtual machine would replay. rustls cannot be given another one for
//! those. But each side asks for its hello's random value just before, on the same thread.

use std::sync::{Arc, LazyLock};

use kesbox_keystore::crypto::random;
use rustls::crypto::{CryptoProvider, GetRandomFailed, SecureRandom, aws_lc_rs};
use rustls::server::ProducesTickets;
use zeroize::Zeroizing;

pub fn provider() -> Arc<CryptoProvider> {
    static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
        Arc::new(CryptoProvider { secure_random: &Stirring, ..aws_lc_rs::default_provider() })
    });
    PROVIDER.clone()
}

/// Its later keys are made during handshakes, which have stirred the generator themselves.
pub(super) fn ticketer() -> Result<Arc<dyn ProducesTickets>, rustls::Error> {
    Stirring.fill(&mut [0])?;
    aws_lc_rs::Ticketer::new()
}

/// Mixes bytes from the kernel into the thread's generator, and then draws from it.
#[derive(Debug)]
struct Stirring;

impl SecureRandom for Stirring {
    #[allow(unsafe_code)]
    fn fill(&self, bytes: &mut [u8]) -> Result<(), GetRandomFailed> {
        let fresh = Zeroizing::new(random::<{ aws_lc_sys::RAND_PRED_RESISTANCE_LEN as usize }>());
        // SAFETY: it writes `bytes.len()` bytes, reads as many as `fresh` has, and keeps neither.
        let outcome = unsafe {
            aws_lc_sys::RAND_bytes_with_user_prediction_resistance(
                bytes.as_mut_ptr(),
                bytes.len(),
                fresh.as_ptr(),
            )
        };
        if outcome == 1 { Ok(()) } else { Err(GetRandomFailed) }
    }
}

#[cfg(test)]
mod tests {
    /// With two versions, the generator that is stirred would not be the one that rustls uses.
    #[test]
    fn the_build_has_one_aws_lc() {
        let packages = include_str!("../../../../Cargo.lock");
        assert_eq!(packages.matches("name = \"aws-lc-sys\"").count(), 1);
    }
}
