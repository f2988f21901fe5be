//! Sealing and opening. Each message has its own key, derived from the master key and an `iv`.

use zeroize::Zeroizing;

use super::ciphertext::{Iv, Nonce};
use super::draws::draw;
use super::message_key::MessageKey;
use super::{Cipher, Ciphertext, HmacKey, NotAuthentic, OVERHEAD, random};

/// One version of a named key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MasterKey {
    secret: HmacKey,
    cipher: Cipher,
    hint: [u8; 2],
}

/// The usual length of a data key.
pub const DATA_KEY: usize = 32;
/// The random bytes of one ciphertext.
const FRESH: usize = size_of::<Iv>() + size_of::<Nonce>();

/// Not 16 bytes long, so that its HMAC is never the key of a message.
const HINT_LABEL: &[u8] = b"kesbox key version hint v1";

impl MasterKey {
    pub fn generate(cipher: Cipher) -> Self {
        Self::from_bytes(cipher, &Zeroizing::new(random()))
    }

    pub fn from_bytes(cipher: Cipher, bytes: &[u8; 32]) -> Self {
        let secret = HmacKey::from_bytes(bytes);
        let [first, second, ..] = secret.sign(HINT_LABEL);
        Self { secret, cipher, hint: [first, second] }
    }

    pub fn expose(&self) -> &[u8; 32] {
        self.secret.expose()
    }

    pub fn cipher(&self) -> Cipher {
        self.cipher
    }

    /// Appends the ciphertext to `out`, in KES's current form.
    pub fn seal(&self, plaintext: &[u8], context: &[u8], out: &mut Vec<u8>) {
        let mut fresh = [0; FRESH];
        draw(&mut fresh);
        self.seal_with(&fresh, plaintext, context, out);
    }

    /// Makes a data key of `length` bytes for each context, and hands it to `take` with its
    /// ciphertext. One draw serves them all.
    pub fn generate_each(
        &self,
        length: usize,
        contexts: impl ExactSizeIterator<Item = impl AsRef<[u8]>>,
        mut take: impl FnMut(&[u8], &[u8]),
    ) {
        let mut drawn = vec![0; (length + FRESH) * contexts.len()];
        draw(&mut drawn);
        let mut ciphertext = Vec::new();
        for (drawn, context) in drawn.chunks_exact(length + FRESH).zip(contexts) {
            let (key, fresh) = drawn.split_last_chunk().expect("it was drawn that long");
            ciphertext.clear();
            self.seal_with(fresh, key, context.as_ref(), &mut ciphertext);
            take(key, &ciphertext);
        }
    }

    fn seal_with(&self, fresh: &[u8; FRESH], plaintext: &[u8], context: &[u8], out: &mut Vec<u8>) {
        let mut iv: Iv = *fresh.first_chunk().expect("it has an iv's length and more");
        let nonce: Nonce = *fresh.last_chunk().expect("as above");
        iv[..2].copy_from_slice(&self.hint_for(&nonce));

        out.reserve(plaintext.len() + OVERHEAD);
        let start = out.len();
        out.extend_from_slice(plaintext);
        let key = MessageKey::derive(self.cipher, &self.secret, &iv);
        let tag = key.encrypt(&nonce, context, &mut out[start..]);
        out.extend_from_slice(&tag);
        out.extend_from_slice(&iv);
        out.extend_from_slice(&nonce);
    }

    /// Appends the plaintext to `out`, which a failure leaves as it was.
    pub fn open(
        &self,
        ciphertext: &Ciphertext,
        context: &[u8],
        out: &mut Vec<u8>,
    ) -> Result<(), NotAuthentic> {
        let cipher = match (self.cipher, ciphertext.label) {
            (Cipher::Untyped, Some(label)) => label,
            (own, _) => own,
        };
        let start = out.len();
        out.extend_from_slice(&ciphertext.body);
        MessageKey::derive(cipher, &self.secret, &ciphertext.iv)
            .decrypt(&ciphertext.nonce, context, &mut out[start..], &ciphertext.tag)
            .inspect_err(|_| out.truncate(start))
    }

    /// Whether this version probably sealed the ciphertext, and so is worth trying first.
    ///
    /// It rules nothing out: what KES sealed carries no hint.
    pub fn is_hinted_by(&self, ciphertext: &Ciphertext) -> bool {
        ciphertext.iv[..2] == self.hint_for(&ciphertext.nonce)
    }

    /// Masking the hint with the nonce keeps all 128 bits of the `iv` uniformly random, so two
    /// messages share a key no more often than under KES.
    fn hint_for(&self, nonce: &Nonce) -> [u8; 2] {
        [self.hint[0] ^ nonce[0], self.hint[1] ^ nonce[1]]
    }
}
