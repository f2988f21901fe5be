//! The AEAD for one message, from whichever library is quicker at its size.
//!
//! `aes-gcm` allocates nothing, which suits data keys. AWS-LC pays for an allocation and then runs
//! several times faster, so it takes long messages, and ChaCha20.

use aes_gcm::aead::consts::U12;
use aes_gcm::aes::Aes256Enc;
use aes_gcm::{AeadInOut, AesGcm, KeyInit};
use aws_lc_rs::aead::{self, AES_256_GCM, Aad, Algorithm, CHACHA20_POLY1305};
use zeroize::Zeroizing;

use super::ciphertext::{Iv, Nonce, Tag};
use super::{Cipher, HmacKey, NotAuthentic};

/// Up to this many bytes of message and context go to `aes-gcm`.
const SHORT: usize = 256;

pub(super) struct MessageKey {
    bytes: Zeroizing<[u8; 32]>,
    is_aes: bool,
}

impl MessageKey {
    /// AES-256 uses the master key only as an HMAC key; ChaCha20 uses its plain bytes.
    pub fn derive(cipher: Cipher, master: &HmacKey, iv: &Iv) -> Self {
        let is_aes = cipher != Cipher::ChaCha20;
        let bytes = if is_aes {
            master.sign(iv)
        } else {
            chacha20::hchacha::<chacha20::R20>(master.expose().into(), iv.into()).into()
        };
        Self { bytes: bytes.into(), is_aes }
    }

    pub fn given(cipher: Cipher, bytes: Zeroizing<[u8; 32]>) -> Self {
        Self { bytes, is_aes: cipher != Cipher::ChaCha20 }
    }

    pub fn encrypt(&self, nonce: &Nonce, context: &[u8], body: &mut [u8]) -> Tag {
        let tag = if self.is_short_aes(context, body) {
            let tag = self.aes_gcm().encrypt_inout_detached(nonce.into(), context, body.into());
            tag.ok().map(Tag::from)
        } else {
            let tag =
                self.aws_lc().seal_in_place_separate_tag(nonce.into(), Aad::from(context), body);
            tag.ok().and_then(|tag| tag.as_ref().try_into().ok())
        };
        tag.expect("messages are far below the ciphers' limit of 64 GiB")
    }

    pub fn decrypt(
        &self,
        nonce: &Nonce,
        context: &[u8],
        body: &mut [u8],
        tag: &Tag,
    ) -> Result<(), NotAuthentic> {
        let authentic = if self.is_short_aes(context, body) {
            let key = self.aes_gcm();
            key.decrypt_inout_detached(nonce.into(), context, body.into(), tag.into()).is_ok()
        } else {
            let key = self.aws_lc();
            key.open_in_place_separate_tag(nonce.into(), Aad::from(context), tag, body).is_ok()
        };
        if authentic { Ok(()) } else { Err(NotAuthentic) }
    }

    fn is_short_aes(&self, context: &[u8], body: &[u8]) -> bool {
        self.is_aes && context.len() + body.len() <= SHORT
    }

    /// GCM never runs AES backwards, so the decryption key schedule is left out.
    fn aes_gcm(&self) -> AesGcm<Aes256Enc, U12> {
        AesGcm::new((&*self.bytes).into())
    }

    fn aws_lc(&self) -> aead::LessSafeKey {
        let algorithm: &Algorithm = if self.is_aes { &AES_256_GCM } else { &CHACHA20_POLY1305 };
        let key = aead::UnboundKey::new(algorithm, &*self.bytes).expect("both take 32 bytes");
        aead::LessSafeKey::new(key)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_libraries_agree_on_either_side_of_the_switch() {
        let key = MessageKey::derive(Cipher::Aes256, &HmacKey::generate(), &[1; 16]);
        let nonce = &[2; 12];
        for length in [0, 32, SHORT, SHORT + 1, 70_000] {
            let mut body = vec![3; length];
            let tag = key.encrypt(nonce, b"", &mut body);
            let mut copy = body.clone();
            let (short, long) = (key.aes_gcm(), key.aws_lc());
            short
                .decrypt_inout_detached(nonce.into(), b"", copy[..].as_mut().into(), &tag.into())
                .unwrap();
            long.open_in_place_separate_tag(nonce.into(), Aad::empty(), &tag, &mut body).unwrap();
            assert!(body == copy && body == vec![3; length]);
        }
    }
}
