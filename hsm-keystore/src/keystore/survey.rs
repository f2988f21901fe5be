//! Checking a whole store against itself and against what this node has seen, and accepting a loss.

use std::collections::{BTreeMap, HashSet};
use std::fmt;

use super::access::Attempts;
use super::edits::Edits;
use super::error::{KeyError, Result};
use super::format::{
    Authenticator, BackupNote, Digest, Edit, Header, Position, Subject, Tip, path,
};
use super::seen::Mark;
use super::write::Write;
use super::{Backup, Keystore};
use crate::store::Transaction;

/// In one journal entry, which must fit an etcd request and a backup however great the loss.
const MOST_GIVEN_UP: usize = 256;

/// A copy of the store, and what is wrong with it.
pub struct Survey {
    pub copy: Backup,
    /// Names, and key versions, deleted ones included.
    pub names: usize,
    pub versions: u64,
    /// Why the store as a whole is not the one that this node knew.
    pub went_back: Option<String>,
    pub findings: Vec<Finding>,
    contents: Contents,
    /// What the damaged records should be, which accepting must not forget.
    awaited: BTreeMap<Subject, Edit>,
    mark: Mark,
}

#[derive(Clone, Debug)]
pub enum Finding {
    /// The store lacks the latest change that this node saw, or that its own journal shows.
    Behind {
        subject: Subject,
        seen: Edit,
        stored: Option<Edit>,
    },
    Damaged {
        subject: Subject,
        fault: KeyError,
    },
    /// The key is served, but a version has no recovery seal, or one that earlier custodians open.
    Unsealed {
        subject: Subject,
    },
}

/// What can be believed of a copy.
pub(super) struct Contents {
    /// Of the last journal entry, authentic or not.
    pub position: Position,
    /// That entry, if it is authentic and vouches for the header.
    pub tip: Option<Tip>,
    pub edits: Edits,
    /// The edits that the journal shows, where `edits` has another or none.
    pub lost: BTreeMap<Subject, Edit>,
    pub damaged: BTreeMap<Subject, KeyError>,
    pub unsealed: Vec<Subject>,
    pub names: usize,
    pub versions: u64,
    pub header: Header,
}

impl Keystore {
    /// Copies the store and checks every record. It needs the HSM only for the store key.
    pub async fn survey(&self) -> Result<Survey> {
        let view = self.inner.sync().await?;
        // The seen log first: it follows the store, so in this order it is never ahead by accident.
        let mark = self.inner.seen.mark().await?;
        let seen = self.inner.seen.all_edits().await?;
        let copy = Backup::of(&self.inner.store).await?;
        let auth = self.inner.authenticator(&copy.stored_header()?).await?;
        let contents = copy.contents(&auth)?;

        let mut differing = Vec::new();
        for seen in seen.iter() {
            let (subject, seen) = seen?;
            let stored = contents.edits.get(&subject)?;
            if stored != Some(seen) {
                differing.push((subject, seen, stored));
            }
        }
        let mut not_in_history: HashSet<_> = differing.iter().map(|(_, seen, _)| seen.id).collect();
        for tip in copy.history(&auth) {
            if not_in_history.is_empty() {
                break;
            }
            for change in tip?.entry.changes {
                not_in_history.remove(&change.edit.id);
            }
        }
        let mut lacking = contents.lost.clone();
        for (subject, seen, stored) in differing {
            let latest = contents.lost.get(&subject).copied().or(stored);
            let is_later = latest.is_some_and(|latest| latest.number > seen.number);
            if !is_later || not_in_history.contains(&seen.id) {
                lacking.insert(subject, seen);
            }
        }
        let (awaited, behind): (BTreeMap<_, _>, BTreeMap<_, _>) =
            lacking.into_iter().partition(|(subject, _)| contents.damaged.contains_key(subject));
        let behind = behind.into_iter().map(|(subject, seen)| contents.behind(subject, seen));
        let behind = behind.collect::<Result<Vec<_>>>()?.into_iter();
        let damaged = (contents.damaged.clone().into_iter())
            .map(|(subject, fault)| Finding::Damaged { subject, fault });
        let unsealed = contents.unsealed.iter().map(|it| Finding::Unsealed { subject: it.clone() });
        let findings = behind.chain(damaged).chain(unsealed).collect();
        let (versions, went_back) = (contents.versions, view.tip.as_ref().err().cloned());
        Ok(Survey {
            copy,
            names: contents.names,
            versions,
            went_back,
            findings,
            contents,
            awaited,
            mark,
        })
    }

