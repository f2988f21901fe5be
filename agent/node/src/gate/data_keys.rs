//! The busy operations. With a warm key they touch neither the store nor the HSM.

use std::cell::Ref;

use kesbox_keystore::crypto::{DATA_KEY, Dialect, OVERHEAD};
use kesbox_keystore::{Key, KeyError, Keystore, Opener};
use kesbox_policy::Operation;
use zeroize::Zeroizing;

use super::Exchange;
use super::pass::{Pass, op};
use crate::failure::{Failure, Result};
use crate::routes::route;

impl Exchange<'_> {
    /// For any door whose contexts are not KES's.
    pub fn speak(&self, dialect: Dialect) {
        self.dialect.set(dialect);
    }

    /// Transit's label for the version that has opened a single ciphertext.
    pub fn opened_label(&self) -> Option<u32> {
        self.used.label.get()
    }

    /// The number of the version that has encrypted, or has opened a single ciphertext.
    pub fn key_version(&self) -> Option<u32> {
        self.used.only.get()
    }

    /// The numbers of the versions that have decrypted in a rewrap or a bulk call.
    pub fn opened_versions(&self) -> Ref<'_, [u32]> {
        Ref::map(self.used.opened.borrow(), Vec::as_slice)
    }
}

/// A ciphertext that has been moved between two versions, which are given by their labels.
pub struct Rewrapped {
    pub from: u32,
    pub to: u32,
    pub ciphertext: Vec<u8>,
}

/// Some bytes, and the context that binds them.
pub trait Items<'c>: ExactSizeIterator<Item = (&'c [u8], &'c [u8])> + Clone {}
impl<'c, T: ExactSizeIterator<Item = (&'c [u8], &'c [u8])> + Clone> Items<'c> for T {}

impl Pass<'_, op::KeyGenerate> {
    /// Hands `take` a new data key of `length` bytes, its ciphertext and the version's number.
    #[inline]
    pub async fn generate(
        self,
        length: usize,
        context: &[u8],
        take: impl FnMut(&[u8], &[u8], u32),
    ) -> Result<()> {
        ensure_decryptable(length, context)?;
        let contexts = [context].into_iter();
        self.encrypting(|key| key.generate_each(length, contexts, self.dialect(), take)).await
    }
}

impl Pass<'_, op::KeyBulkGenerate> {
    pub async fn generate_each<'c>(
        self,
        contexts: impl ExactSizeIterator<Item = &'c [u8]> + Clone,
        take: impl FnMut(&[u8], &[u8], u32),
    ) -> Result<()> {
        contexts.clone().try_for_each(|context| ensure_decryptable(DATA_KEY, context))?;
        self.encrypting(|key| key.generate_each(DATA_KEY, contexts, self.dialect(), take)).await
    }
}

impl Pass<'_, op::KeyEncrypt> {
    /// Hands `take` each ciphertext and the version's number.
    #[inline]
    pub async fn encrypt_each<'c>(
        self,
        items: impl Items<'c>,
        mut take: impl FnMut(&[u8], u32),
    ) -> Result<()> {
        items
            .clone()
            .try_for_each(|(plaintext, context)| ensure_decryptable(plaintext.len(), context))?;
        let mut ciphertext = Vec::new();
        self.with_current_version(|key| {
            for (plaintext, context) in items {
                ciphertext.clear();
                let version = key.seal(plaintext, context, self.dialect(), &mut ciphertext);
                self.exchange.used.only.set(Some(version));
                take(&ciphertext, version);
            }
        })
        .await
    }
}

impl Pass<'_, op::KeyDecrypt> {
    #[inline]
    pub async fn decrypt(self, ciphertext: &[u8], context: &[u8]) -> Result<Vec<u8>> {
        let mut plaintext = Vec::new();
        let keys = self.keys().await?;
        let Opener { number, label } =
            keys.decrypt(self.name, ciphertext, context, self.dialect(), &mut plaintext).await?;
        self.exchange.used.only.set(Some(number));
        self.exchange.used.label.set(Some(label));
        Ok(plaintext)
    }

    /// For a door that learns from the body that there are many items, which a rule may forbid.
    /// Hands `take` each plaintext and its version's label, or `None` for one that does not open.
    pub async fn decrypt_any<'c>(
        self,
        items: impl Items<'c>,
        mut take: impl FnMut(Option<(&[u8], u32)>),
    ) -> Result<()> {
        if let (refusal @ Err(_), grounds) = self.judge_as(Operation::KeyBulkDecrypt).await? {
            self.exchange.conclude(refusal, grounds)?;
        }
        let take = |opened: Option<(&[u8], u32)>| {
            take(opened);
            Ok(())
        };
        self.open_each(items, take).await
    }
}

