//! Watching the key store, the artifact store and the trust file. Each has its own loop, and none
//! holds the lock while it waits for the artifact store, so a slow one cannot delay a block.

use std::time::Duration;

use anyhow::{Context, Result};
use jiff::Timestamp;
use kesbox_policy::{Digest, MAX_ARCHIVE_SIZE};
use tokio::time::{Instant, sleep, timeout};

use super::{RuleSource, Source};
use crate::artifacts::ArtifactStore;
use crate::bundle_files::{read_published, read_trust};

const RETRY: Duration = Duration::from_millis(500);
const TRUST_POLL: Duration = Duration::from_secs(1);
/// How long a start, or the verdict on a trust file, waits for the artifact store.
const PATIENCE: Duration = Duration::from_secs(3);

/// The digest that the pointer names, and the file stored under it.
type Published = (Digest, Vec<u8>);

impl RuleSource {
    /// Never returns.
    pub async fn run(&self) {
        tokio::join!(
            self.follow_key_store(),
            self.follow_artifact_store(),
            self.follow_trust_file()
        );
    }

    /// Spares a node that has no bundle yet from opening its port only to refuse.
    pub(super) async fn first_poll(&self) {
        if self.report().status().is_some_and(|status| status.active.is_none()) {
            self.poll(PATIENCE).await;
        }
    }

    /// The only place that renews the lease.
    async fn follow_key_store(&self) {
        let mut confirmations = self.parts.keystore.document_changes();
        let (mut generation, mut retry_at) = (None, Instant::now());
        loop {
            // Taken before the sync, which then reads documents that are at least this new.
            let seen = *confirmations.borrow_and_update();
            let has_changed = generation.replace(seen.generation) != Some(seen.generation);
            let mut mode = self.mode.lock().await;
            if has_changed || (mode.needs_sync() && Instant::now() >= retry_at) {
                mode.sync().await;
                retry_at = Instant::now() + RETRY;
            }
            self.lease.offer(seen, mode.is_current());
            drop(mode);
            let _ = timeout(RETRY, confirmations.changed()).await;
        }
    }

    async fn follow_artifact_store(&self) {
        loop {
            let period =
                self.mode.lock().await.fleet().map_or(Duration::MAX, |fleet| fleet.settings.poll);
            let _ = timeout(period, self.poll_now.notified()).await;
            self.poll(Duration::MAX).await;
        }
    }

    async fn follow_trust_file(&self) {
        loop {
            sleep(TRUST_POLL).await;
            let read = self.read_trust_file().await;
            if matches!(read, Ok(true)) {
                // The bundle may have been re-signed for this very file.
                self.poll(PATIENCE).await;
            }
            if let Ok(fleet) = self.mode.lock().await.fleet() {
                let verdict = match read {
                    Ok(_) => fleet.try_adopt_trust().await,
                    Err(unreadable) => Err(unreadable),
                };
                let verdict = verdict
                    .context("the trust file is refused, and the earlier one stays in force");
                if fleet.health.trust.set(verdict.as_ref().err()) {
                    fleet.publish();
                }
            }
        }
    }

    /// Whether the file has changed. Where it still verifies the bundle, it is in force at once.
    async fn read_trust_file(&self) -> Result<bool> {
        let mut mode = self.mode.lock().await;
        let Ok(fleet) = mode.fleet() else { return Ok(false) };
        let trust = read_trust(&fleet.settings.trust_file)?;
        let has_changed = fleet.offer_trust(trust);
        if has_changed {
            // Both are tried again, and reported, if they fail.
            let _ = fleet.try_adopt_trust().await;
            let _ = fleet.sync().await;
        }
        Ok(has_changed)
    }

    /// The file is fetched even if the pointer has not moved, since re-signing keeps the digest.
    async fn poll(&self, patience: Duration) {
        let (store, name) = match self.mode.lock().await.fleet() {
            Ok(fleet) => (fleet.settings.store.clone(), fleet.settings.name.clone()),
            Err(_) => return,
        };
        let Some(store) = store else { return };
        let Ok(fetched) = timeout(patience, fetch(&store, &name)).await else { return };

        let mut mode = self.mode.lock().await;
        let Ok(fleet) = mode.fleet() else { return };
        let outcome = async {
            let (digest, archive) = fetched?;
            let file = Digest::of(&[digest.as_bytes(), &archive[..]].concat());
            if fleet.taken != Some(file) {
                let taking = async {
                    let bundle =
                        tokio::task::spawn_blocking(move || read_published(&digest, &archive));
                    anyhow::Ok(fleet.accept(&bundle.await??, Source::ArtifactStore).await?)
                };
                taking
                    .await
                    .with_context(|| format!("the published bundle {digest} is refused"))?;
                fleet.taken = Some(file);
            }
            anyhow::Ok(())
        }
        .await;
        match outcome {
            Ok(()) => fleet.health.last_good_poll = Some(Timestamp::now()),
            Err(_) => fleet.health.failed_polls += 1,
        }
        fleet.health.artifact.set(outcome.as_ref().err());
        fleet.publish();
    }
}

async fn fetch(store: &ArtifactStore, fleet: &str) -> Result<Published> {
    let location = store.location();
    let digest = (store.pointer(fleet).await?)
        .with_context(|| format!("nothing is published for fleet {fleet} in {location}"))?;
    let archive = (store.bundle(&digest, MAX_ARCHIVE_SIZE).await?)
        .with_context(|| format!("the published bundle {digest} is missing from {location}"))?;
    Ok((digest, archive))
}