    /// Notes that the surveyed copy is safe in a backup file.
    pub async fn note_backup(&self, survey: &Survey) -> Result<()> {
        let view = self.inner.sync().await?;
        if !view.header.has_keys_of(&survey.contents.header) {
            return Err(KeyError::Conflict);
        }
        let broken = || KeyError::WentBack("its journal is broken".into());
        let tip = survey.contents.tip.as_ref().ok_or_else(broken)?;
        let note = BackupNote { at: survey.copy.taken_at, versions_made: tip.entry.versions_made };
        let note = view.auth.encode(path::BACKUP_NOTE, &note);
        let transaction = Transaction {
            expect: vec![
                (tip.path(), Some(tip.stored.clone())),
                (path::HEADER.into(), Some(view.stored_header.clone())),
            ],
            write: vec![(path::BACKUP_NOTE.into(), Some(note))],
        };
        self.inner.store.commit(transaction).await?.then_some(()).ok_or(KeyError::Conflict)
    }

    /// Makes this node take the surveyed store as it is. Damaged records stay, and stay refused.
    pub async fn accept(&self, survey: &Survey) -> Result<()> {
        let Survey { contents, awaited, copy, .. } = survey;
        let view = self.inner.view()?;
        let (mut mark, mut position) = (survey.mark, contents.position);
        // Before a lost name can be used again, unless the store takes no write until then.
        if view.tip.is_ok() && self.inner.end_drafts().await? {
            mark.position = self.inner.seen.mark().await?.position;
        }
        if contents.tip.is_none() {
            let header = copy.stored_header()?;
            let tip = copy.restart_journal(&view.auth, contents, &header)?;
            position = tip.position;
            let transaction = Transaction {
                expect: vec![(tip.path(), None), (path::HEADER.into(), Some(header))],
                write: vec![(tip.path(), Some(tip.stored))],
            };
            self.inner.store.commit(transaction).await?.then_some(()).ok_or(KeyError::Conflict)?;
        }
        awaited.iter().try_for_each(|(subject, edit)| contents.edits.put(subject, edit))?;
        let is_reset = self.inner.seen.reset(Some(mark), mark.store, position, &contents.edits);
        is_reset.await?.then_some(()).ok_or(KeyError::Conflict)?;
        if view.tip.is_err() {
            self.inner.end_drafts().await?;
        }

        // The journal still tells of the lost edits. Unless it also says that they were given up,
        // every later rehearsal, and every node that joins, would report them again.
        let lost: Vec<_> = contents.losses().map(|(_, edit)| edit.id).collect();
        for some in lost.chunks(MOST_GIVEN_UP) {
            let (mut write, attempts) = (Write::default(), Attempts::new());
            write.given_up.extend(some);
            while !self.inner.commit(&*self.inner.sync().await?, &write).await? {
                attempts.again()?;
            }
        }
        Ok(())
    }
}

impl Contents {
    /// What the journal shows to have been removed or put back, as opposed to damaged.
    pub fn losses(&self) -> impl Iterator<Item = (&Subject, &Edit)> {
        self.lost.iter().filter(|(subject, _)| !self.damaged.contains_key(subject))
    }

    pub fn behind(&self, subject: Subject, seen: Edit) -> Result<Finding> {
        Ok(Finding::Behind { stored: self.edits.get(&subject)?, subject, seen })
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
        let header = auth.decode_header(&self.stored_header()?)?;
        let (edits, mut damaged, mut unsealed) = (Edits::new()?, BTreeMap::new(), Vec::new());
        let (mut names, mut versions) = (0, 0);
        for name in self.names() {
            let name = name?;
            let (record, subject) = (self.record(auth, &name)?, Subject::Key(name));
            names += 1;
            let record = match record {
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
            } else if !record.versions.iter().all(|version| header.is_sealed(&version.secret)) {
                unsealed.push(subject.clone());
            }
            versions += record.versions.len() as u64;
            edits.put(&subject, &record.edit)?;
        }
        for (name, document) in &header.documents {
            let subject = Subject::Document(name.clone());
            if self.document(document)?.is_none() {
                let fault = KeyError::Damaged(format!("the stored {subject} was altered"));
                damaged.insert(subject.clone(), fault);
            }
            edits.put(&subject, &document.edit)?;
        }

        header.custodians.iter().try_for_each(|edit| edits.put(&Subject::Custodians, edit))?;
        let (lost, tip) = (self.lost_edits(auth, &edits)?, self.tip(auth)?);
        let (number, stored) = self.last_entry()?;
        let position = Position { number, digest: Digest::of(&stored), epoch: auth.epoch() };
        Ok(Contents { position, tip, edits, lost, damaged, unsealed, names, versions, header })
    }
}

impl Finding {
    pub fn subject(&self) -> &Subject {
        let (Self::Behind { subject, .. }
        | Self::Damaged { subject, .. }
        | Self::Unsealed { subject }) = self;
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
            Self::Unsealed { subject } => write!(
                f,
                "{subject} has a version that is not sealed to the present recovery key; `kesbox \
                 store mend` seals it, with no backup"
            ),
        }
    }
}
