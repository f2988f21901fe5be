//! An artifact store, for commands that block.

use anyhow::{Context, Result, ensure};
use kesbox_policy::{Digest, MAX_ARCHIVE_SIZE, UnverifiedBundle, VerifiedBundle};
use tokio::runtime::{Builder, Runtime};

use crate::artifacts::{ArtifactSettings, ArtifactStore};
use crate::bundles::read_published;

/// The published bundles. Only a verified bundle can be put among them.
pub struct BlockingArtifacts {
    store: ArtifactStore,
    runtime: Runtime,
}

impl BlockingArtifacts {
    pub fn open(settings: &ArtifactSettings) -> Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        Ok(Self { store: ArtifactStore::open(settings)?, runtime })
    }

    /// Every stored digest. No bundle at all is more likely a wrong address than a finished job.
    pub fn digests(&self) -> Result<Vec<Digest>> {
        let digests = self.runtime.block_on(self.store.digests())?;
        let location = self.store.location();
        ensure!(
            !digests.is_empty(),
            "artifact store {location} holds no bundle; check its address"
        );
        Ok(digests)
    }

    /// The outer error is the store's. The inner one says why this is not the bundle asked for.
    pub(super) fn fetch(&self, digest: &Digest) -> Result<Result<UnverifiedBundle>> {
        let archive = self.runtime.block_on(self.store.bundle(digest, MAX_ARCHIVE_SIZE))?;
        let archive = archive.context("it is not in the artifact store");
        Ok(archive.and_then(|archive| read_published(digest, &archive)))
    }

    /// The bundle that a fleet's pointer names, unverified.
    pub fn published(&self, fleet: &str) -> Result<Option<UnverifiedBundle>> {
        self.pointer(fleet)?.map(|digest| self.fetch(&digest)?).transpose()
    }

    pub(super) fn put(&self, verified: &VerifiedBundle) -> Result<()> {
        let archive = verified.bundle().to_archive();
        self.runtime.block_on(self.store.put_bundle(verified.digest(), archive))
    }

    pub(super) fn pointer(&self, fleet: &str) -> Result<Option<Digest>> {
        self.runtime.block_on(self.store.pointer(fleet))
    }

    pub(super) fn move_pointer(&self, from: Option<Digest>, to: &VerifiedBundle) -> Result<()> {
        self.runtime.block_on(self.store.move_pointer(&to.manifest().fleet, from, to.digest()))
    }
}
