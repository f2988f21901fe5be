//! Putting back single records and documents that are damaged or lost.

use super::access::Attempts;
use super::error::{KeyError, Result};
use super::format::{Digest, Edit, Record, Subject, Tip};
use super::view::View;
use super::write::Write;
use super::{Backup, Finding, Keystore};

impl Keystore {
    /// Mends one finding from a backup or, for a document, from any of `copies` that is the very
    /// value. Returns false if none of them has anything better than the store.
    ///
    /// A record that is older than what this node saw stays refused until that is accepted.
    pub async fn mend(
        &self,
        finding: &Finding,
        backup: Option<&Backup>,
        copies: &[Vec<u8>],
    ) -> Result<bool> {
        let stored = match finding {
            Finding::Behind { stored, .. } => *stored,
            Finding::Unsealed { subject: Subject::Key(name) } => {
                return self.mend_seals(name).await;
            }
            Finding::Damaged { .. } | Finding::Unsealed { .. } => None,
        };
        match (finding.subject(), backup) {
            (Subject::Key(name), Some(backup)) => self.mend_record(name, stored, backup).await,
            (Subject::Key(_), None) | (Subject::Custodians, _) => Ok(false),
            (Subject::Document(name), _) => self.mend_document(name, backup, copies).await,
        }
    }

    async fn mend_record(&self, name: &str, stored: Option<Edit>, backup: &Backup) -> Result<bool> {
        let attempts = Attempts::new();
        loop {
            let (view, found) = self.inner.find(name).await?;
            view.tip()?;
            if let Err(newer @ KeyError::Newer(_)) = found.record {
                return Err(newer);
            }
            let Some(mut record) = self.trusted_record(&view, backup, name).await? else {
                return Ok(false);
            };
            let is_better = stored.is_none_or(|stored| record.edit.number > stored.number);
            let opens = |own: &Option<_>| own.iter().all(|own| view.header.can_unwrap(own));
            if found.record.as_ref().is_ok_and(opens)
                || !is_better
                || !view.header.can_unwrap(&record)
            {
                return Ok(false);
            }
            let seen = self.inner.seen.edits(&[Subject::Key(name.into())]).await?;
            // The draft that would encrypt may have lost, and be an import that its author knows.
            if backup.drafted.contains(name)
                && record.ends_with_rivals()
                && seen != [Some(record.edit)]
            {
                tracing::warn!(
                    "the copy has rival drafts of key {name:?}, which only a restore settles"
                );
                return Ok(false);
            }
            self.seal_afresh(&view, name, &mut record).await?;
            if seen != [Some(record.edit)] || backup.record(&view.auth, name)?.is_err() {
                self.inner.set_aside(&found).await?;
            }
            let mut write = Write::default();
            write.put(&view, &found, &record);
            if self.inner.commit(&view, &write).await? {
                return Ok(true);
            }
            attempts.again()?;
        }
    }

    /// Those who were removed can forge a record under an earlier store key. So it counts only if
    /// the store's own journal shows its edit to be as old, and then they knew all its versions.
    async fn trusted_record(
        &self,
        view: &View,
        backup: &Backup,
        name: &str,
    ) -> Result<Option<Record>> {
        let auth = &view.auth;
        if let Ok(record) = backup.record(auth, name)? {
            return Ok(record);
        }
        let of_epoch = |epoch| {
            let record = backup.record(&auth.accepting_from(epoch), name);
            record.map(|record| Some((epoch, record.ok()??))).transpose()
        };
        let Some((epoch, record)) = (0..auth.epoch()).rev().find_map(of_epoch).transpose()? else {
            return Ok(None);
        };
        let made_it = |tip: &Tip| tip.entry.changes.iter().any(|it| it.edit == record.edit);
        let maker = backup.history(auth).find(|tip| tip.as_ref().map_or(true, made_it));
        let Some(Tip { mut position, .. }) = maker.transpose()? else { return Ok(None) };
        if position.epoch > epoch {
            return Ok(None);
        }
        // An entry under the present key pins all those before it.
        while position.epoch < auth.epoch() {
            match self.inner.entries_after(auth, position).await?.and_then(|mut all| all.pop()) {
                Some(later) => position = later.position,
                None => return Ok(None),
            }
        }
        Ok(Some(record))
    }

    async fn mend_seals(&self, name: &str) -> Result<bool> {
        let attempts = Attempts::new();
        loop {
            let (view, found) = self.inner.find(name).await?;
            let Ok(Some(mut record)) = found.record.clone() else { return Ok(false) };
            let is_whole = self.seal_afresh(&view, name, &mut record).await?;
            let mut write = Write::default();
            write.put(&view, &found, &record);
            if self.inner.commit(&view, &write).await? {
                return Ok(is_whole);
            }
            attempts.again()?;
        }
    }

    /// A backup may be from before there were custodians, or from before the present ones. Returns
    /// false if a version stays as it is because the HSM does not open it.
    async fn seal_afresh(&self, view: &View, name: &str, record: &mut Record) -> Result<bool> {
        let (header, mut is_whole) = (&view.header, true);
        for stored in record.versions.iter_mut().filter(|it| !header.is_sealed(&it.secret)) {
            match self.inner.reveal(view, name, stored).await {
                Err(KeyError::Damaged(_)) => is_whole = false,
                version => *stored = self.protect(view, name, &version?).await?,
            }
        }
        Ok(is_whole)
    }

    /// The header's digest decides, so the copies need not be trusted.
    async fn mend_document(
        &self,
        name: &str,
        backup: Option<&Backup>,
        copies: &[Vec<u8>],
    ) -> Result<bool> {
        let (_, Some(listed)) = self.listed(name).await? else { return Ok(false) };
        let backed_up = backup.map_or(Ok(None), |backup| backup.document(&listed))?;
        match backed_up.iter().chain(copies).find(|value| Digest::of(value) == listed.digest) {
            Some(value) => self.write_parts(&listed, value).await.map(|()| true),
            None => Ok(false),
        }
    }
}
