//! Checking a whole store against itself and against what this node has seen, and accepting a loss.

use std::collections::{BTreeMap, HashSet};
use std::fmt;

use super::error::{KeyError, Result};
use super::format::{
    Authenticator, BackupNote, Change, Digest, Edit, Header, Position, Subject, Tip, path,
};
use super::memory::Mark;
use super::{Backup, Keystore};
use crate::store::Transaction;

/// A copy of the store, and what is wrong with it.
pub struct Survey {
    pub copy: Backup,
    /// Key versions, deleted ones included.
    pub versions: u64,
    /// Why the store as a whole is not the one that this node knew.
    pub went_back: Option<String>,
    pub findings: Vec<Finding>,
    contents: Contents,
    mark: Mark,
}

#[derive(Clone, Debug)]
pub enum Finding {
    /// The store lacks the latest change that this node saw.
    Behind {
        subject: Subject,
        seen: Edit,
        stored: Option<Edit>,
    },
    Damaged {
        subject: Subject,
        fault: KeyError,
    },
}

/// What can be believed of a copy.
pub(super) struct Contents {
    /// Of the last journal entry, authentic or not.
    pub position: Position,
    /// That entry, if it is authentic and vouches for the header.
    pub tip: Option<Tip>,
    pub edits: BTreeMap<Subject, Edit>,
    pub damaged: BTreeMap<Subject, KeyError>,
    pub versions: u64,
}

impl Keystore {
    /// Copies the store and checks every record. It needs the HSM only for the store key.
    pub async fn survey(&self) -> Result<Survey> {
        let view = self.inner.sync().await?;
        // The memory first: it follows the store, so in this order it is never ahead by accident.
        let mark = self.inner.memory.mark().await?;
        let seen = self.inner.memory.all_edits().await?;
        let copy = Backup::of(&self.inner.store).await?;
        let contents = copy.contents(&view.auth)?;

        let differing: Vec<_> = (seen.into_iter())
            .filter(|(subject, seen)| contents.edits.get(subject) != Some(seen))
            .filter(|(subject, _)| !contents.damaged.contains_key(subject))
            .collect();
        let mut history = HashSet::new();
        if !differing.is_empty() {
            history.extend(copy.history(&view.auth).map(|change| change.edit.id));
        }
        let behind = differing.into_iter().filter_map(|(subject, seen)| {
            let stored = contents.edits.get(&subject).copied();
            let is_later = stored.is_some_and(|stored| stored.number > seen.number);
            let is_fine = is_later && history.contains(&seen.id);
            (!is_fine).then_some(Finding::Behind { subject, seen, stored })
        });
        let damaged = (contents.damaged.clone().into_iter())
            .map(|(subject, fault)| Finding::Damaged { subject, fault });
        let findings = behind.chain(damaged).collect();
        let (versions, went_back) = (contents.versions, view.tip.as_ref().err().cloned());
        Ok(Survey { copy, versions, went_back, findings, contents, mark })
    }

    /// Notes that the surveyed copy is safe in a backup file.
    pub async fn note_backup(&self, survey: &Survey) -> Result<()> {
        let view = self.inner.view().await?;
        let broken = || KeyError::WentBack("its journal is broken".into());
        let tip = survey.contents.tip.as_ref().ok_or_else(broken)?;
        let note = BackupNote { at: survey.copy.taken_at, versions_made: tip.entry.versions_made };
        let note = view.auth.encode(path::BACKUP_NOTE, &note);
        let transaction = Transaction {
            expect: vec![(tip.path(), Some(tip.stored.clone()))],
            write: vec![(path::BACKUP_NOTE.into(), Some(note))],
        };
        self.inner.store.commit(transaction).await?.then_some(()).ok_or(KeyError::Conflict)
    }

