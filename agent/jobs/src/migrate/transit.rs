//! Taking over the keys of Vault's Transit engine, and accounting for each.

use std::collections::BTreeSet;
use std::fmt::Display;

use anyhow::{Result, ensure};
use kesbox_audit::{Action, Change};
use kesbox_keystore::{KeyError, Moved, Progress, VaultKey};
use kesbox_policy::is_valid_name;

use super::keys::{NAME_RULE, Report, Selection};
use super::vault_key::{Description, Export};
use crate::{Output, Session};

/// How many keys are in memory at once, each with up to 400 versions.
const BATCH: usize = 100;

const DIFFERENT: &str = "kesbox has other key material under this name; move it with --rename \
    OLD=NEW. If nothing relies on Vault's HMACs, which would change, both can keep the name: \
    delete it in kesbox, migrate again and restore it";

/// One Transit mount; it displays as its location.
pub trait TransitSource: Display {
    fn names(&self) -> Result<Vec<String>>;

    fn describe(&self, name: &str) -> Result<Description>;

    /// Vault cannot undo this.
    fn make_exportable(&self, name: &str) -> Result<()>;

    /// The keys that encrypt, and the HMAC keys.
    fn export(&self, name: &str) -> Result<[Export; 2]>;

    /// Whether the fault is Vault's and not one key's, so that trying the rest is pointless.
    fn is_outage(&self, error: &anyhow::Error) -> bool;
}

/// What the operator has agreed to.
#[derive(Clone, Copy)]
pub struct Consent {
    pub make_exportable: bool,
    pub end_convergence: bool,
}

struct TakeOver<'a> {
    session: Option<&'a Session>,
    source: &'a dyn TransitSource,
    consent: Consent,
    report: Report,
}

/// Without a session it is a dry run, which changes nothing in Vault either.
pub fn take_over(
    session: Option<&Session>,
    source: &dyn TransitSource,
    selection: &Selection,
    consent: Consent,
    out: &dyn Output,
) -> Result<Report> {
    // A target that does not open must stop the run before any key is made exportable.
    session.map(Session::keystore).transpose()?;
    let all = BTreeSet::from_iter(source.names()?);
    ensure!(!all.is_empty(), "{source} holds no keys; check the mount and VAULT_NAMESPACE");
    let names = selection.apply(&all)?;
    let report =
        Report { entries: all.len(), skipped: all.len() - names.len(), ..Report::default() };
    let (mut job, progress) = (TakeOver { session, source, consent, report }, out.meter("keys"));
    for (index, batch) in names.chunks(BATCH).enumerate() {
        progress(Progress { done: index * BATCH, total: names.len() });
        let mut keys = Vec::new();
        for old in batch {
            let new = selection.new_name(old);
            match job.read(old, new) {
                Ok(Some(key)) if session.is_some() => keys.push((&**old, new, key)),
                Ok(_) => job.report.readable += 1,
                Err(error) if job.is_fatal(&error) => return Err(error),
                Err(reason) => job.report.refuse(old, format!("{reason:#}")),
            }
        }
        if let Some(session) = session.filter(|_| !keys.is_empty()) {
            job.store(session, &keys)?;
        }
    }
    Ok(job.report)
}

impl TakeOver<'_> {
    /// Gives `None` if only a real run would make the key exportable.
    fn read(&mut self, old: &str, new: &str) -> Result<Option<VaultKey>> {
        ensure!(is_valid_name(new), "{NAME_RULE}; move it with --rename OLD=NEW");
        let description = self.source.describe(old)?;
        description.check(self.consent.end_convergence)?;
        let mut notes = description.notes();
        if !description.exportable {
            // A key that Vault has never let out cannot be the one that is here.
            if let Some(session) = self.session {
                let has_room = session.block_on(session.keystore()?.has_room_for_vault_key(new))?;
                ensure!(has_room, DIFFERENT);
            }
            ensure!(
                self.consent.make_exportable,
                "it is not exportable; --make-exportable makes it so, which Vault cannot undo"
            );
            if self.session.is_none() {
                notes.push("it would be made exportable, which Vault cannot undo".into());
                self.report.notes.insert(old.into(), notes);
                return Ok(None);
            }
            self.source.make_exportable(old)?;
            notes.push("it has been made exportable".into());
        }
        self.report.notes.extend((!notes.is_empty()).then(|| (old.to_owned(), notes)));
        let [masters, hmacs] = self.source.export(old)?;
        description.with_secrets(&masters, &hmacs).map(Some)
    }

    fn store(&mut self, session: &Session, keys: &[(&str, &str, VaultKey)]) -> Result<()> {
        let (keystore, source) = (session.keystore()?, self.source.to_string());
        let names = Vec::from_iter(keys.iter().map(|(_, new, _)| new));
        let change = Change::new(Action::Migrate).with("source", source).with("keys", names);
        session.apply(change, async {
            for (old, new, key) in keys {
                match keystore.take_over(new, key).await {
                    Ok(Moved::Different) => self.report.refuse(old, DIFFERENT.into()),
                    Err(error) if !error.concerns_one_key() => return Err(error),
                    outcome => self.report.count(old, outcome),
                }
            }
            Ok(())
        })
    }

    fn is_fatal(&self, error: &anyhow::Error) -> bool {
        self.source.is_outage(error)
            || error.downcast_ref().is_some_and(|error: &KeyError| !error.concerns_one_key())
    }
}
