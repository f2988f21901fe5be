//! Policy bundles outside the pure core: their sources, their review, and their life on a node.

pub mod review;
pub mod sources;

use std::path::Path;

use anyhow::{Context, Result};
use kesbox_policy::{MAX_ARCHIVE_SIZE, MAX_TRUST_SIZE, Trust, UnverifiedBundle};

use crate::files;

pub fn read_bundle(path: &Path) -> Result<UnverifiedBundle> {
    UnverifiedBundle::read(&files::read(path, MAX_ARCHIVE_SIZE)?)
        .with_context(|| path.display().to_string())
}

pub fn read_trust(path: &Path) -> Result<Trust> {
    Trust::parse(&files::read_text(path, MAX_TRUST_SIZE)?)
        .with_context(|| format!("trust file {}", path.display()))
}
