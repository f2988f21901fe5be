//! `backup`: where the continuous copy of the key store goes.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::Deserialize;

use super::bundles::S3;
use super::scalar::Scalar;
use crate::artifacts::{ArtifactSettings, Location};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Section {
    to: Scalar<String>,
    ca: Option<Scalar<PathBuf>>,
    s3: Option<S3>,
}

impl Section {
    pub(super) fn settings(self, base: &Path) -> Result<ArtifactSettings> {
        let location = self.to.0.parse().ok().filter(|it| !matches!(it, Location::Https(_)));
        Ok(ArtifactSettings {
            location: location
                .context("backup.to must be a folder or s3://BUCKET/PREFIX")?
                .relative_to(base),
            ca: self.ca.map(|Scalar(ca)| base.join(ca)),
            s3: self.s3.unwrap_or_default().settings("backup")?,
        })
    }
}
