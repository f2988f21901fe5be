//! What a file's path in the settings says about it.

pub(super) const SEALED_SUFFIX: &str = ".age";

/// A path without the `nodes/NAME/` that confines it to one appliance.
pub(super) fn own_path(path: &str) -> &str {
    path.strip_prefix("nodes/").and_then(|rest| rest.split_once('/')).map_or(path, |(_, own)| own)
}

pub fn is_secret(path: &str) -> bool {
    own_path(path).split('/').rev().skip(1).any(|folder| folder == "secrets")
}
