//! Showing a signer everything that their signature will cover.

use std::io::Write;

use anyhow::Result;
use kesbox_policy::{Digest, Role, Trust, UnverifiedBundle};

use crate::inert::Inert;

/// Writes each signed file in full, then the digest and the signatures so far. Files appear as
/// they are, not as we understand them, so nothing in them can go unseen.
pub fn show_content(out: &mut impl Write, bundle: &UnverifiedBundle, trust: &Trust) -> Result<()> {
    let candidate = bundle.candidate();
    for (path, content) in candidate.files() {
        writeln!(out, "{}", Inert(path))?;
        match str::from_utf8(content) {
            Ok(text) if !path.ends_with(".age") => {
                text.lines().try_for_each(|line| writeln!(out, "  | {}", Inert(line)))?;
            }
            _ => writeln!(out, "  {} bytes, SHA-256 {}", content.len(), Digest::of(content))?,
        }
    }
    let manifest = bundle.manifest();
    let (kind, version, fleet) = (&manifest.kind, manifest.version, &manifest.fleet);
    writeln!(out, "\nBundle     {kind}, version {version} of fleet {fleet}")?;
    writeln!(out, "Digest     {}", bundle.digest())?;
    show_signatures(out, bundle, trust)
}

pub fn show_signatures(
    out: &mut impl Write,
    bundle: &UnverifiedBundle,
    trust: &Trust,
) -> Result<()> {
    for role in Role::BOTH {
        match (bundle.signature(role), trust.verify_signature(bundle, role)) {
            (None, _) => writeln!(out, "{role:9}  not signed")?,
            (_, Ok(attestation)) => writeln!(out, "{role:9}  signed by {}", Inert(attestation))?,
            (_, Err(fault)) => writeln!(out, "{role:9}  {}", Inert(fault))?,
        }
    }
    Ok(())
}
