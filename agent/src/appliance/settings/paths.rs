//! What a file's path in the settings says about it.

pub(super) const SEALED_SUFFIX: &str = ".age";

/// A path without the `nodes/NAME/` that confines it to one appliance.
pub(super) fn own_path(path: &str) -> &str {
    path.strip_prefix("nodes/").and_then(|rest| rest.split_once('/')).map_or(path, |(_, own)| own)
}

pub fn is_secret(path: &str) -> bool {
    own_path(path).split('/').rev().skip(1).any(|folder| folder == "secrets")
}

/// Gives `hsm/NAME/` for the file that sets up a further HSM's worker.
pub(super) fn folder_of_worker(path: &str) -> Option<&str> {
    let (_, file) = path.strip_prefix("hsm/")?.split_once('/')?;
    path.strip_suffix(file).filter(|_| file == "worker.env" && !is_secret(path))
}
