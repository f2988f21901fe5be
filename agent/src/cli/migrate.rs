//! `kesbox migrate`: copy a KES store and translate its configuration, or take over Vault's keys.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use globset::Glob;
use kesbox_jobs::Session;
use kesbox_jobs::migrate::{self, Consent, Kes, Report, Selection, Source};

use super::output::{Inert, print_json, print_line};
use super::terminal::Terminal;
use crate::client::AccessArgs;
use crate::migrate::{Equivalent, KesFacts, RunningKes, source};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("job").required(true).multiple(true))]
pub struct Args {
    /// KES's configuration file; run in KES's working directory and with its variables
    #[arg(long, value_name = "KES_CONFIG", required_unless_present_any = ["finish", "from_transit"])]
    from: Option<PathBuf>,

    /// Take over the keys of the Transit engine at this path, in the Vault that VAULT_ADDR names
    #[arg(long, value_name = "MOUNT")]
    #[arg(conflicts_with_all = ["from", "kes", "finish", "write_config", "source_is_whole"])]
    from_transit: Option<String>,

    /// Make the Transit keys that will move exportable, which Vault cannot undo
    #[arg(long, conflicts_with_all = ["from", "finish"])]
    make_exportable: bool,

    /// Take convergent Transit keys too, though equal plaintexts will give different ciphertexts
    #[arg(long, conflicts_with_all = ["from", "finish"])]
    end_convergence: bool,

    /// The configuration file of an initialised kesbox, which may be serving
    #[arg(long, value_name = "CONFIG", group = "job")]
    to: Option<PathBuf>,

    /// Compare the keys with the running KES at these addresses, and refuse new keys and rotations
    /// until --finish
    #[arg(long, value_name = "ADDRESS", requires = "to")]
    #[arg(conflicts_with_all = ["dry_run", "only", "rename", "finish"])]
    kes: Option<String>,

    /// End the move once KES has stopped; with --from, only after copying what KES has gained
    #[arg(long, requires = "to", conflicts_with = "dry_run")]
    finish: bool,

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

    #[command(flatten, next_help_heading = "Connection to KES")]
    access: AccessArgs,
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

    /// Accept a source of exactly 1,025 entries, which is where `kes migrate` stops
    #[arg(long)]
    source_is_whole: bool,
}

impl SelectionArgs {
    pub fn selection(&self) -> Selection {
        Selection {
            only: self.only.as_ref().map(Glob::compile_matcher),
            skip: self.skip.iter().cloned().collect(),
            rename: self.rename.iter().cloned().collect(),
            is_known_whole: self.source_is_whole,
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
        if let (Some(from), Some(folder)) = (&self.from, &self.write_config) {
            return self.write_config(from, folder);
        }

        let source = self.from.as_deref().map(source::open).transpose()?;
        let session = self.to.as_deref().filter(|_| !self.dry_run).map(Session::new).transpose()?;
        if let Some(mount) = &self.from_transit {
            let (source, selection) =
                (source::TransitMount::connect(mount)?, self.selection.selection());
            let Self { make_exportable, end_convergence, .. } = self;
            let consent = Consent { make_exportable, end_convergence };
            let report =
                migrate::take_over(session.as_ref(), &source, &selection, consent, &Terminal)?;
            return self.conclude(&report, &source);
        }
        if let Some(mut source) = source {
            self.conclude(&self.copy(session.as_ref(), &mut *source)?, &source)?;
        }
        let verdict = match session {
            Some(session) if self.finish => migrate::finish(&session)?,
            _ if self.kes.is_some() => {
                "Clients can move now. kesbox creates and rotates no key until `migrate --finish`."
            }
            _ => return Ok(()),
        };
        if self.json { Ok(()) } else { print_line(verdict) }
    }

    fn conclude(&self, report: &Report, source: &dyn Display) -> Result<()> {
        match self.json {
            true => print_json(report)?,
            false => report.show(source, self.dry_run, &Terminal)?,
        }
        report.expect_complete()
    }

    fn copy(&self, session: Option<&Session>, source: &mut dyn Source) -> Result<Report> {
        let selection = self.selection.selection();
        let Some((addresses, session)) = self.kes.as_ref().zip(session) else {
            return migrate::run(session, source, &selection, &Terminal);
        };
        let client = self.access.connect_to(addresses)?;
        let each = client.each_server().map(|(address, client)| RunningKes { address, client });
        let servers = Vec::from_iter(each);
        let servers = Vec::from_iter(servers.iter().map(|kes| kes as &dyn Kes));
        migrate::run_beside(&servers, session, source, &selection, &Terminal)
    }

    fn write_config(&self, from: &Path, folder: &Path) -> Result<()> {
        let equivalent = Equivalent::of(from, &self.facts)?;
        let [config, sources] = equivalent.write(folder)?.map(|path| path.display().to_string());
        print_line(format_args!(
            "Wrote {} and {}. Read these first:",
            Inert(config),
            Inert(sources)
        ))?;
        equivalent.notes.iter().try_for_each(|note| print_line(format_args!("- {}", Inert(note))))
    }
}

/// Splits at the last `=`, which old names may hold and new ones cannot.
fn old_and_new(text: &str) -> Result<(String, String), &'static str> {
    let (old, new) = text.rsplit_once('=').ok_or("expected OLD=NEW")?;
    Ok((old.into(), new.into()))
}