    /// Makes this node take the surveyed store as it is. Damaged records stay, and stay refused.
    pub async fn accept(&self, survey: &Survey) -> Result<()> {
        let Survey { contents, mark, copy, .. } = survey;
        let view = self.inner.view().await?;
        let mut position = contents.position;
        if contents.tip.is_none() {
            // The journal's end is unusable, so it goes on from a fresh entry.
            let made = view.backup.map_or(0, |note| note.versions_made) + contents.versions;
            let header = copy.stored_header()?;
            let tip = Tip::first(&view.auth, position.number + 1, header, made);
            position = tip.position;
            let transaction = Transaction {
                expect: vec![(tip.path(), None), (path::HEADER.into(), Some(header.to_vec()))],
                write: vec![(tip.path(), Some(tip.stored))],
            };
            self.inner.store.commit(transaction).await?.then_some(()).ok_or(KeyError::Conflict)?;
        }
        let is_reset = self.inner.memory.reset(Some(*mark), mark.store, position, &contents.edits);
        is_reset.await?.then_some(()).ok_or(KeyError::Conflict)
    }
}

impl Survey {
    /// Whether there is a loss that [`Keystore::accept`] would settle.
    pub fn has_loss(&self) -> bool {
        let is_behind = |finding: &Finding| matches!(finding, Finding::Behind { .. });
        self.went_back.is_some() || self.findings.iter().any(is_behind)
    }

    /// A short code that differs whenever the findings do, to confirm that these were shown.
    pub fn code(&self) -> String {
        let shown = format!("{:?} {:?} {:?}", self.mark.acceptance, self.went_back, self.findings);
        hex::encode(&Digest::of(shown.as_bytes()).0[..4])
    }
}

impl Backup {
    pub(super) fn contents(&self, auth: &Authenticator) -> Result<Contents> {
        let header: Header = auth.decode(path::HEADER, self.stored_header()?)?;
        let (mut edits, mut damaged, mut versions) = (BTreeMap::new(), BTreeMap::new(), 0);
        for name in self.names() {
            let subject = Subject::Key(name.into());
            let record = match self.record(auth, name) {
                Ok(record) => record,
                Err(fault) => {
                    damaged.insert(subject, fault);
                    continue;
                }
            };
            let Some(record) = record else { continue };
            if !header.can_unwrap(&record) {
                let fault = format!("{subject} needs a retired wrapping key");
                damaged.insert(subject.clone(), KeyError::Damaged(fault));
            }
            versions += record.versions.len() as u64;
            edits.insert(subject, record.edit);
        }
        for (name, document) in &header.documents {
            let subject = Subject::Document(name.clone());
            if self.document(document).is_none() {
                let fault = KeyError::Damaged(format!("the stored {subject} was altered"));
                damaged.insert(subject.clone(), fault);
            }
            edits.insert(subject, document.edit);
        }

        let (number, stored) = self.journal().next_back().unwrap_or_default();
        let position = Position { number, digest: Digest::of(stored) };
        let header = self.header_digest()?;
        let tip = Tip::decode(auth, number, stored.to_vec()).filter(|t| t.entry.header == header);
        Ok(Contents { position, tip, edits, damaged, versions })
    }

    fn journal(&self) -> impl DoubleEndedIterator<Item = (u64, &[u8])> {
        self.under(path::JOURNAL).filter_map(|(path, stored)| {
            let number = path[path::JOURNAL.len()..].parse().ok()?;
            (*path == path::journal(number) && number < u64::MAX / 2).then_some((number, &**stored))
        })
    }

    /// Every change in this copy's journal, oldest first.
    pub(super) fn history(&self, auth: &Authenticator) -> impl Iterator<Item = Change> {
        let entries =
            self.journal().filter_map(|(at, stored)| Tip::decode(auth, at, stored.into()));
        entries.flat_map(|tip| tip.entry.changes)
    }
}

impl Finding {
    pub fn subject(&self) -> &Subject {
        let (Self::Behind { subject, .. } | Self::Damaged { subject, .. }) = self;
        subject
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Behind { subject, seen, stored: None } => {
                write!(f, "{subject} is missing; this node saw it {seen}")
            }
            Self::Behind { subject, seen, stored: Some(stored) } => {
                write!(f, "{subject} was last {stored}; this node saw it {seen}")
            }
            Self::Damaged { fault, .. } => fault.fmt(f),
        }
    }
}
