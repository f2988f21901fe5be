//! Moving every secret to another wrapping key or recovery key, while nodes go on serving.
//!
//! The header is switched first. Every write is conditional on the header, so from then on nothing
//! new needs the old key, and each record can be moved by itself, in any order, any number of times.
//! Both kinds of move also replace the store key, which the old HSM or custodians can open.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use super::Keystore;
use super::access::Attempts;
use super::error::{KeyError, Result};
use super::format::{Action, Change, Edit, Id, Protection, Subject, path};
use super::keyring::{Protector, overlapped};
use super::view::View;
use super::write::{Found, MOST_RECORDS, Write};
use crate::recovery::{RecoveryInfo, Sealer};
use crate::store::MOST_BYTES;

/// How many of the store's names have been dealt with.
#[derive(Clone, Copy, Debug)]
pub struct Progress {
    pub done: usize,
    pub total: usize,
}

/// What one run did. When it is returned, no record needs an earlier key.
#[derive(Clone, Copy, Debug, Default)]
pub struct Rewrapped {
    /// Names in the store, deleted ones included.
    pub names: usize,
    /// Versions that this run moved.
    pub versions: usize,
}

#[derive(Default)]
struct Pass {
    moved: Rewrapped,
    /// Records that it wrote, for their secrets or for their tags.
    rewritten: usize,
    faults: Vec<KeyError>,
}

impl Keystore {
    /// Makes `sealer` the store's recovery key in place of `old`, and seals every version to it.
    /// It can be repeated.
    pub async fn reseal(
        &self,
        old: Option<&RecoveryInfo>,
        sealer: &Sealer,
        progress: impl Fn(Progress),
    ) -> Result<Rewrapped> {
        let attempts = Attempts::new();
        loop {
            let view = self.inner.sync().await?;
            let now = view.header.recovery.as_ref().map(|now| &now.info);
            if now == Some(sealer.info()) {
                break;
            }
            // The new shares would not open what was sealed to a key that came in between.
            if now != old {
                return Err(KeyError::Setup("someone else has just changed the custodians".into()));
            }
            let protector = self.inner.keyring.protector(&view).await?.with_sealer(sealer);
            let mut header = view.header.successor();
            let edit = Edit::after(header.custodians.as_ref(), Action::Written);
            header.custodians = Some(edit);
            let write = if old.is_some() {
                view.require_format_2("a change of custodians")?;
                self.with_new_key(&view, header, &protector).await?
            } else {
                protector.describe(&mut header, &view.auth).await?;
                Write::of_header(header)
            };
            let mut write = write.outdating_backups();
            write.changes.push(Change { subject: Subject::Custodians, edit });
            if self.inner.commit(&view, &write).await? {
                break;
            }
            attempts.again()?;
        }
        let mut moved = Rewrapped::default();
        let view = self.rewrap_all(&mut moved, &progress).await?;
        let is_ours = view.header.recovery.as_ref().is_some_and(|now| now.info == *sealer.info());
        is_ours.then_some(moved).ok_or(KeyError::Conflict)
    }

    /// Repeats passes until one finds nothing to move under a header that stayed the same.
    pub(super) async fn rewrap_all(
        &self,
        moved: &mut Rewrapped,
        progress: &impl Fn(Progress),
    ) -> Result<Arc<View>> {
        // A later pass would send a progress bar back to its start.
        let mut is_shown = moved.names == 0;
        loop {
            let view = self.inner.sync().await?;
            view.tip()?;
            let pass = self
                .pass(|step| {
                    if is_shown {
                        progress(step)
                    }
                })
                .await?;
            *moved = Rewrapped { versions: moved.versions + pass.moved.versions, ..pass.moved };
            is_shown = false;
            // A damaged record must not keep the earlier store key in force. One that is missing
            // or behind may yet be put back or accepted, and then still needs its new tag.
            let is_settled = pass.faults.iter().all(|fault| matches!(fault, KeyError::Damaged(_)));
            if view.header.accepts_earlier_key() && is_settled {
                self.refuse_earlier_keys(&view).await?;
                continue;
            }
            if let Some(first) = pass.faults.first() {
                return Err(KeyError::Damaged(format!(
                    "{} of {} keys could not be moved, so keep the old key; `kesbox store check` \
                     lists them. The first: {first}",
                    pass.faults.len(),
                    moved.names
                )));
            }
            let now = self.inner.sync().await?;
            if pass.rewritten == 0 && now.stored_header == view.stored_header {
                return Ok(view);
            }
        }
    }

