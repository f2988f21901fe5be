//! `kesbox store`: checking the key store, and putting it right.

use std::fs::{self, DirEntry, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use kesbox_keystore::{Backup, Keystore, LARGEST_DOCUMENT, LostHeader, Survey};

use super::output::{Inert, date, print_line};
use crate::audit::{Action, Change, ChangeLog};
use crate::config::Config;
use crate::files;
use crate::session::{Session, runtime, start_hsms};

/// Keeps the audit record of a large loss within bounds.
const MOST_FINDINGS_LOGGED: usize = 1000;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Args)]
pub struct ConfigArg {
    /// The configuration file
    #[arg(long = "config", value_name = "FILE")]
    pub path: PathBuf,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Check every record, and compare the store with what this node has seen
    Check(ConfigArg),
    /// Show what a store that went back has lost, and then go on without it
    Accept {
        #[command(flatten)]
        config: ConfigArg,
        /// The code that was printed with the list of what is missing
        #[arg(long, value_name = "CODE")]
        confirm: Option<String>,
    },
    /// Put back the header or single records that are damaged or missing, from a backup
    Mend {
        /// Not needed for the header, a bundle or blocks, of which this node has its own copies
        backup: Option<PathBuf>,
        #[command(flatten)]
        config: ConfigArg,
    },
    /// Write a backup into an empty store, SQLite or etcd
    Restore {
        /// A file from `kesbox backup`
        backup: PathBuf,
        #[command(flatten)]
        config: ConfigArg,
    },
}

impl Args {
    pub fn run(self) -> Result<()> {
        match self.command {
            Command::Check(config) => check(&Session::open(&config.path)?),
            Command::Accept { config, confirm } => accept(&Session::open(&config.path)?, confirm),
            Command::Mend { backup, config } => mend(&config.path, backup.as_deref()),
            Command::Restore { backup, config } => restore(&config.path, &backup),
        }
    }
}

pub fn read_backup(path: &Path) -> Result<Backup> {
    let backup = File::open(path).and_then(Backup::read);
    backup.with_context(|| format!("cannot read {}", path.display()))
}

/// Prints the findings, and fails with what to do about them.
pub(super) fn expect_sound(survey: &Survey) -> Result<()> {
    print_findings(survey)?;
    ensure!(
        survey.went_back.is_none(),
        "the store has gone back; put the right one back, or run `kesbox store accept`"
    );
    ensure!(
        survey.findings.is_empty(),
        "{} of the store's records are refused; `kesbox store mend` takes them from an earlier \
         backup, and `kesbox store accept` gives up those that are missing or behind",
        survey.findings.len()
    );
    Ok(())
}

/// Such as "3 keys with 5 versions".
pub(super) fn contents(survey: &Survey) -> String {
    format!("{} keys with {} versions", survey.copy.names().len(), survey.versions)
}

fn check(session: &Session) -> Result<()> {
    let survey = session.block_on(session.keystore.survey())?;
    expect_sound(&survey)?;
    print_line(format_args!("The store is sound: {}, deleted ones included.", contents(&survey)))
}

fn accept(session: &Session, confirm: Option<String>) -> Result<()> {
    let survey = session.block_on(session.keystore.survey())?;
    print_findings(&survey)?;
    if !survey.has_loss() {
        // A server that could not write its memory may know of a loss that the file does not.
        session.apply(Change::new(Action::StoreAccept), session.keystore.accept(&survey))?;
        return print_line("The store has everything that this node has seen.");
    }
    if confirm.as_deref().map(str::trim) != Some(&survey.code()) {
        let stale = if confirm.is_some() { "that code is not the one for this list; " } else { "" };
        bail!(
            "{stale}nothing has been changed. Data under a missing key or version cannot be read, \
             and a missing delete or block is undone. If no newer copy of the store exists, run \
             this again with --confirm {}",
            survey.code()
        );
    }
    let findings = survey.findings.iter().take(MOST_FINDINGS_LOGGED).map(ToString::to_string);
    let change = (Change::new(Action::StoreAccept).with("went_back", &survey.went_back))
        .with("count", survey.findings.len())
        .with("findings", Vec::from_iter(findings));
    session.apply(change, session.keystore.accept(&survey))?;
    print_line("This node now takes the store as it is. Every other node needs the same.")
}

fn mend(config: &Path, file: Option<&Path>) -> Result<()> {
    let (config, runtime) = (Config::load(config)?, runtime()?);
    let (backup, hsms) = (file.map(read_backup).transpose()?, start_hsms(&config)?);
    let change = |finding: String| {
        Change::new(Action::StoreMend).with("backup", file).with("finding", finding)
    };
    let looking = LostHeader::find(&config.store, hsms.clone(), &config.state, backup.as_ref());
    if let Some(header) = runtime.block_on(looking)? {
        let change = change("the header is not the one that was last written".into());
        runtime.block_on(ChangeLog::open(&config.state)?.apply(change, header.put_back()))??;
        print_line("Put back the header.")?;
    }

    let session = Session::with(config, hsms, runtime)?;
    // The node keeps its last bundle and blocks there, which may be newer than any backup.
    let own_files = fs::read_dir(session.config.bundles_folder()).into_iter().flatten();
    let read = |entry: DirEntry| files::read(&entry.path(), LARGEST_DOCUMENT as u64).ok();
    let copies: Vec<_> = own_files.flatten().filter_map(read).collect();

    for finding in session.block_on(session.keystore.survey())?.findings {
        let mending = session.keystore.mend(&finding, backup.as_ref(), &copies);
        let outcome = match session.apply(change(finding.to_string()), mending)? {
            true => "Put back",
            false => "Found no usable copy of",
        };
        print_line(format_args!("{outcome} {}.", Inert(finding.subject().to_string())))?;
    }
    check(&session)
}

fn restore(config: &Path, file: &Path) -> Result<()> {
    let (config, backup, runtime) = (Config::load(config)?, read_backup(file)?, runtime()?);
    files::create_private_folder(&config.state)?;
    let change = Change::new(Action::StoreRestore).with("backup", file);
    let change = change.with("taken_at", backup.taken_at());
    runtime
        .block_on(ChangeLog::open(&config.state)?.apply(change, backup.restore(&config.store)))??;
    print_line(format_args!(
        "Restored the backup of {} to {}.",
        date(backup.taken_at()),
        config.store
    ))?;

    let hsms = start_hsms(&config)?;
    if !runtime.block_on(Keystore::has_joined(&config.state))? {
        let joining = Keystore::join(&config.store, hsms.clone(), &config.state);
        runtime.block_on(joining).context("this node could not join it (`kesbox init --join`)")?;
    }
    check(&Session::with(config, hsms, runtime)?)
}

fn print_findings(survey: &Survey) -> Result<()> {
    if let Some(why) = &survey.went_back {
        print_line(format_args!("The store has gone back: {why}."))?;
    }
    let print = |finding: &_| print_line(format_args!("- {}", Inert(ToString::to_string(finding))));
    survey.findings.iter().try_for_each(print)
}
