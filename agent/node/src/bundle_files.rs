//! Reading bundles and trust files.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use kesbox_policy::{Digest, MAX_ARCHIVE_SIZE, MAX_TRUST_SIZE, Trust, UnverifiedBundle};

use kesbox_base::files;

pub fn read_bundle(path: &Path) -> Result<UnverifiedBundle> {
    UnverifiedBundle::read(&files::read(path, MAX_ARCHIVE_SIZE)?)
        .with_context(|| path.display().to_string())
}

/// Reads the file that an artifact store holds under a digest.
pub fn read_published(digest: &Digest, archive: &[u8]) -> Result<UnverifiedBundle> {
    let bundle = UnverifiedBundle::read(archive)?;
    ensure!(bundle.digest() == digest, "its file holds another bundle, {}", bundle.digest());
    Ok(bundle)
}

pub fn read_trust(path: &Path) -> Result<Trust> {
    Trust::parse(&files::read_text(path, MAX_TRUST_SIZE)?)
        .with_context(|| format!("trust file {}", path.display()))
}
