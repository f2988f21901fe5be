//! What a copy's own journal says that the copy should hold.

use std::collections::{BTreeMap, HashSet};

use super::Backup;
use super::edits::Edits;
use super::error::Result;
use super::format::{Authenticator, BackupNote, Change, Edit, Subject, Tip, path};
use super::survey::Contents;
use crate::store::{Entry, StoreError};

impl Backup {
    /// The authentic entries of this copy's journal, oldest first.
    pub(super) fn history(&self, auth: &Authenticator) -> impl Iterator<Item = Result<Tip>> {
        let entries = numbered(self.entries.under(path::JOURNAL));
        entries.filter_map(|it| it.map(|(at, stored)| Tip::decode(auth, at, stored)).transpose())
    }

    /// With its number, authentic or not.
    pub(super) fn last_entry(&self) -> Result<(u64, Vec<u8>)> {
        numbered(self.entries.backwards_under(path::JOURNAL)).next().unwrap_or(Ok((0, Vec::new())))
    }

    /// The last entry, if it is authentic and vouches for the header.
    pub(super) fn tip(&self, auth: &Authenticator) -> Result<Option<Tip>> {
        let ((number, stored), header) = (self.last_entry()?, self.stored_header()?);
        Tip::check_format(auth, number, &stored)?;
        Ok(Tip::decode(auth, number, stored).filter(|tip| tip.vouches_for(auth, &header)))
    }

    /// The journal's latest edit of each subject for which `held` has another or none, unless its
    /// loss has been accepted.
    pub(super) fn lost_edits(
        &self,
        auth: &Authenticator,
        held: &Edits,
    ) -> Result<BTreeMap<Subject, Edit>> {
        let (mut lost, judged, mut given_up) = (BTreeMap::new(), Edits::new()?, HashSet::new());
        let (mut is_unbroken, mut is_pinned, mut expected) = (true, false, None);
        for entry in numbered(self.entries.backwards_under(path::JOURNAL)) {
            let (number, stored) = entry?;
            let Some(Tip { position, entry, .. }) = Tip::decode(auth, number, stored) else {
                is_unbroken = false;
                continue;
            };
            is_unbroken &= expected.is_none_or(|previous| previous == Some(position.digest));
            expected = Some(entry.previous);
            // Under an earlier store key, only the entries after it show that it is no forgery.
            if position.epoch == auth.epoch() || (is_unbroken && is_pinned) {
                given_up.extend(entry.given_up);
                is_pinned = true;
            }
            for Change { subject, edit } in entry.changes {
                if judged.get(&subject)?.is_some() {
                    continue;
                }
                judged.put(&subject, &edit)?;
                // Where entries are missing, one of them may have made a later edit.
                let is_held = held.get(&subject)?.is_some_and(|held| {
                    held.id == edit.id || (!is_unbroken && held.number > edit.number)
                });
                if !is_held && !given_up.contains(&edit.id) {
                    lost.insert(subject, edit);
                }
            }
        }
        Ok(lost)
    }

    /// A fresh entry for a journal whose end is unusable.
    pub(super) fn restart_journal(
        &self,
        auth: &Authenticator,
        contents: &Contents,
        header: &[u8],
    ) -> Result<Tip> {
        let note = self.entries.get(path::BACKUP_NOTE)?;
        let note =
            note.and_then(|note| auth.decode_dated::<BackupNote>(path::BACKUP_NOTE, &note).ok());
        // Counts every version as being in no backup.
        let made = note.map_or(0, |(note, _)| note.versions_made) + contents.versions;
        Ok(Tip::first(auth, contents.position.number + 1, header, made))
    }
}

fn numbered(
    entries: impl Iterator<Item = std::result::Result<Entry, StoreError>>,
) -> impl Iterator<Item = Result<(u64, Vec<u8>)>> {
    let number = |(path, stored): Entry| Some((path::number_in(&path)?, stored));
    entries.filter_map(move |entry| entry.map(number).map_err(Into::into).transpose())
}
