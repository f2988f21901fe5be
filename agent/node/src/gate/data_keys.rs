//! The busy operations. With a warm key they touch neither the store nor the HSM.

use kesbox_keystore::crypto::{DATA_KEY, OVERHEAD};
use kesbox_keystore::{Key, Keystore};
use kesbox_policy::Operation;
use zeroize::Zeroizing;

use super::pass::{Pass, op};
use crate::failure::{Failure, Result};
use crate::routes::route;

impl Pass<'_, op::KeyGenerate> {
    /// Hands `take` a new data key and its ciphertext.
    #[inline]
    pub async fn generate(
        self,
        context: &[u8],
        take: impl FnMut(&[u8; DATA_KEY], &[u8]),
    ) -> Result<()> {
        ensure_decryptable(DATA_KEY, context)?;
        self.with_key(|key| key.generate_each([context].into_iter(), take)).await
    }
}

impl Pass<'_, op::KeyBulkGenerate> {
    pub async fn generate_each<'c>(
        self,
        contexts: impl ExactSizeIterator<Item = &'c [u8]> + Clone,
        take: impl FnMut(&[u8; DATA_KEY], &[u8]),
    ) -> Result<()> {
        contexts.clone().try_for_each(|context| ensure_decryptable(DATA_KEY, context))?;
        self.with_key(|key| key.generate_each(contexts, take)).await
    }
}

impl Pass<'_, op::KeyEncrypt> {
    #[inline]
    pub async fn encrypt(self, plaintext: &[u8], context: &[u8]) -> Result<Vec<u8>> {
        ensure_decryptable(plaintext.len(), context)?;
        self.with_key(|key| seal(key, plaintext, context)).await
    }
}

impl Pass<'_, op::KeyDecrypt> {
    #[inline]
    pub async fn decrypt(self, ciphertext: &[u8], context: &[u8]) -> Result<Vec<u8>> {
        let mut plaintext = Vec::new();
        self.keys().await?.decrypt(self.name, ciphertext, context, &mut plaintext).await?;
        Ok(plaintext)
    }
}

impl Pass<'_, op::KeyBulkDecrypt> {
    /// Hands `take` the plaintext of each ciphertext and context, until one fails.
    pub async fn decrypt_each<'c>(
        self,
        items: impl Iterator<Item = (&'c [u8], &'c [u8])>,
        take: impl FnMut(&[u8]),
    ) -> Result<()> {
        Ok(self.keys().await?.decrypt_each(self.name, items, take).await?)
    }
}

impl Pass<'_, op::KeyHmac> {
    #[inline]
    pub async fn hmac(self, message: &[u8]) -> Result<[u8; 32]> {
        Ok(self.with_key(|key| key.hmac(message)).await??)
    }
}

impl Pass<'_, op::KeyRewrap> {
    pub async fn rewrap(self, ciphertext: &[u8], context: &[u8]) -> Result<Vec<u8>> {
        let mut plaintext = Zeroizing::new(Vec::new());
        self.keys().await?.decrypt(self.name, ciphertext, context, &mut plaintext).await?;
        self.with_key(|key| seal(key, &plaintext, context)).await
    }
}

impl<'a, Op> Pass<'a, Op> {
    /// The keystore, if the lease and the rules still allow the request.
    #[inline]
    pub(super) async fn keys(&self) -> Result<&'a Keystore> {
        self.exchange.confirm().await?;
        Ok(&self.node().keystore)
    }

    #[inline]
    async fn with_key<T>(&self, work: impl FnOnce(&Key) -> T) -> Result<T> {
        Ok(self.keys().await?.with_key(self.name, work).await?)
    }
}

fn seal(key: &Key, plaintext: &[u8], context: &[u8]) -> Vec<u8> {
    let mut ciphertext = Vec::new();
    key.seal(plaintext, context, &mut ciphertext);
    ciphertext
}

/// A ciphertext is longer than its plaintext, and must still fit in a request to decrypt it.
fn ensure_decryptable(plaintext_len: usize, context: &[u8]) -> Result<()> {
    const PUNCTUATION: usize = 64;
    let encoded = ((plaintext_len + OVERHEAD).div_ceil(3) + context.len().div_ceil(3)) * 4;
    if encoded + PUNCTUATION > route(Operation::KeyDecrypt).max_body {
        return Err(Failure::Invalid("the ciphertext would be too long to decrypt"));
    }
    Ok(())
}
