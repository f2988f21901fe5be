//! `kesbox bundle verify`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use kesbox_policy::{Expected, Manifest};
use serde_json::json;

use crate::bundles::{read_bundle, read_trust};
use crate::cli::output::{Format, print_json};

#[derive(clap::Args)]
pub struct Verify {
    /// The bundle
    bundle: PathBuf,

    /// The trust file
    #[arg(long, value_name = "FILE")]
    trust: PathBuf,

    /// Refuse a bundle of any other fleet
    #[arg(long)]
    fleet: Option<String>,

    /// The kind that the bundle must be
    #[arg(long, default_value = Manifest::POLICY)]
    kind: String,

    #[command(flatten)]
    format: Format,
}

impl Verify {
    pub fn run(self) -> Result<()> {
        let (bundle, trust) = (read_bundle(&self.bundle)?, read_trust(&self.trust)?);
        let expected = Expected { kind: &self.kind, fleet: self.fleet.as_deref() };
        let verified =
            trust.verify(&bundle, expected).with_context(|| self.bundle.display().to_string())?;
        let (digest, manifest) = (verified.digest(), verified.manifest());
        let signatures = verified.attestations();
        if self.format.json {
            return print_json(
                &json!({"digest": digest, "manifest": manifest, "signatures": signatures}),
            );
        }
        let Manifest { kind, version, fleet, .. } = manifest;
        let [primary, secondary] = signatures
            .each_ref()
            .map(|signed| format!("{signed}, key {}", signed.public_key.fingerprint()));
        self.format.rows(&[
            ("Verified", format!("{kind} bundle, version {version} of fleet {fleet}")),
            ("Digest", digest.to_string()),
            ("Author", manifest.author.clone()),
            ("Ticket", manifest.ticket.clone()),
            ("Primary", primary),
            ("Secondary", secondary),
        ])
    }
}
