//! The policy bundles that a signer has signed, noted beside their signer file.
//!
//! Whoever supplies the bundle to compare with could supply an older one, and so hide that the
//! candidate undoes a later change. Those who signed that change can tell.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use kesbox_policy::Manifest;
use serde::{Deserialize, Serialize};

use crate::files::{self, Access, MIB};

const FORMAT: u32 = 1;
const MOST_VERSIONS: usize = 1000;

#[derive(Serialize, Deserialize)]
pub struct SignedBefore {
    #[serde(skip)]
    path: PathBuf,
    format: u32,
    versions_by_fleet: BTreeMap<String, BTreeSet<u64>>,
}

impl SignedBefore {
    pub fn read(signer_file: &Path) -> Result<Self> {
        let path = signer_file.with_added_extension("signed");
        if !path.try_exists()? {
            return Ok(Self { path, format: FORMAT, versions_by_fleet: BTreeMap::new() });
        }
        let stored: Self =
            serde_json::from_slice(&files::read(&path, MIB)?).with_context(|| {
                format!(
                    "{} is damaged; remove it, and compare with a node's own bundle",
                    path.display()
                )
            })?;
        ensure!(stored.format == FORMAT, "{} is from a later release", path.display());
        Ok(Self { path, ..stored })
    }

    /// The latest that may have come into force after version `compared`.
    pub fn between(&self, compared: u64, candidate: &Manifest) -> Option<u64> {
        let versions = self.versions_by_fleet.get(&candidate.fleet)?;
        versions.range(..candidate.version).next_back().copied().filter(|it| *it > compared)
    }

    pub fn note(mut self, signed: &Manifest) -> Result<()> {
        let versions = self.versions_by_fleet.entry(signed.fleet.clone()).or_default();
        versions.insert(signed.version);
        if versions.len() > MOST_VERSIONS {
            versions.pop_first();
        }
        files::write(&self.path, &serde_json::to_vec(&self)?, Access::Owner)
    }
}
