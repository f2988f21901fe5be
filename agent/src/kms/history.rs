//! Each version that the plugin has announced, kept so that no `key_id` returns after a restart.

use std::path::PathBuf;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::key_id::{KeyId, Version};
use crate::files::{self, Access, MIB};

const FORMAT: u32 = 1;
/// Room for 100,000 rotations.
const LARGEST: u64 = 16 * MIB;

pub struct History {
    path: PathBuf,
    /// Oldest first.
    versions: Vec<Version>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Stored {
    format: u32,
    versions: Vec<Version>,
}

impl History {
    pub fn open(path: PathBuf) -> Result<Self> {
        if !path.try_exists()? {
            return Ok(Self { path, versions: Vec::new() });
        }
        let stored = serde_json::from_slice(&files::read(&path, LARGEST)?).ok();
        let stored = stored.filter(|stored: &Stored| stored.format == FORMAT).with_context(|| {
            format!(
                "{} is damaged, or a newer release wrote it; no Secret needs it, but without it \
                 a key_id from before a restore may be used again",
                path.display()
            )
        })?;
        Ok(Self { path, versions: stored.versions })
    }

    pub fn current(&self) -> Option<KeyId> {
        let version = self.versions.last()?.clone();
        let turn = self.versions.iter().filter(|earlier| **earlier == version).count();
        Some(KeyId { version, turn })
    }

    /// A version is announced only once this has succeeded.
    pub fn record(&mut self, version: Version) -> Result<()> {
        if self.versions.last() != Some(&version) {
            let versions = [&self.versions[..], &[version]].concat();
            let stored = Stored { format: FORMAT, versions };
            files::replace(&self.path, &serde_json::to_vec(&stored)?, Access::Owner)?;
            self.versions = stored.versions;
        }
        Ok(())
    }
}
