//! Making a [`Backup`] of a continuous copy.

use std::iter::repeat;
use std::sync::Arc;

use jiff::Timestamp;

use super::Destination;
use super::listing::Listing;
use super::segment::{self, Contents, DRAFT};
use crate::hsm::Hsm;
use crate::keystore::Backup;
use crate::keystore::edits::Edits;
use crate::keystore::error::{KeyError, Result};
use crate::keystore::format::{Authenticator, Change, Header, Record, Subject, path, peek};
use crate::keystore::keyring::Keyring;
use crate::recovery::{RecoveryInfo, RecoveryKey};
use crate::store::Scratch;

/// In one journal entry, which must fit an etcd request.
const MOST_CHANGES: usize = 256;
/// A node that is still serving may compact the copy while it is read.
const ATTEMPTS: usize = 3;

/// A copy that has been found, and not opened yet.
pub struct ContinuousCopy {
    pub(super) destination: Arc<dyn Destination>,
    pub(super) listing: Listing,
    opener: Header,
    written_at: Timestamp,
}

pub struct Gathered {
    pub backup: Backup,
    /// By the header's revision, the path and the edit's number. Each value is the entry's.
    drafts: Scratch,
}

impl ContinuousCopy {
    pub async fn find(destination: Arc<dyn Destination>) -> Result<Self> {
        let listing = Listing::of(&*destination).await?;
        let mut candidates = listing.segments.clone();
        candidates.sort_by_key(|segment| segment.epoch);
        for newest in candidates.iter().rev() {
            if let Some((written_at, opener)) = segment::opener(&*destination, newest).await?
                && opener.epoch() == newest.epoch
            {
                return Ok(Self { destination, listing, opener, written_at });
            }
        }
        Err(KeyError::Copy(format!("{} holds no readable continuous copy", destination.place())))
    }

    /// What the copy says of its recovery key. Combining the shares is what checks it.
    pub fn recovery(&self) -> Option<RecoveryInfo> {
        self.opener.recovery.as_ref().map(|recovery| recovery.info.clone())
    }

    /// Unchecked, unlike the date of the backup that it opens to.
    pub fn written_at(&self) -> Timestamp {
        self.written_at
    }

    pub async fn open_with_key(self, key: &RecoveryKey) -> Result<Backup> {
        let auth = self.opener.unlock_with(key)?;
        self.open(&auth).await
    }

    pub async fn open_with_hsms(self, hsms: Vec<Hsm>) -> Result<Backup> {
        let auth = Keyring::new(hsms).unlock(&self.opener).await?;
        self.open(&auth).await
    }

    pub(super) async fn open(self, auth: &Authenticator) -> Result<Backup> {
        let (destination, mut listing) = (&*self.destination, self.listing);
        let mut gathered = gather(destination, &listing, auth).await?;
        for _ in 1..ATTEMPTS {
            if gathered.backup.gaps.is_empty() {
                break;
            }
            let earlier = std::mem::replace(&mut listing, Listing::of(destination).await?);
            if listing.base() != earlier.base() {
                gathered = gather(destination, &listing, auth).await?;
            }
        }
        let backup = gathered.settle(auth)?;
        if backup.unchecked_header()?.epoch() < auth.epoch() {
            return Err(KeyError::Copy(format!(
                "the copy in {} ends under a store key that has been replaced, so earlier \
                 custodians could have forged it; use a backup",
                destination.place()
            )));
        }
        Ok(backup)
    }
}

/// Applies the segments in order. What is damaged or missing is left out, and listed.
pub async fn gather(
    destination: &dyn Destination,
    listing: &Listing,
    auth: &Authenticator,
) -> Result<Gathered> {
    let (entries, drafts) = (Scratch::new()?, Scratch::new()?);
    let (listing, mut gaps) = listing.without_forgeries(auth.epoch());
    let base = listing.base().or(listing.fulls().next_back());
    let segments = match base {
        Some(base) => Vec::from_iter([base].into_iter().chain(listing.steps_on(base))),
        None => listing.segments.iter().collect(),
    };
    let last = listing.segments.iter().map(|segment| segment.to).max();
    match base.map(|base| listing.reach(base)) {
        None => gaps.push("the copy's full segment is missing".to_owned()),
        Some(reach) if Some(reach) < last => {
            gaps.push(format!("the copy lacks a step after write {reach}"));
        }
        Some(_) => {}
    }

    let mut taken_at = Timestamp::MIN;
    for segment in segments {
        let is_outdated = base.is_some_and(|base| segment.to < base.to);
        for name in segment.files() {
            let read = segment::read(destination, auth, segment, &name).await?;
            let Ok(Contents { written_at, entries: all }) = read.map_err(|why| gaps.push(why))
            else {
                continue;
            };
            taken_at = taken_at.max(written_at);
            for (path, value) in all {
                match path.strip_prefix(DRAFT) {
                    Some(path) => {
                        drafts.put(&draft_place(segment.revision, path, &value), &value)?
                    }
                    None if is_outdated => {}
                    None if value.is_empty() => entries.remove(&path)?,
                    None => entries.put(&path, &value)?,
                }
            }
        }
    }
    Ok(Gathered { backup: Backup { gaps, ..Backup::new(entries, taken_at) }, drafts })
}