impl Pass<'_, op::KeyBulkDecrypt> {
    /// Hands `take` the plaintext of each ciphertext and context, until one fails.
    pub async fn decrypt_each<'c>(
        self,
        items: impl Items<'c>,
        mut take: impl FnMut(&[u8]),
    ) -> Result<()> {
        self.open_each(items, |opened| {
            opened.map(|(plaintext, _)| take(plaintext)).ok_or(KeyError::NotAuthentic)
        })
        .await
    }
}

impl Pass<'_, op::KeyHmac> {
    #[inline]
    pub async fn hmac(self, message: &[u8]) -> Result<[u8; 32]> {
        Ok(self.with_key(|key| key.hmac(message)).await??)
    }

    /// Hands `take` each HMAC and its key's label. With 0 for `wanted`, that is the key in force.
    pub async fn hmac_each<'c>(
        self,
        wanted: u64,
        messages: impl Iterator<Item = &'c [u8]>,
        mut take: impl FnMut([u8; 32], u32),
    ) -> Result<()> {
        self.with_key(|key| {
            let (label, key) = key.labelled_hmac_key(wanted)?;
            messages.for_each(|message| take(key.sign(message), label));
            Ok(())
        })
        .await?
    }
}

impl Pass<'_, op::KeyRewrap> {
    /// Gives `None` for a ciphertext that does not open.
    ///
    /// People rewrap in order to destroy the older version, so a cached key that may be behind the
    /// store will not do. One read of the store serves all the items.
    pub async fn rewrap_each<'c>(self, items: impl Items<'c>) -> Result<Vec<Option<Rewrapped>>> {
        let mut opened = Vec::new();
        let keep = |item: Option<(&[u8], u32)>| {
            opened.push(item.map(|(plaintext, from)| (Zeroizing::new(plaintext.to_vec()), from)));
            Ok(())
        };
        self.open_each(items.clone(), keep).await?;
        let key = self.keys().await?.current_key(self.name).await?;
        let rewrapped = opened.into_iter().zip(items).map(|(opened, (_, context))| {
            let ((plaintext, from), mut ciphertext) = (opened?, Vec::new());
            let to = key.seal(&plaintext, context, self.dialect(), &mut ciphertext);
            self.exchange.used.only.set(Some(to));
            Some(Rewrapped { from, to, ciphertext })
        });
        Ok(rewrapped.collect())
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
    fn dialect(&self) -> Dialect {
        self.exchange.dialect.get()
    }

    /// `work` returns the number of the version that it used.
    #[inline]
    async fn encrypting(&self, work: impl FnOnce(&Key) -> u32) -> Result<()> {
        self.exchange.used.only.set(Some(self.with_current_version(work).await?));
        Ok(())
    }

    async fn open_each<'c>(
        &self,
        items: impl Items<'c>,
        mut take: impl FnMut(Option<(&[u8], u32)>) -> Result<(), KeyError>,
    ) -> Result<()> {
        let note = |item: Option<(&[u8], Opener)>| {
            let mut opened = self.exchange.used.opened.borrow_mut();
            if let Some((_, Opener { number, .. })) = item
                && let Err(place) = opened.binary_search(&number)
            {
                opened.insert(place, number);
            }
            take(item.map(|(plaintext, opener)| (plaintext, opener.label)))
        };
        Ok(self.keys().await?.decrypt_each(self.name, items, self.dialect(), note).await?)
    }

    #[inline]
    async fn with_key<T>(&self, work: impl FnOnce(&Key) -> T) -> Result<T> {
        Ok(self.keys().await?.with_key(self.name, work).await?)
    }

    #[inline]
    async fn with_current_version<T>(&self, work: impl FnOnce(&Key) -> T) -> Result<T> {
        Ok(self.keys().await?.with_current_version(self.name, work).await?)
    }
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
