//! Bundles in the log: from a request's digest to the people who signed its rules.
//!
//! A bundle is logged whole, with the public keys that its signatures were checked against, so the
//! trail needs neither the artifact store nor a trust file that has since moved on.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use kesbox_policy::{Attestation, Digest, Manifest, UnverifiedBundle, VerifiedBundle};
use serde::{Deserialize, Serialize};

use crate::change::{Action, Change};
use crate::read::entry::Entry;

impl Change {
    /// The change of making `bundle` the active one.
    pub fn bundle(bundle: &VerifiedBundle) -> Self {
        Self::of_bundle(Action::Bundle, bundle)
    }

    /// The change that a bundle of any kind asks for.
    pub fn of_bundle(action: Action, bundle: &VerifiedBundle) -> Self {
        let mut change = Self::new(action)
            .with("manifest", bundle.manifest())
            .with("signatures", bundle.attestations())
            .with("archive", BASE64_STANDARD.encode(bundle.bundle().to_archive()));
        change.subject.policy_bundle_sha256 = Some(*bundle.digest());
        change
    }
}

/// What the log knows of one bundle.
#[derive(Debug, Serialize)]
pub struct Provenance {
    pub digest: Digest,
    pub manifest: Manifest,
    /// Every signature that it has carried here: two, and one more for each re-signing.
    pub signings: Vec<Signing>,
    /// Each time that a node set out to load it.
    pub loads: Vec<Load>,
}

#[derive(Debug, Serialize)]
pub struct Signing {
    pub first_seen: String,
    #[serde(flatten)]
    pub attestation: Attestation,
}

#[derive(Debug, Serialize)]
pub struct Load {
    pub time: String,
    pub node: String,
    pub id: String,
    pub outcome: Option<String>,
}

/// Gathers the provenance of every bundle from the changes that it is shown.
#[derive(Default)]
pub struct Provenances(HashMap<Digest, Provenance>);

#[derive(Deserialize)]
struct Details<'a> {
    manifest: Manifest,
    signatures: [Attestation; 2],
    archive: &'a str,
}

impl Provenances {
    pub fn observe(&mut self, entry: &Entry) -> Result<()> {
        let (Some(id), Some(digest)) = (entry.id, entry.policy_bundle_sha256) else {
            return Ok(());
        };
        let digest: Digest = digest.parse()?;
        let Some(Details { manifest, signatures, .. }) = details(entry)? else {
            let loads = self.0.get_mut(&digest).into_iter().flat_map(|known| &mut known.loads);
            if let Some(load) = loads.rev().find(|load| load.id == id) {
                load.outcome = entry.outcome.map(str::to_owned);
            }
            return Ok(());
        };

        let new = || Provenance { digest, manifest, signings: Vec::new(), loads: Vec::new() };
        let Provenance { signings, loads, .. } = self.0.entry(digest).or_insert_with(new);
        let (time, node) = (entry.time.to_owned(), entry.node.to_string());
        loads.push(Load { time, node, id: id.to_owned(), outcome: None });
        for attestation in signatures {
            if signings.iter().all(|known| known.attestation != attestation) {
                ensure!(
                    attestation.public_key.verifies(&digest, &attestation.signature.signature),
                    "a signature in the record of {} is not over bundle {digest}",
                    entry.time
                );
                signings.push(Signing { first_seen: entry.time.to_owned(), attestation });
            }
        }
        Ok(())
    }

    pub(crate) fn take(&mut self, digest: &Digest) -> Option<Provenance> {
        self.0.remove(digest)
    }

    pub fn get(&self, digest: &Digest) -> Option<&Provenance> {
        self.0.get(digest)
    }
}

/// The archive in a bundle's change record, once its content has been hashed again.
pub fn archive_in(entry: &Entry) -> Result<Option<Vec<u8>>> {
    Ok(bundle_in(entry)?.map(|(archive, _)| archive))
}

pub(crate) fn bundle_in(entry: &Entry) -> Result<Option<(Vec<u8>, UnverifiedBundle)>> {
    let Some(details) = details(entry)? else { return Ok(None) };
    let archive = BASE64_STANDARD.decode(details.archive)?;
    let bundle = UnverifiedBundle::read(&archive)?;
    ensure!(
        entry.policy_bundle_sha256 == Some(&bundle.digest().to_string())
            && *bundle.manifest() == details.manifest,
        "the record of {} holds another bundle than it names",
        entry.time
    );
    Ok(Some((archive, bundle)))
}

fn details<'a>(entry: &Entry<'a>) -> Result<Option<Details<'a>>> {
    let details = entry.details.filter(|_| entry.policy_bundle_sha256.is_some());
    let details = details.map(|details| serde_json::from_str(details.get())).transpose();
    details.with_context(|| format!("the bundle in the record of {} cannot be read", entry.time))
}
