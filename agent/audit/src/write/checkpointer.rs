//! Having the heads of the chains signed. Nothing waits for this, so an outage only delays it.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use sha2::{Digest, Sha256};
use tokio::task::spawn_blocking;

use super::chains::Chains;
use crate::format::checkpoint::{Checkpoint, statement};
use crate::format::{Chain, Position, event};

/// The holder of the P-256 key that signs checkpoints.
pub trait CheckpointSigner: Send + Sync + 'static {
    /// The key's SubjectPublicKeyInfo, in DER.
    fn public_key(&self) -> impl Future<Output = Result<Vec<u8>>> + Send;

    /// Signs a SHA-256 hash, giving r ‖ s.
    fn sign(&self, digest: [u8; 32]) -> impl Future<Output = Result<Vec<u8>>> + Send;
}

pub struct Checkpointer<S> {
    signer: S,
    chains: Arc<Chains>,
    host: String,
    public_key: Vec<u8>,
    signed: Option<Position>,
}

impl<S: CheckpointSigner> Checkpointer<S> {
    pub fn new(signer: S, chains: Arc<Chains>, host: String) -> Self {
        Self { signer, chains, host, public_key: Vec::new(), signed: None }
    }

    /// Writes a checkpoint and returns its time, unless nothing has been logged since the last.
    pub async fn sign_news(&mut self) -> Result<Option<Timestamp>> {
        let chains = self.chains.clone();
        let position = spawn_blocking(move || chains.position()).await??;
        let is_signed = |signed: Position| {
            let same = |chain| signed.heads[chain] == position.heads[chain];
            Chain::ALL.into_iter().all(|chain| chain == Chain::Checkpoints || same(chain))
        };
        if self.signed.is_some_and(is_signed) {
            return Ok(None);
        }

        let time = Timestamp::now();
        let digest = Sha256::digest(statement(time, &position)).into();
        let signature = self.signer.sign(digest).await.context("the HSM did not sign")?;
        let mut checkpoint = Checkpoint::new(position, &self.public_key, &signature, &self.host);
        // The key is not known at first, and changes when the store moves to another HSM.
        if !checkpoint.is_consistent(time) {
            self.public_key = self.signer.public_key().await?;
            checkpoint = Checkpoint::new(position, &self.public_key, &signature, &self.host);
            ensure!(checkpoint.is_consistent(time), "the HSM's signature does not match its key");
        }

        let payload = event::pack(time, "checkpoint", &checkpoint)?;
        let chains = self.chains.clone();
        spawn_blocking(move || {
            let checkpoints = chains.bounded(Chain::Checkpoints);
            checkpoints.append(&payload).and_then(|()| checkpoints.prune())
        })
        .await??;
        self.signed = Some(position);
        Ok(Some(time))
    }
}
