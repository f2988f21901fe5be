//! Settings under which one mishap cannot be made good. Their signers must acknowledge that.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use kesbox_policy::{Candidate, Role, Trust};

use super::paths::own_path;
use super::{SHEET, Sheet, TRUST};

pub fn risks_in(bundle: &Candidate) -> Result<Vec<String>> {
    let mut risks = Vec::new();
    for (path, content) in bundle.files() {
        let found = match own_path(path) {
            SHEET => of_sheet(content),
            TRUST => of_trust(content),
            _ => continue,
        };
        let found = found.with_context(|| path.to_owned())?;
        risks.extend(found.iter().map(|risk| format!("{path} {risk}")));
    }
    Ok(risks)
}

fn of_sheet(content: &[u8]) -> Result<Vec<String>> {
    let risk = "names no custodians, so a change to the machine can lock its disk for good.";
    let has_none = Sheet::parse(str::from_utf8(content)?)?.recovery.is_none();
    Ok(Vec::from_iter(has_none.then(|| risk.into())))
}

fn of_trust(content: &[u8]) -> Result<Vec<String>> {
    let trust = Trust::parse(str::from_utf8(content)?)?;
    // Versions of one signer's key are usually on one token.
    let has_one = |role: &Role| {
        let signers = trust
            .file()
            .trusted_signers
            .iter()
            .filter(|it| Role::of_signer(&it.name) == Some(*role));
        let keys = signers.filter_map(|it| {
            let (version, _) = it.key_versions.last_key_value()?;
            Some(trust.key(&it.name, *version).ok()?.to_string())
        });
        BTreeSet::from_iter(keys).len() < 2
    };
    let risk = |role| {
        format!(
            "has only one {role} signer. If their key is lost, nothing can change this appliance again."
        )
    };
    Ok(Role::BOTH.into_iter().filter(has_one).map(risk).collect())
}
