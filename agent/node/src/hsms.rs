//! The node's HSM workers, which a reload may add to or replace.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use kesbox_keystore::hsm::{Hsm, HsmError, HsmSettings};
use parking_lot::Mutex;

use crate::config::Config;
use kesbox_audit::CheckpointSigner;

#[derive(Clone, Default)]
pub(crate) struct Hsms(Arc<Mutex<Running>>);

#[derive(Default)]
struct Running {
    /// `hsm` and its standbys, and then `hsm.next` if there is one.
    all: Vec<(HsmSettings, Hsm)>,
    has_next: bool,
    /// The place of the one that signed last.
    signer: usize,
}

impl Hsms {
    pub fn start(config: &Config) -> Result<Self> {
        let hsms = Self::default();
        hsms.replace(config)?;
        Ok(hsms)
    }

    /// A worker whose settings have not changed keeps running.
    pub fn replace(&self, config: &Config) -> Result<()> {
        let mut running = self.0.lock();
        let wanted = config.hsms.iter().chain(&config.next_hsm).map(|settings| {
            let hsm = match running.all.iter().find(|(known, _)| known == settings) {
                Some((_, hsm)) => hsm.clone(),
                None => start_hsm(settings, &config.state)?.with_start_deadline(),
            };
            Ok((settings.clone(), hsm))
        });
        let all = wanted.collect::<Result<_>>()?;
        *running = Running { all, has_next: config.next_hsm.is_some(), signer: 0 };
        Ok(())
    }

    pub fn handles(&self) -> Vec<Hsm> {
        self.0.lock().all.iter().map(|(_, hsm)| hsm.clone()).collect()
    }

    /// `hsm` and its standbys.
    pub fn serving(&self) -> Vec<Hsm> {
        let running = self.0.lock();
        let serving = &running.all[..running.all.len() - usize::from(running.has_next)];
        serving.iter().map(|(_, hsm)| hsm.clone()).collect()
    }
}

impl CheckpointSigner for Hsms {
    async fn public_key(&self) -> Result<Vec<u8>> {
        let signer = self.0.lock().signer;
        let hsm = self.handles().into_iter().nth(signer).context("the HSMs have just changed")?;
        Ok(hsm.checkpoint_public_key().await?)
    }

    /// Each token has a checkpoint key of its own, and the first that works signs.
    async fn sign(&self, digest: [u8; 32]) -> Result<Vec<u8>> {
        let mut hsms = Vec::from_iter(self.serving().into_iter().enumerate());
        // Not by which has logged in first, or a standby would sign at many a start.
        hsms.sort_by_cached_key(|(_, hsm)| hsm.silence() > Hsm::PROMPT);
        let mut faults = Vec::new();
        for (place, hsm) in hsms {
            match hsm.sign_checkpoint(digest).await {
                Ok(signature) => {
                    self.0.lock().signer = place;
                    return Ok(signature.to_vec());
                }
                Err(fault) => faults.push(fault),
            }
        }
        Err(faults.remove(0).into())
    }
}

/// Connects to the HSM, with this program as the worker.
pub fn start_hsm(settings: &HsmSettings, state: &Path) -> Result<Hsm, HsmError> {
    // This path names the running program even after an upgrade has replaced its file.
    let worker = ["/proc/self/exe", "hsm", "worker"];
    Hsm::start(settings.clone(), worker.map(Into::into).into(), state)
}
