//! Seals: HPKE (RFC 9180) in PSK mode with X25519, HKDF-SHA-256 and ChaCha20-Poly1305.
//!
//! A seal is `format ‖ first 8 bytes of the fingerprint ‖ encapsulated key ‖ ciphertext ‖ tag`.

use hkdf::Hkdf;
use hpke::aead::ChaCha20Poly1305;
use hpke::kdf::HkdfSha256;
use hpke::kem::X25519HkdfSha256 as X25519;
use hpke::{Deserializable, Kem, OpModeR, OpModeS, PskBundle, Serializable};
use sha2::Sha256;
use zeroize::Zeroizing;

use super::{FORMAT, Fingerprint, RecoveryError, RecoveryInfo};
use crate::crypto::HmacKey;
use crate::secret::Locked;

/// Seals secrets to a recovery key. It cannot open them.
#[derive(Clone, Debug)]
pub struct Sealer {
    info: RecoveryInfo,
    secret: HmacKey,
}

impl Sealer {
    /// Joins a store's description of its recovery key to the secret that its HSM unwrapped.
    ///
    /// The secret authenticates the description, so a key swapped into the store is refused.
    pub fn new(info: RecoveryInfo, secret: &[u8]) -> Result<Self, RecoveryError> {
        let secret = secret.try_into().map_err(|_| RecoveryError::InfoNotAuthentic)?;
        let secret = HmacKey::from_bytes(secret);
        info.verify(&secret)?;
        Ok(Self { info, secret })
    }

    pub fn info(&self) -> &RecoveryInfo {
        &self.info
    }

    /// The sealing secret, for the HSM to wrap.
    pub fn expose(&self) -> &[u8; 32] {
        self.secret.expose()
    }

    /// The seal opens only with the same `binding`.
    pub fn seal(&self, secret: &[u8], binding: &[u8]) -> Vec<u8> {
        seal(&self.info.public_key, &self.secret, secret, binding)
    }

    pub fn is_current(&self, seal: &[u8]) -> bool {
        self.info.is_named_by(seal)
    }
}

impl RecoveryInfo {
    /// Whether a seal says that it is to this recovery key, and not to one that it replaced.
    pub fn is_named_by(&self, seal: &[u8]) -> bool {
        seal.starts_with(&header(&self.public_key))
    }
}

/// A root secret with what derives from it.
pub(super) struct Root {
    pub bytes: Locked<[u8; 32]>,
    pub public_key: [u8; 32],
    pub sealing_secret: HmacKey,
    private_key: Locked<<X25519 as Kem>::PrivateKey>,
}

impl Root {
    pub fn new(bytes: &[u8; 32]) -> Self {
        let derive = |purpose: &[u8]| {
            let mut output = Zeroizing::new([0; 32]);
            let hkdf = Hkdf::<Sha256>::new(None, bytes);
            hkdf.expand(purpose, &mut *output).expect("32 bytes are within HKDF's limit");
            output
        };
        let (private_key, public_key) =
            X25519::derive_keypair(&*derive(b"kesbox recovery key pair"));
        Self {
            bytes: Locked::new(*bytes),
            public_key: public_key.to_bytes().into(),
            sealing_secret: HmacKey::from_bytes(&derive(b"kesbox recovery sealing secret")),
            private_key: Locked::new(private_key),
        }
    }

    pub fn seal(&self, secret: &[u8], binding: &[u8]) -> Vec<u8> {
        seal(&self.public_key, &self.sealing_secret, secret, binding)
    }

    pub fn open(&self, seal: &[u8], binding: &[u8]) -> Option<Zeroizing<Vec<u8>>> {
        let header = header(&self.public_key);
        let (encapsulated, ciphertext) = seal.strip_prefix(&header[..])?.split_at_checked(32)?;
        let psk = psk(&self.sealing_secret);
        hpke::single_shot_open::<ChaCha20Poly1305, HkdfSha256, X25519>(
            &OpModeR::Psk(bundle(&psk, &header)),
            &self.private_key,
            &Deserializable::from_bytes(encapsulated).ok()?,
            HPKE_INFO,
            ciphertext,
            binding,
        )
        .ok()
        .map(Zeroizing::new)
    }
}

const HPKE_INFO: &[u8] = b"kesbox recovery seal";

fn seal(public_key: &[u8; 32], sealing_secret: &HmacKey, secret: &[u8], binding: &[u8]) -> Vec<u8> {
    let header = header(public_key);
    let psk = psk(sealing_secret);
    let (encapsulated, ciphertext) = Deserializable::from_bytes(public_key)
        .and_then(|public_key| {
            hpke::single_shot_seal_with_rng::<ChaCha20Poly1305, HkdfSha256, X25519>(
                &OpModeS::Psk(bundle(&psk, &header)),
                &public_key,
                HPKE_INFO,
                secret,
                binding,
                &mut crate::crypto::kernel(),
            )
        })
        .expect("the public key is one that we derived, and is authenticated");
    [&header[..], &encapsulated.to_bytes(), &ciphertext].concat()
}

fn header(public_key: &[u8; 32]) -> [u8; 9] {
    let mut header = [FORMAT; 9];
    header[1..].copy_from_slice(&Fingerprint::of(public_key).0[..8]);
    header
}

/// Derived, because the sealing secret itself is the key that authenticates the description.
fn psk(sealing_secret: &HmacKey) -> Zeroizing<[u8; 32]> {
    Zeroizing::new(sealing_secret.sign(b"kesbox recovery psk"))
}

fn bundle<'a>(psk: &'a [u8; 32], header: &'a [u8; 9]) -> PskBundle<'a> {
    PskBundle::new(psk, header).expect("neither part is empty")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_public_key_is_not_enough_to_seal() {
        let root = Root::new(&[7; 32]);
        let forged = seal(&root.public_key, &HmacKey::generate(), b"chosen key", b"binding");
        assert!(root.open(&forged, b"binding").is_none());
        assert!(root.open(&root.seal(b"real key", b"binding"), b"binding").is_some());
    }
}