impl Gathered {
    pub(super) fn settle(mut self, opening: &Authenticator) -> Result<Backup> {
        let Some(stored) = self.backup.entries.get(path::HEADER)? else {
            let gaps = self.backup.gaps.join("; ");
            return Err(KeyError::Copy(format!("nothing of the copy opens: {gaps}")));
        };
        // Which earlier store keys count is for the authentic header to say.
        let auth = opening.as_of(&peek(path::HEADER, &stored)?)?;
        self.apply_drafts(&auth, &auth.decode_header(&stored)?)?;
        complete_journal(&self.backup, &auth, &stored)?;
        Ok(self.backup)
    }

    /// Nothing says whether the last drafts were committed, so each counts as if it was. A draft
    /// has all that was committed before it, and so replaces those with a lower number.
    fn apply_drafts(&mut self, auth: &Authenticator, header: &Header) -> Result<()> {
        let (entries, revision, mut applied) = (&self.backup.entries, header.revision, None);
        for draft in self.drafts.under(&format!("{revision}\t")) {
            let (place, value) = draft?;
            let path = place.split('\t').nth(1).unwrap_or_default();
            let Some(name) = path::name_in(path) else { continue };
            let mut record: Record = auth.decode(path, &value)?;
            let this = Some((name.to_owned(), record.edit.number));
            match self.backup.record(auth, name)? {
                Ok(Some(mut rival)) if applied == this => {
                    rival.take_in(record);
                    record = rival;
                }
                Ok(Some(held)) if held.edit.number >= record.edit.number => continue,
                _ => applied = this,
            }
            self.backup.put_record(auth, name, &record)?;
            self.backup.drafted.insert(name.into());
            for (version, under) in
                record.versions.iter().flat_map(|it| repeat(it).zip(header.wrappings()))
            {
                let spare = path::copy(under.id, version.info.id);
                if let Some(value) = self.drafts.get(&draft_place(revision, &spare, &[]))? {
                    entries.put(&spare, &value)?;
                }
            }
        }
        Ok(())
    }
}

/// Adds entries for the records that are ahead of the journal, which would look like a loss.
pub fn complete_journal(backup: &Backup, auth: &Authenticator, header: &[u8]) -> Result<()> {
    let (Some(mut tip), journalled) = (backup.tip(auth)?, Edits::new()?) else { return Ok(()) };
    for entry in backup.history(auth) {
        let changes = entry?.entry.changes;
        changes.iter().try_for_each(|change| journalled.put(&change.subject, &change.edit))?;
    }
    let change_of = |name: String| -> Result<Option<Change>> {
        let Ok(Some(Record { edit, .. })) = backup.record(auth, &name)? else { return Ok(None) };
        let subject = Subject::Key(name);
        let is_ahead = journalled.get(&subject)?.is_none_or(|last| last.number < edit.number);
        Ok(is_ahead.then_some(Change { subject, edit }))
    };
    let mut ahead = backup.names().filter_map(|name| name.and_then(change_of).transpose()).fuse();
    loop {
        let changes = ahead.by_ref().take(MOST_CHANGES).collect::<Result<Vec<_>>>()?;
        if changes.is_empty() {
            return Ok(());
        }
        tip = tip.next(auth, header, changes.len() as u64, changes, Vec::new());
        backup.entries.put(&tip.path(), &tip.stored)?;
    }
}

fn draft_place(revision: u64, path: &str, value: &[u8]) -> String {
    let edit = peek::<Record>(path, value).map(|record| record.edit);
    let edit = edit.map(|edit| format!("{:020}\t{}", edit.number, edit.id)).unwrap_or_default();
    format!("{revision}\t{path}\t{edit}")
}
