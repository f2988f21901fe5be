//! `kesbox audit verify` and `kesbox audit key`

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use kesbox_jobs::{Session, audit_log};
use rustls::pki_types::SubjectPublicKeyInfoDer;
use rustls::pki_types::pem::PemObject;

use super::LogArgs;
use crate::audit::{self, ChainReport, Start, Verified};
use crate::cli::output::{Format, date, print_json, print_line};
use crate::cli::terminal::Terminal;
use crate::files::{self, MIB};

#[derive(clap::Args)]
pub struct Verify {
    #[command(flatten)]
    log: LogArgs,

    /// What `kesbox audit key` printed; repeat it for several HSMs [default: ask the node's HSM]
    #[arg(long, value_name = "FILE", required_unless_present = "config")]
    public_key: Vec<PathBuf>,

    /// An earlier export or copy, which the log must reach and agree with
    #[arg(long, value_name = "PATH", num_args = 1..)]
    against: Vec<PathBuf>,

    #[command(flatten)]
    format: Format,
}

impl Verify {
    pub fn run(self) -> Result<()> {
        let paths = self.log.paths()?;
        let keys = trusted_keys(&self.public_key, self.log.config.as_deref())?;
        let verified = audit::verify(&paths, &keys, &self.against)?;
        if self.format.json { print_json(&verified) } else { self.print(&verified) }
    }

    fn print(&self, verified: &Verified) -> Result<()> {
        let row = |report: &ChainReport| {
            let [from, until] =
                [report.earliest, report.latest].map(|time| time.map_or("-".into(), date));
            let before = match report.start {
                Start::Beginning => "nothing",
                Start::Pruned => "pruned by the budget",
                Start::Archived => "archived",
                Start::Unproved => "missing, unproved",
                Start::Cursor => "in earlier exports",
            };
            let [records, unsigned] = [report.records, report.unsigned].map(|n| n.to_string());
            [report.chain.to_string(), records, unsigned, from, until, before.into()]
        };
        let rows: Vec<_> = verified.chains.iter().map(row).collect();
        self.format
            .table(["Chain", "Records", "Unsigned", "From", "Until", "Before that"], &rows)?;

        let Verified { log, foreign_checkpoints, torn_bytes, .. } = verified;
        let last = date(verified.last_checkpoint);
        print_line(format_args!("\nLog {log} is intact up to its last checkpoint, of {last}."))?;
        if verified.chains.iter().any(|report| report.unsigned > 0) {
            print_line("The unsigned records came after it, and are proved by the next.")?;
        }
        for report in verified.chains.iter().filter(|report| report.start == Start::Unproved) {
            print_line(format_args!(
                "The oldest {} are missing, and only an unsigned record says that they were \
                 pruned or archived. Verify again after the next checkpoint.",
                report.chain
            ))?;
        }
        if verified.chains.iter().any(|report| report.start == Start::Archived) {
            print_line("To prove the archived changes too, name their exports before this log.")?;
        }
        if *foreign_checkpoints > 0 {
            print_line(format_args!(
                "{foreign_checkpoints} earlier checkpoints are by a key that was not given; \
                 the last covers their records too."
            ))?;
        }
        if *torn_bytes > 0 {
            print_line(format_args!("A crash left {torn_bytes} bytes of an unfinished write."))?;
        }
        for ChainReport { chain, matches_copy, .. } in &verified.chains {
            match (self.against.is_empty(), matches_copy) {
                (true, _) => {}
                (_, true) => print_line(format_args!("The {chain} agree with the copy."))?,
                (_, false) => print_line(format_args!(
                    "The {chain} could not be compared: they start after the copy ends."
                ))?,
            }
        }
        Ok(())
    }
}

#[derive(clap::Args)]
pub struct Key {
    /// The configuration of a node that uses the HSM
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
}

impl Key {
    pub fn run(self) -> Result<()> {
        audit_log::show_public_key(&Session::new(&self.config)?, &Terminal)
    }
}

/// The keys in `files`, or else those of the node's HSMs. Never one from the log itself: whoever
/// could rewrite that could name a key of their own.
pub fn trusted_keys(files: &[PathBuf], config: Option<&Path>) -> Result<Vec<Vec<u8>>> {
    let Some(config) = config.filter(|_| files.is_empty()) else { return read_public_keys(files) };
    let own = Session::new(config).and_then(|session| audit_log::public_keys(&session));
    Ok(own.context("give --public-key to verify without the HSM")?.into_iter().flatten().collect())
}

pub fn read_public_keys(files: &[PathBuf]) -> Result<Vec<Vec<u8>>> {
    Ok(files.iter().map(|path| keys_in(path)).collect::<Result<Vec<_>>>()?.concat())
}

fn keys_in(path: &Path) -> Result<Vec<Vec<u8>>> {
    let text = files::read_text(path, MIB)?;
    let keys = SubjectPublicKeyInfoDer::pem_slice_iter(text.as_bytes())
        .map(|key| Some(key.ok()?.to_vec()))
        .collect::<Option<Vec<_>>>()
        .unwrap_or_default();
    ensure!(
        !keys.is_empty(),
        "{} holds no whole PEM block of a PUBLIC KEY; `kesbox audit key` prints one",
        path.display()
    );
    Ok(keys)
}
