//! What a copy's own journal says that the copy should hold.

use std::collections::{BTreeMap, HashSet};

use super::Backup;
use super::format::{Authenticator, BackupNote, Change, Edit, Subject, Tip, path};
use super::survey::Contents;

impl Backup {
    /// The entries with their numbers, authentic or not, oldest first.
    pub(super) fn journal(&self) -> impl DoubleEndedIterator<Item = (u64, &[u8])> {
        let entries = self.under(path::JOURNAL);
        entries.filter_map(|(path, stored)| Some((path::number_in(path)?, &**stored)))
    }

    /// Every change in this copy's journal, oldest first.
    pub(super) fn history(&self, auth: &Authenticator) -> impl Iterator<Item = Change> {
        let entries =
            self.journal().filter_map(|(at, stored)| Tip::decode(auth, at, stored.into()));
        entries.flat_map(|tip| tip.entry.changes)
    }

    /// The journal's latest edit of each subject for which `held` has another or none, unless its
    /// loss has been accepted.
    pub(super) fn lost_edits(
        &self,
        auth: &Authenticator,
        held: &BTreeMap<Subject, Edit>,
    ) -> BTreeMap<Subject, Edit> {
        let (mut lost, mut judged, mut given_up) =
            (BTreeMap::new(), HashSet::new(), HashSet::new());
        let (mut is_unbroken, mut is_pinned, mut expected) = (true, false, None);
        for (number, stored) in self.journal().rev() {
            let Some(Tip { position, entry, .. }) = Tip::decode(auth, number, stored.into()) else {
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
                // Where entries are missing, one of them may have made a later edit.
                let is_held = held.get(&subject).is_some_and(|held| {
                    held.id == edit.id || (!is_unbroken && held.number > edit.number)
                });
                if judged.insert(subject.clone()) && !is_held && !given_up.contains(&edit.id) {
                    lost.insert(subject, edit);
                }
            }
        }
        lost
    }

    /// A fresh entry for a journal whose end is unusable.
    pub(super) fn restart_journal(
        &self,
        auth: &Authenticator,
        contents: &Contents,
        header: &[u8],
    ) -> Tip {
        let note = self.entries.get(path::BACKUP_NOTE);
        let note =
            note.and_then(|note| auth.decode_dated::<BackupNote>(path::BACKUP_NOTE, note).ok());
        // Counts every version as being in no backup.
        let made = note.map_or(0, |(note, _)| note.versions_made) + contents.versions;
        Tip::first(auth, contents.position.number + 1, header, made)
    }
}