    async fn pass(&self, progress: impl Fn(Progress)) -> Result<Pass> {
        let paths = self.inner.store.paths(path::RECORDS).await?;
        let names = paths.iter().filter_map(|path| path::name_in(path));
        let mut names: BTreeSet<_> = names.map(str::to_owned).collect();
        // A record that has gone missing can come back from a backup only with the old key.
        self.inner.remember().await?;
        for seen in self.inner.seen.all_edits().await?.iter() {
            if let (Subject::Key(name), _) = seen? {
                names.insert(name);
            }
        }
        let names = Vec::from_iter(names);
        let mut pass = Pass::default();
        while pass.moved.names < names.len() {
            let rest = &names[pass.moved.names..];
            self.move_batch(&rest[..rest.len().min(MOST_RECORDS)], &mut pass).await?;
            progress(Progress { done: pass.moved.names, total: names.len() });
        }
        Ok(pass)
    }

    /// Moves as many of `names` as fit in one transaction.
    async fn move_batch(&self, names: &[String], pass: &mut Pass) -> Result<()> {
        // Kept across attempts, so that a key which keeps changing does not repeat the HSM's work.
        let mut prepared = HashMap::new();
        let mut attempts = None;
        loop {
            let (view, mut batch) = self.inner.find_all(names).await?;
            // A quarter, as the new wrapping may be that much larger than the old.
            let mut size = 0;
            let fitting = batch.iter().take_while(|found| {
                size += found.size();
                size <= MOST_BYTES / 4
            });
            batch.truncate(fitting.count().max(1));
            let protector = self.inner.keyring.protector(&view).await?;
            self.prepare(&view, &protector, &batch, &mut prepared).await?;

            let (mut write, mut faults, mut versions) = (Write::default(), Vec::new(), 0);
            for found in &batch {
                let (moved, fault) = move_record(&view, &protector, found, &prepared, &mut write);
                versions += moved;
                faults.extend(fault);
            }
            if write.entries.is_empty() || self.inner.commit(&view, &write).await? {
                pass.moved.names += batch.len();
                pass.moved.versions += versions;
                pass.rewritten += write.entries.len() / 2;
                pass.faults.extend(faults);
                return Ok(());
            }
            attempts.get_or_insert_with(Attempts::new).again()?;
        }
    }

    async fn prepare(
        &self,
        view: &View,
        protector: &Protector,
        batch: &[Found],
        prepared: &mut HashMap<Id, Result<Protection>>,
    ) -> Result<()> {
        prepared.retain(|_, secret| secret.as_ref().is_ok_and(|s| protector.is_current(s)));
        let mut jobs = Vec::new();
        for Found { name, record, .. } in batch {
            for stored in record.iter().flatten().flat_map(|record| &record.versions) {
                if protector.is_current(&stored.secret) || prepared.contains_key(&stored.info.id) {
                    continue;
                }
                jobs.push(async move {
                    let secret = match self.inner.reveal(view, name, stored).await {
                        Err(fault @ KeyError::Damaged(_)) => Err(fault),
                        version => {
                            Ok(protector.protect(view.header.store, name, &version?).await?.secret)
                        }
                    };
                    Ok((stored.info.id, secret))
                });
            }
        }
        prepared.extend(overlapped(jobs).await?);
        Ok(())
    }
}

/// Adds a record to `write` if its secrets or its tag are out of date. Returns how many versions
/// that moves, and why the rest stay.
fn move_record(
    view: &View,
    protector: &Protector,
    found: &Found,
    prepared: &HashMap<Id, Result<Protection>>,
    write: &mut Write,
) -> (usize, Option<KeyError>) {
    let Ok(Some(mut record)) = found.record.clone() else { return (0, found.record.clone().err()) };
    let (mut moved, mut fault) = (0, None);
    for version in record.versions.iter_mut().filter(|old| !protector.is_current(&old.secret)) {
        match prepared[&version.info.id].clone() {
            Ok(secret) => (version.secret, moved) = (secret, moved + 1),
            Err(error) => fault = Some(error),
        }
    }
    if moved > 0 || (view.header.accepts_earlier_key() && !found.is_stored_as(&view.auth, &record))
    {
        write.put(view, found, &record);
    }
    (moved, fault)
}
