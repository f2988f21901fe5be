//! `kesbox bundle build`.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use kesbox_policy::{Candidate, Role, UnverifiedBundle};

use crate::bundles::read_bundle;
use crate::bundles::sources::{self, Built};
use crate::cli::output::print_line;
use crate::files::{self, Access};

#[derive(clap::Args)]
pub struct Build {
    /// The folder that holds manifest.yaml and policies/
    sources: PathBuf,

    /// Where to write the bundle [default: only print its digest]
    #[arg(short, long, visible_alias = "output", value_name = "FILE")]
    out: Option<PathBuf>,

    /// Write nothing, and fail unless this bundle, signed or not, is what the sources build
    #[arg(long, value_name = "BUNDLE", conflicts_with = "out")]
    check: Option<PathBuf>,

    /// The commit of the sources, to record in the manifest
    #[arg(long, value_name = "COMMIT")]
    source_commit: Option<String>,
}

impl Build {
    pub fn run(self) -> Result<()> {
        let Built { candidate, warnings } =
            sources::build_at_commit(&self.sources, self.source_commit.as_deref())?;
        for warning in warnings {
            writeln!(io::stderr(), "Warning: {warning}")?;
        }
        if let Some(path) = &self.check {
            check(&candidate, path)?;
        }
        if let Some(path) = &self.out {
            write_unsigned(&candidate, path)?;
        }
        print_line(candidate.digest())
    }
}

fn check(built: &Candidate, path: &Path) -> Result<()> {
    let bundle = read_bundle(path)?;
    let [ours, theirs] = [built, bundle.candidate()].map(|one| BTreeMap::from_iter(one.files()));
    let differing: BTreeSet<_> = (ours.keys().chain(theirs.keys()).copied())
        .filter(|path| ours.get(path) != theirs.get(path))
        .collect();
    ensure!(
        built.digest() == bundle.digest(),
        "{} no longer matches its sources: its digest is {} and theirs is {}. They differ in {}",
        path.display(),
        bundle.digest(),
        built.digest(),
        Vec::from_iter(differing).join(", ")
    );
    Ok(())
}

/// Building again must not throw away signatures that still hold.
pub fn write_unsigned(candidate: &Candidate, path: &Path) -> Result<()> {
    let is_signed_already = path.is_file()
        && read_bundle(path).is_ok_and(|present| {
            present.digest() == candidate.digest()
                && Role::BOTH.iter().any(|&role| present.signature(role).is_some())
        });
    if is_signed_already {
        let path = path.display();
        return Ok(writeln!(io::stderr(), "{path} is this bundle, signed, and is left as it is")?);
    }
    files::write(path, &UnverifiedBundle::from(candidate.clone()).to_archive(), Access::Everyone)
}
