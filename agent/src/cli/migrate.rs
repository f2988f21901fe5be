//! `kesbox migrate`: copy a KES store, and translate its configuration.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use globset::Glob;
use kesbox_keystore::kes_file::KesKey;
use kesbox_policy::Quoted;

use super::output::{Inert, print_json, print_line, print_rows};
use crate::audit::{Action, Change};
use crate::migrate::source::{self, Source};
use crate::migrate::{Equivalent, KesFacts, Report, Selection, Target, move_keys};
use crate::session::Session;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("job").required(true).multiple(true))]
pub struct Args {
    /// KES's configuration file; run in KES's working directory and with its variables
    #[arg(long, value_name = "KES_CONFIG")]
    from: PathBuf,

    /// The configuration file of an initialised kesbox, which may be serving
    #[arg(long, value_name = "CONFIG", group = "job")]
    to: Option<PathBuf>,

    /// Read and check every key, and open no target
    #[arg(long, group = "job")]
    dry_run: bool,

    #[command(flatten)]
    selection: SelectionArgs,

    /// Print the result as JSON
    #[arg(long)]
    json: bool,

    /// Move no keys; write the equivalent configuration and policy sources to this folder
    #[arg(long, value_name = "DIR", group = "job")]
    #[arg(conflicts_with_all = ["only", "to", "dry_run", "skip", "rename", "json"])]
    write_config: Option<PathBuf>,

    #[command(flatten)]
    facts: KesFacts,

    /// KES's flag for what always happens here: keys that are there already are left alone
    #[arg(long, hide = true)]
    merge: bool,

    /// KES's flag for replacing keys, which is refused
    #[arg(short, long, hide = true)]
    force: bool,
}

#[derive(clap::Args)]
pub struct SelectionArgs {
    /// Move only the keys whose names match
    #[arg(value_name = "GLOB")]
    only: Option<Glob>,

    /// Leave out this entry, such as a stray file; repeat for more
    #[arg(long, value_name = "NAME", allow_hyphen_values = true)]
    skip: Vec<String>,

    /// Move a key under another name; repeat for more
    #[arg(long, value_name = "OLD=NEW", allow_hyphen_values = true, value_parser = old_and_new)]
    rename: Vec<(String, String)>,
}

impl SelectionArgs {
    pub fn selection(&self) -> Selection {
        Selection {
            only: self.only.as_ref().map(Glob::compile_matcher),
            skip: self.skip.iter().cloned().collect(),
            rename: self.rename.iter().cloned().collect(),
        }
    }
}

impl Args {
    pub fn run(self) -> Result<()> {
        ensure!(
            !self.force,
            "kesbox never replaces a key; run without --force to see what differs"
        );
        kesbox_keystore::secret::harden_process()?;
        if let Some(folder) = &self.write_config {
            return self.write_config(folder);
        }

        let mut source = source::open(&self.from)?;
        let location = source.to_string();
        let report = match &self.to {
            Some(config) if !self.dry_run => {
                let session = Session::open(config)?;
                self.move_keys(&mut *source, Some(&mut |keys| store(&session, &location, keys)))?
            }
            _ => self.move_keys(&mut *source, None)?,
        };
        if self.json { print_json(&report) } else { self.print(&location, &report) }?;
        ensure!(
            report.not_moved.is_empty(),
            "{} of {} entries cannot be moved; mend them, or pass --skip NAME for one that is no key",
            report.not_moved.len(),
            report.entries
        );
        Ok(())
    }

    fn move_keys(&self, source: &mut dyn Source, target: Option<&mut Target>) -> Result<Report> {
        let selection = self.selection.selection();
        let progress = super::progress::Progress::new("keys");
        move_keys(source, &selection, target, |done, total| progress.show(done, total))
    }

    fn print(&self, location: &str, report: &Report) -> Result<()> {
        for name in &report.deleted_since {
            print_line(format_args!(
                "{} was moved before and then deleted; it stays so",
                Quoted(name)
            ))?;
        }
        for (name, reason) in &report.not_moved {
            print_line(format_args!("{} is not moved: {}", Quoted(name), Inert(reason)))?;
        }
        let mut counts = vec![("Entries", report.entries)];
        if self.dry_run {
            counts.push(("Ready to move", report.readable));
        } else {
            counts.push(("Moved and checked", report.added));
            counts.push(("Already there", report.already_there + report.deleted_since.len()));
        }
        counts.extend([("Skipped", report.skipped), ("Not moved", report.not_moved.len())]);
        let dry_run = if self.dry_run { " (a dry run, which opens no target)" } else { "" };
        print_line(format_args!("Read {}{dry_run}.", Inert(location)))?;
        print_rows(&counts)
    }

    fn write_config(&self, folder: &Path) -> Result<()> {
        let equivalent = Equivalent::of(&self.from, &self.facts)?;
        let [config, sources] = equivalent.write(folder)?.map(|path| path.display().to_string());
        print_line(format_args!(
            "Wrote {} and {}. Read these first:",
            Inert(config),
            Inert(sources)
        ))?;
        equivalent.notes.iter().try_for_each(|note| print_line(format_args!("- {}", Inert(note))))
    }
}

fn store(
    session: &Session,
    location: &str,
    keys: Vec<(String, KesKey)>,
) -> Result<Vec<Result<kesbox_keystore::Moved, kesbox_keystore::KeyError>>> {
    let names = Vec::from_iter(keys.iter().map(|(name, _)| name));
    let change = Change::new(Action::Migrate).with("source", location).with("keys", names);
    session.apply(change, session.keystore.migrate_keys(keys))
}

/// Splits at the last `=`, which old names may hold and new ones cannot.
fn old_and_new(text: &str) -> Result<(String, String), &'static str> {
    let (old, new) = text.rsplit_once('=').ok_or("expected OLD=NEW")?;
    Ok((old.into(), new.into()))
}
