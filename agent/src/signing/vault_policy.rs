//! Vault policies that name digests, made from the templates that the manual shows.

use anyhow::{Result, bail, ensure};
use kesbox_policy::{Digest, Trust, UnverifiedBundle};

use super::sign::TrustedKey;
use super::transit::input;
use super::{KeyHome, Resigner, SignerFile, SigningRequest, Step};

const APPROVAL: &str = include_str!("../../../docs/vault/approval.hcl");
const RESIGNER: &str = include_str!("../../../docs/vault/resigner.hcl");

/// Keeps a policy well under the 1 MiB that Vault takes in one JSON string.
const MOST_DIGESTS: usize = 10_000;

/// Lets a member of the signer's role sign this one bundle.
pub fn approval_policy(
    bundle: &UnverifiedBundle,
    trust: &Trust,
    signer: &SignerFile,
) -> Result<String> {
    // The review is the signer's own to run, when they sign.
    let request = SigningRequest::new(bundle, trust, signer)?;
    fill(APPROVAL, &request.key, &[*bundle.digest()])
}

/// Lets the newest key version sign those of `stored` that carry both signatures and are due.
pub fn resigner_policy(resigner: &Resigner, stored: &[Digest]) -> Result<String> {
    let mut due = Vec::new();
    for digest in stored {
        if due.len() < MOST_DIGESTS && matches!(resigner.examine(digest)?, Step::Resign(_)) {
            due.push(*digest);
        }
    }
    fill(RESIGNER, &resigner.key, &due)
}

fn fill(template: &str, key: &TrustedKey, digests: &[Digest]) -> Result<String> {
    let name = key.signer.name();
    let KeyHome::Vault { mount } = &key.signer.key else {
        bail!("{name} keeps its keys in a token, so no Vault policy applies");
    };
    // To Vault, an empty list of inputs means any input.
    ensure!(!digests.is_empty(), "no stored bundle needs a new signature by {name}");
    let inputs: String =
        digests.iter().map(|digest| format!("\n      \"{}\",", input(digest))).collect();
    Ok(template
        .replace("$MOUNT", mount)
        .replace("$KEY", name)
        .replace("$VERSION", &key.version.0.to_string())
        .replace("$DIGESTS", &(inputs + "\n    ")))
}
