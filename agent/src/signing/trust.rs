//! Assembling and editing the trust file.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use kesbox_policy::{KeyVersion, PublicKey, Quoted, Role, Signer, Trust};

use crate::files::{self, Access};

/// Trusts a signer's public half: a new signer, or new versions of a known one.
pub fn add_signer(trust: &Trust, half: &Signer) -> Result<Trust> {
    let name = &half.name;
    let unlisted = Signer { key_versions: Default::default(), ..half.clone() };
    let mut entry = trust.signer(name).cloned().unwrap_or(unlisted);
    ensure!(
        entry.holder == half.holder,
        "{name} is trusted with another holder; give the new signer another name"
    );
    // An old copy of a signer file must not bring a retired version back.
    let lowest_listed = entry.key_versions.keys().next().copied();
    let lowest = trust.min_key_version(name).max(lowest_listed.unwrap_or(KeyVersion(1)));
    let mut offered = half.key_versions.range(lowest..).peekable();
    ensure!(
        offered.peek().is_some(),
        "{name} brings no key of {lowest} or later; those below are retired"
    );
    for (version, key) in offered {
        ensure!(
            entry.key_versions.entry(*version).or_insert_with(|| key.clone()) == key,
            "{version} of {name} is trusted with another key; give the new signer another name"
        );
    }
    if entry.key_versions.len() > 1 && trust.signer(name) != Some(&entry) {
        require_other_role_at_rest(trust, name)?;
    }
    with_entry(trust, entry)
}

/// Stops trusting a signer altogether.
pub fn remove_signer(trust: &Trust, name: &str) -> Result<Trust> {
    listed(trust, name)?;
    let mut file = trust.file().clone();
    file.trusted_signers.retain(|signer| signer.name != name);
    // A signer may be called just `primary`; that minimum is the whole role's.
    file.min_key_versions.retain(|of, _| of != name || of.parse::<Role>().is_ok());
    Ok(Trust::new(file)?)
}

/// The newest trusted version of a signer's key: the one to sign with.
pub fn current_key<'a>(trust: &'a Trust, name: &str) -> Result<(KeyVersion, &'a PublicKey)> {
    let newest = listed(trust, name)?.key_versions.range(trust.min_key_version(name)..).next_back();
    let (version, key) = newest.with_context(|| format!("no key of {name} is trusted any more"))?;
    Ok((*version, key))
}

pub fn write_trust(path: &Path, trust: &Trust) -> Result<()> {
    files::write(path, trust.to_json().as_bytes(), Access::Everyone)
}

/// Stops trusting the versions of a signer's key below `kept`.
pub(super) fn remove_versions_below(trust: &Trust, name: &str, kept: KeyVersion) -> Result<Trust> {
    let mut entry = listed(trust, name)?.clone();
    entry.key_versions.retain(|version, _| *version >= kept);
    with_entry(trust, entry)
}

/// If both roles were re-signed at once, nothing that two people once signed would be left.
pub(super) fn require_other_role_at_rest(trust: &Trust, name: &str) -> Result<()> {
    let is_rotating = |other: &&Signer| {
        Role::of_signer(&other.name) != Role::of_signer(name)
            && other.key_versions.range(trust.min_key_version(&other.name)..).count() > 1
    };
    if let Some(other) = trust.file().trusted_signers.iter().find(is_rotating) {
        bail!(
            "one role rotates at a time, and {} still has an old key version; \
             finish with `kesbox bundle resign` and `kesbox signer retire`",
            other.name
        );
    }
    Ok(())
}

fn listed<'a>(trust: &'a Trust, name: &str) -> Result<&'a Signer> {
    trust.signer(name).with_context(|| format!("the trust file does not list {}", Quoted(name)))
}

fn with_entry(trust: &Trust, entry: Signer) -> Result<Trust> {
    let mut file = trust.file().clone();
    match file.trusted_signers.iter_mut().find(|signer| signer.name == entry.name) {
        Some(listed) => *listed = entry,
        None => file.trusted_signers.push(entry),
    }
    Ok(Trust::new(file)?)
}
