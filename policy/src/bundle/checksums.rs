//! `checksums.txt`: the text whose hash is signed.

use std::collections::BTreeMap;

use super::{BundleError, CHECKSUMS, Files};
use crate::identity::Digest;

/// One line `<sha256> <path>` for each file, sorted by path.
pub(super) fn compute(files: &Files) -> String {
    files.iter().map(|(path, content)| format!("{} {path}\n", Digest::of(content))).collect()
}

/// Recomputes the checksums. The archive's own copy is never believed; it only helps to say what
/// differs.
pub(super) fn check(files: &Files, listed: &[u8]) -> Result<String, BundleError> {
    let computed = compute(files);
    if computed.as_bytes() == listed {
        return Ok(computed);
    }
    let layout = "it must hold one line `<sha256> <path>` for each file, sorted by path";
    Err(first_difference(files, listed)
        .unwrap_or_else(|| BundleError::malformed(CHECKSUMS, layout)))
}

fn first_difference(files: &Files, listed: &[u8]) -> Option<BundleError> {
    let mut expected = BTreeMap::new();
    for line in str::from_utf8(listed).ok()?.lines() {
        let (hash, path) = line.split_once(' ').filter(|(_, path)| !path.starts_with(' '))?;
        if !files.contains_key(path) {
            return Some(BundleError::MissingFile(path.to_owned()));
        }
        expected.insert(path, hash.parse::<Digest>().ok()?);
    }
    files.iter().find_map(|(path, content)| match expected.get(path.as_str()) {
        None => Some(BundleError::AddedFile(path.clone())),
        Some(hash) if *hash != Digest::of(content) => Some(BundleError::ChangedFile(path.clone())),
        Some(_) => None,
    })
}
