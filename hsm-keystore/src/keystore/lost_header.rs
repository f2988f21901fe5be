//! A header that is damaged, missing or out of date. No key opens without the right one.
//!
//! Each journal entry names the header that its write left, so a copy need not be trusted.

use std::path::Path;

use super::Backup;
use super::error::{KeyError, Result};
use super::format::{Digest, Header, header_named_by, path, peek};
use super::keyring::Keyring;
use super::seen::SeenLog;
use crate::hsm::Hsm;
use crate::store::{Store, StoreError, StoreSettings, Transaction};

/// The header that the store's last write left, where the store now has another or none.
pub struct LostHeader {
    store: Store,
    mending: Transaction,
}

impl LostHeader {
    /// Looks for it in this node's memory and in `backup`. `None` if the store has the right one,
    /// or neither of them does.
    pub async fn find(
        settings: &StoreSettings,
        hsms: Vec<Hsm>,
        state: &Path,
        backup: Option<&Backup>,
    ) -> Result<Option<Self>> {
        let store = Store::open(settings).await?;
        let journal = store.paths(path::JOURNAL).await?;
        let last = journal.iter().rev().find_map(|path| path::number_in(path)).unwrap_or_default();
        let [found, entry, restoring] =
            store.get([path::HEADER, &path::journal(last), path::RESTORING]).await?;
        let wanted = entry.as_deref().and_then(header_named_by);

        let own = SeenLog::open(state).await?.header().await?;
        let backed_up = backup.map(Backup::stored_header).transpose()?;
        let mut copies = own.as_deref().into_iter().chain(backed_up.as_deref());
        let Some(copy) = copies.find(|copy| Some(Digest::of(copy)) == wanted) else {
            return Ok(None);
        };
        // With a header, half a restore would pass for a store.
        if restoring.is_some() || supersedes(found.as_deref(), copy, hsms).await? {
            return Ok(None);
        }
        let mending = Transaction {
            expect: vec![(path::HEADER.into(), found), (path::journal(last + 1), None)],
            write: vec![(path::HEADER.into(), Some(copy.to_vec()))],
        };
        Ok(Some(Self { store, mending }))
    }

    pub async fn put_back(self) -> Result<()> {
        self.store.commit(self.mending).await?.then_some(()).ok_or(KeyError::Conflict)
    }
}

/// Says what to do about a header that did not open. Damage to it can look like a missing store,
/// another store or another token; the journal's `last` entry, if it is at hand, tells them apart.
pub(super) fn explain(error: KeyError, header: Option<&[u8]>, last: Option<&[u8]>) -> KeyError {
    let is_another =
        last.and_then(header_named_by).is_some_and(|named| Some(named) != header.map(Digest::of));
    let fault = match error {
        KeyError::Damaged(fault) => fault,
        KeyError::Setup(_) if is_another => "the store's header was altered".into(),
        KeyError::Store(StoreError::Missing(_)) if is_another => "the store has no header".into(),
        other => return other,
    };
    KeyError::Damaged(format!(
        "{fault}; `kesbox store mend` puts a lost header back, from a node's own copy or from a \
         backup that has it. If none has, restore the latest backup to an empty store"
    ))
}

/// Whether `found` is the copy itself or a sound later header, as when the journal has lost its end.
async fn supersedes(found: Option<&[u8]>, copy: &[u8], hsms: Vec<Hsm>) -> Result<bool> {
    let Some(found) = found.filter(|found| *found != copy) else { return Ok(found.is_some()) };
    let copy: Header = peek(path::HEADER, copy)?;
    let later = match peek::<Header>(path::HEADER, found) {
        Ok(later) if later.revision > copy.revision => later,
        Err(newer @ KeyError::Newer(_)) => return Err(newer),
        _ => return Ok(false),
    };
    // Damage can make a header look like one for another HSM. An HSM that opens the copy tells.
    let keyring = Keyring::new(hsms);
    match keyring.unlock(&later).await.and_then(|auth| auth.decode_header(found)) {
        Ok(_) => Ok(true),
        Err(KeyError::Setup(_)) => keyring.unlock(&copy).await.map(|_| false),
        Err(KeyError::Damaged(_)) => Ok(false),
        Err(other) => Err(other),
    }
}
