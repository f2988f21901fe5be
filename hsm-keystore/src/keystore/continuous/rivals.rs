//! Settling which version encrypts, when a copy had several drafts for one edit of a key.
//!
//! Nothing says which was committed, and a loser may be an import that its author knows. So all of
//! them only decrypt, and a fresh version encrypts.

use super::assemble::complete_journal;
use crate::keystore::Backup;
use crate::keystore::draft::new_key;
use crate::keystore::error::{MOST_VERSIONS, Result};
use crate::keystore::format::{Action, Authenticator, Edit, path};
use crate::keystore::keyring::Keyring;
use crate::keystore::view::View;

impl Backup {
    /// Returns the names of the keys that had any.
    pub(in crate::keystore) async fn supersede_rivals(
        &self,
        keyring: &Keyring,
        auth: &Authenticator,
    ) -> Result<Vec<String>> {
        let (view, mut changed) = (&self.view(auth)?, Vec::new());
        for name in &self.drafted {
            let Ok(Some(mut record)) = self.record(auth, name)? else { continue };
            // Only rotations fill a record, and nobody chooses what they make.
            let is_due = record.ends_with_rivals() && record.versions.len() < MOST_VERSIONS;
            let Some(current) = record.live().find(|it| is_due && it.info.current) else {
                continue;
            };
            let spare_under = |own| async move {
                let path = path::copy(own, current.info.id);
                Ok(self
                    .entries
                    .get(&path)?
                    .and_then(|it| Some(auth.decode_dated(&path, &it).ok()?.0)))
            };
            // Its HSM may be gone. The older versions still supply the HMAC key once they open.
            let revealed = keyring.reveal(view, name, current, spare_under).await;
            let fresh = new_key(record.next_cipher(), revealed.ok().and_then(|it| it.hmac), None);
            let protector = keyring.protector(view).await?;
            record.push(protector.protect(view.header.store, name, &fresh.into()).await?)?;
            record.edit = Edit::after(Some(&record.edit), Action::Rotated);
            self.put_record(auth, name, &record)?;
            changed.push(name.clone());
        }
        if !changed.is_empty() {
            complete_journal(self, auth, &view.stored_header)?;
        }
        Ok(changed)
    }

    /// As a node would see a store with these contents.
    fn view(&self, auth: &Authenticator) -> Result<View> {
        let stored_header = self.stored_header()?;
        Ok(View {
            auth: auth.clone().into(),
            header: auth.decode_header(&stored_header)?,
            stored_header,
            tip: self.tip(auth)?.ok_or_else(|| "its journal is broken".into()),
            is_under_earlier_key: false,
            backup: None,
            generation: 0,
        })
    }
}
