//! `kesbox audit bundle`

use std::path::PathBuf;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use kesbox_policy::{Attestation, Digest, Manifest, Signature};

use super::{LogArgs, tell_of};
use crate::audit::{Filter, Provenance, Provenances, Signing, archive_in};
use crate::cli::output::{Format, print_json};
use crate::files::{self, Access};

#[derive(clap::Args)]
pub struct Bundle {
    /// A record's policy_bundle_sha256
    digest: Digest,

    #[command(flatten)]
    log: LogArgs,

    /// Save the bundle, with the signatures it had when it was first loaded
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,

    #[command(flatten)]
    format: Format,
}

impl Bundle {
    pub fn run(self) -> Result<()> {
        let (mut provenances, mut archive) = (Provenances::default(), None);
        let filter = Filter { bundle: Some(self.digest), only_changes: true, ..Filter::default() };
        let reader = filter.open(&self.log.paths()?)?;
        tell_of(reader.gaps());
        filter.run(reader, |entry, is_chosen| {
            if is_chosen && archive.is_none() {
                archive = archive_in(entry)?;
            }
            if is_chosen { provenances.observe(entry) } else { Ok(()) }
        })?;
        let (provenance, archive) =
            provenances.get(&self.digest).zip(archive).with_context(|| not_logged(&self.digest))?;
        if let Some(path) = &self.output {
            files::write(path, &archive, Access::Everyone)?;
        }
        if self.format.json { print_json(provenance) } else { print(provenance, &self.format) }
    }
}

pub fn not_logged(digest: &Digest) -> String {
    format!("these records do not include the loading of bundle {digest}; add the earlier exports")
}

pub fn print(provenance: &Provenance, format: &Format) -> Result<()> {
    let Provenance { digest, manifest, signings, loads } = provenance;
    let mut rows = vec![
        ("Bundle", digest.to_string()),
        ("Version", format!("{} of fleet {}", manifest.version, manifest.fleet)),
        ("Author", format!("{}, {}", manifest.author, manifest.created_at)),
        ("Ticket", manifest.ticket.clone()),
    ];
    rows.extend((manifest.kind != Manifest::POLICY).then(|| ("Kind", manifest.kind.clone())));
    rows.extend(manifest.source_commit.clone().map(|commit| ("Commit", commit)));
    for Signing { first_seen, attestation } in signings {
        let Attestation { role, holder, signature, public_key } = attestation;
        let Signature { signer, key_version, .. } = signature;
        let holder = holder.as_ref().map(|holder| format!(" ({holder})")).unwrap_or_default();
        rows.push(("Signed", format!("as {role} by {signer} {key_version}{holder}")));
        rows.push(("", format!("key {}", public_key.fingerprint())));
        rows.push(("", format!("first seen {first_seen}")));
    }
    // What a signing event in Vault's own audit log has as its `input`.
    rows.push(("Signed input", BASE64_STANDARD.encode(digest.as_bytes())));
    for load in loads {
        let outcome = load.outcome.as_deref().unwrap_or("no outcome");
        rows.push(("Loaded", format!("{} ({outcome}) on {}", load.time, load.node)));
    }
    format.rows(&rows)
}
