//! `kesbox bundle review`, and the same review before either role signs.

use std::io::{BufWriter, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use kesbox_policy::{Candidate, Expected, Trust, UnverifiedBundle};

use crate::audit::Reader;
use crate::bundles::review::{Active, Cases, Evidence, Review};
use crate::bundles::{read_bundle, read_trust};
use crate::cli::output::{Stdout, print_json, print_line};
use crate::cli::signer::args::StoreArgs;
use crate::files::{self, Access};
use crate::signing::has_both_signatures;

#[derive(clap::Args)]
pub struct ReviewCommand {
    /// The candidate bundle, signed or not
    bundle: PathBuf,

    #[command(flatten)]
    evidence: ReviewArgs,

    /// The trust file, to verify the active bundle with
    #[arg(long, value_name = "FILE")]
    trust: Option<PathBuf>,

    /// Print JSON and nothing else
    #[arg(long)]
    json: bool,

    /// Also write the review as one self-contained page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct ReviewArgs {
    /// The bundle now in force, to compare with; or give --store for the published one
    #[arg(long, value_name = "BUNDLE", conflicts_with = "store")]
    active: Option<PathBuf>,

    #[command(flatten)]
    published: StoreArgs,

    /// A YAML file of must_allow and must_deny cases
    #[arg(long, value_name = "FILE")]
    cases: Option<PathBuf>,

    /// Traffic to replay: nodes' state folders, audit exports, or `audit show --json` output
    #[arg(long, value_name = "PATH")]
    audit: Vec<PathBuf>,
}

impl ReviewCommand {
    pub fn run(self) -> Result<()> {
        let bundle = read_bundle(&self.bundle)?;
        let trust = self.trust.as_deref().map(read_trust).transpose()?;
        let active = self.evidence.active(bundle.candidate(), trust.as_ref())?;
        let review = self.evidence.review(bundle.candidate(), active)?;
        if let Some(path) = &self.html {
            files::write(path, review.to_html().as_bytes(), Access::Everyone)?;
        }
        if self.json { print_json(&review) } else { print_text(&review) }?;
        require_pass(&review)
    }
}

impl ReviewArgs {
    /// Prints the review for a signer, and fails unless it passes.
    pub fn require_pass(&self, bundle: &UnverifiedBundle, trust: &Trust) -> Result<Review> {
        let candidate = bundle.candidate();
        let mut active = self.active(candidate, Some(trust))?;
        if active.is_none() && has_both_signatures(bundle, trust) {
            print_line(
                "Both roles have signed this content already, so it stands for the active bundle.",
            )?;
            active = Some(Active { content: candidate.clone(), is_verified: true });
        }
        let review = self.review(candidate, active)?;
        print_text(&review)?;
        require_pass(&review).map(|()| review)
    }

    pub fn has_store(&self) -> bool {
        self.published.is_given()
    }

    fn review(&self, candidate: &Candidate, active: Option<Active>) -> Result<Review> {
        let evidence = Evidence {
            active,
            cases: self.cases.as_deref().map(Cases::read).transpose()?,
            traffic: (!self.audit.is_empty()).then(|| Reader::open(&self.audit)).transpose()?,
        };
        Review::of(candidate, evidence)
    }

    fn active(&self, candidate: &Candidate, trust: Option<&Trust>) -> Result<Option<Active>> {
        self.read_active(&candidate.manifest().fleet, trust).context("the active bundle")
    }

    /// A made-up "active" bundle could hide any change, so it is verified wherever it can be.
    fn read_active(&self, fleet: &str, trust: Option<&Trust>) -> Result<Option<Active>> {
        let bundle = match &self.active {
            Some(path) => Some(read_bundle(path)?),
            None if self.published.is_given() => {
                ensure!(trust.is_some(), "an artifact store is not trusted; give --trust too");
                self.published.open()?.published(fleet)?
            }
            None => None,
        };
        let Some(bundle) = bundle else { return Ok(None) };
        if let Some(trust) = trust {
            trust.verify(&bundle, Expected::policy(None))?;
        }
        Ok(Some(Active { content: bundle.candidate().clone(), is_verified: trust.is_some() }))
    }
}

fn print_text(review: &Review) -> Result<()> {
    let mut out = BufWriter::new(Stdout);
    review.write_text(&mut out)?;
    Ok(out.flush()?)
}

fn require_pass(review: &Review) -> Result<()> {
    ensure!(review.passed, "the review failed: {}", review.failures.join("; "));
    Ok(())
}
