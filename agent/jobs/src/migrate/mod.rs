//! Adding the keys of a KES store.

mod keys;

use anyhow::{Result, ensure};
use kesbox_audit::{Action, Change};
use kesbox_base::inert::Inert;
use kesbox_keystore::kes_file::KesKey;
use kesbox_policy::Quoted;

pub use self::keys::{Entry, Report, Selection, Source, move_keys};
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

impl Report {
    pub fn show(&self, source: &dyn Source, is_dry_run: bool, out: &dyn Output) -> Result<()> {
        for name in &self.deleted_since {
            writeln!(out, "{} was moved before and then deleted; it stays so", Quoted(name))?;
        }
        for (name, reason) in &self.not_moved {
            writeln!(out, "{} is not moved: {}", Quoted(name), Inert(reason))?;
        }
        let mut counts = vec![("Entries", self.entries)];
        if is_dry_run {
            counts.push(("Ready to move", self.readable));
        } else {
            counts.push(("Moved and checked", self.added));
            counts.push(("Already there", self.already_there + self.deleted_since.len()));
        }
        counts.extend([("Skipped", self.skipped), ("Not moved", self.not_moved.len())]);
        let dry_run = if is_dry_run { " (a dry run, which opens no target)" } else { "" };
        writeln!(out, "Read {}{dry_run}.", Inert(source.to_string()))?;
        let width = counts.iter().map(|(label, _)| label.len()).max().unwrap_or(0);
        counts.iter().try_for_each(|(label, count)| writeln!(out, "{label:width$}  {count}"))
    }

    pub fn expect_complete(&self) -> Result<()> {
        ensure!(
            self.not_moved.is_empty(),
            "{} of {} entries cannot be moved; mend them, or pass --skip NAME for one that is no key",
            self.not_moved.len(),
            self.entries
        );
        Ok(())
    }
}
