//! Replacing the store key, which is also what converts a store to the newest format.
//!
//! One write brings in the new key, and from then on everything is written under it. Records under
//! the earlier key count until a pass has rewritten them all; a last write ends that. So nodes
//! serve throughout, and a run that is killed is finished by the next.

use std::sync::Arc;

use super::access::Attempts;
use super::error::Result;
use super::format::{Authenticator, Header, NEWEST_FORMAT, path, peek};
use super::keyring::Protector;
use super::view::View;
use super::write::Write;
use super::{Inner, Keystore, Progress, Rewrapped};

impl Keystore {
    /// Whether [`Keystore::upgrade`] has anything to do.
    pub async fn needs_upgrade(&self) -> Result<bool> {
        let view = self.inner.sync().await?;
        view.tip()?;
        Ok(view.auth.format() < NEWEST_FORMAT || view.header.accepts_earlier_key())
    }

    /// Whether nodes of the first release may be sharing the store.
    pub async fn is_format_1(&self) -> Result<bool> {
        Ok(self.inner.sync().await?.auth.format() == 1)
    }

    /// Converts the store to the newest format, or finishes any replacement of its key. Earlier
    /// releases refuse the store from the first write on.
    pub async fn upgrade(&self, progress: impl Fn(Progress)) -> Result<Rewrapped> {
        let attempts = Attempts::new();
        loop {
            let view = self.inner.sync().await?;
            if view.auth.format() == NEWEST_FORMAT {
                break;
            }
            let protector = self.inner.keyring.protector(&view).await?;
            let write = self.with_new_key(&view, view.header.successor(), &protector).await?;
            if self.inner.commit(&view, &write).await? {
                break;
            }
            attempts.again()?;
        }
        let mut moved = Rewrapped::default();
        self.rewrap_all(&mut moved, &progress).await?;
        Ok(moved)
    }

    /// The write that puts `header` in place under a new store key, which only that header's HSMs
    /// and the custodians of `protector` can open.
    pub(super) async fn with_new_key(
        &self,
        view: &View,
        mut header: Header,
        protector: &Protector,
    ) -> Result<Write> {
        let auth = view.auth.successor();
        protector.describe(&mut header, &auth).await?;
        header.epoch = Some(auth.describe());
        let mut write = Write::of_header(header);
        write.new_key = Some(auth);
        Ok(write)
    }

    /// Returns false if the header has changed since `view`.
    pub(super) async fn refuse_earlier_keys(&self, view: &View) -> Result<bool> {
        let epoch = Some(view.auth.accepting_from(view.auth.epoch()).describe());
        self.inner
            .commit(view, &Write::of_header(Header { epoch, ..view.header.successor() }))
            .await
    }
}

impl Inner {
    /// For this header. It needs the HSM once for each store key.
    pub(super) async fn authenticator(&self, stored: &[u8]) -> Result<Arc<Authenticator>> {
        let view = self.view.load_full();
        if let Some(same) = view.as_ref().filter(|view| view.stored_header == stored) {
            return Ok(same.auth.clone());
        }
        let unchecked: Header = peek(path::HEADER, stored)?;
        // Only the HSM ties a key to its epoch. Whoever has an earlier key could claim a later one.
        let view = view.filter(|view| view.auth.epoch() == unchecked.epoch());
        let known = view.and_then(|view| Authenticator::of(&unchecked, view.auth.expose()).ok());
        match known.filter(|auth| auth.decode_header(stored).is_ok()) {
            Some(auth) => Ok(auth.into()),
            None => Ok(self.keyring.unlock(&unchecked).await?.into()),
        }
    }
}
