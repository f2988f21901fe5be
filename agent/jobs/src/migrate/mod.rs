//! Adding the keys of a KES store, or of Vault's Transit engine.

mod cut_over;
mod keys;
mod transit;
mod vault_key;

use std::fmt::Display;

use anyhow::{Result, ensure};
use kesbox_audit::{Action, Change};
use kesbox_base::inert::Inert;
use kesbox_keystore::kes_file::KesKey;
use kesbox_policy::Quoted;

pub use self::cut_over::{Kes, finish};
pub use self::keys::{Comparison, Entry, Report, Selection, Source, move_keys};
pub use self::transit::{Consent, TransitSource, take_over};
pub use self::vault_key::{Description, Export};
use crate::{Output, Session};

/// Without a session it is a dry run, which only reads and checks the keys.
pub fn run(
    session: Option<&Session>,
    source: &mut dyn Source,
    selection: &Selection,
    out: &dyn Output,
) -> Result<Report> {
    let Some(session) = session else {
        return move_keys(source, selection, None, out.meter("keys"));
    };
    let (keystore, location) = (session.keystore()?, source.to_string());
    let mut store = |keys: Vec<(String, KesKey)>| {
        let names = Vec::from_iter(keys.iter().map(|(name, _)| name));
        let change = Change::new(Action::Migrate).with("source", &location).with("keys", names);
        session.apply(change, keystore.migrate_keys(keys))
    };
    move_keys(source, selection, Some(&mut store), out.meter("keys"))
}

/// Like [`run`], but kesbox's keys are held still from now on, and compared with each KES's.
pub fn run_beside(
    servers: &[&dyn Kes],
    session: &Session,
    source: &mut dyn Source,
    selection: &Selection,
    out: &dyn Output,
) -> Result<Report> {
    cut_over::begin(session, servers)?;
    let selection = Selection { is_known_whole: true, ..selection.clone() };
    let mut report = run(Some(session), source, &selection, out)?;
    let mut compared = Comparison { proved: usize::MAX, ..Comparison::default() };
    for kes in servers {
        let (proved, differences) = cut_over::compare(session, *kes, &selection.skip, out)?;
        compared.proved = compared.proved.min(proved);
        compared.differences.extend(differences);
    }
    report.compared = Some(compared);
    Ok(report)
}

impl Report {
    pub fn show(&self, source: &dyn Display, is_dry_run: bool, out: &dyn Output) -> Result<()> {
        for name in &self.deleted_since {
            writeln!(out, "{} was moved before and then deleted; it stays so", Quoted(name))?;
        }
        for (name, notes) in &self.notes {
            notes.iter().try_for_each(|note| writeln!(out, "{}: {note}", Quoted(name)))?;
        }
        for (name, reason) in &self.not_moved {
            writeln!(out, "{} is not moved: {}", Quoted(name), Inert(reason))?;
        }
        for (name, why) in self.compared.iter().flat_map(|compared| &compared.differences) {
            writeln!(out, "{} differs: {why}", Quoted(name))?;
        }
        if self.compared.is_none() && self.may_be_of_old_kes {
            writeln!(
                out,
                "No key is in KES's current form, so this KES may be older than 2024-02-29 and \
                 unable to read what kesbox encrypts. Check it with --kes before both serve."
            )?;
        }
        let mut counts = vec![("Entries", self.entries)];
        if is_dry_run {
            counts.push(("Ready to move", self.readable));
        } else {
            counts.push(("Moved and checked", self.added));
            counts.push(("Already there", self.already_there + self.deleted_since.len()));
        }
        counts.extend([("Skipped", self.skipped), ("Not moved", self.not_moved.len())]);
        counts.extend(self.compared.as_ref().map(|compared| ("Proved with KES", compared.proved)));
        let dry_run = if is_dry_run { " (a dry run, which opens no target)" } else { "" };
        writeln!(out, "Read {}{dry_run}.", Inert(source.to_string()))?;
        let width = counts.iter().map(|(label, _)| label.len()).max().unwrap_or(0);
        counts.iter().try_for_each(|(label, count)| writeln!(out, "{label:width$}  {count}"))
    }

    pub fn expect_complete(&self) -> Result<()> {
        ensure!(
            self.not_moved.is_empty(),
            "{} of {} entries cannot be moved; mend them, or pass --skip NAME for one that is not needed",
            self.not_moved.len(),
            self.entries
        );
        let differences = self.compared.as_ref().map_or(0, |compared| compared.differences.len());
        ensure!(
            differences == 0,
            "KES and kesbox differ in {differences} of the keys; move no client yet"
        );
        Ok(())
    }
}
