//! The node's HSM workers, which a reload may add to or replace.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use kesbox_keystore::hsm::{Hsm, HsmError, HsmSettings};
use parking_lot::Mutex;

use crate::config::Config;
use kesbox_audit::CheckpointSigner;

/// Never empty. The first is `hsm`, and a second is `hsm.next`.
#[derive(Clone)]
pub(crate) struct Hsms(Arc<Mutex<Vec<(HsmSettings, Hsm)>>>);

impl Hsms {
    pub fn start(config: &Config) -> Result<Self> {
        let hsms = Self(Arc::default());
        hsms.replace(config)?;
        Ok(hsms)
    }

    /// A worker whose settings have not changed keeps running.
    pub fn replace(&self, config: &Config) -> Result<()> {
        let mut running = self.0.lock();
        let wanted = config.hsms.iter().map(|settings| {
            let hsm = match running.iter().find(|(known, _)| known == settings) {
                Some((_, hsm)) => hsm.clone(),
                None => start_hsm(settings, &config.state)?.with_start_deadline(),
            };
            Ok((settings.clone(), hsm))
        });
        *running = wanted.collect::<Result<_>>()?;
        Ok(())
    }

    pub fn handles(&self) -> Vec<Hsm> {
        self.0.lock().iter().map(|(_, hsm)| hsm.clone()).collect()
    }

    fn main(&self) -> Hsm {
        self.0.lock()[0].1.clone()
    }
}

impl CheckpointSigner for Hsms {
    async fn public_key(&self) -> Result<Vec<u8>> {
        Ok(self.main().checkpoint_public_key().await?)
    }

    async fn sign(&self, digest: [u8; 32]) -> Result<Vec<u8>> {
        Ok(self.main().sign_checkpoint(digest).await?.to_vec())
    }
}

/// Connects to the HSM, with this program as the worker.
pub fn start_hsm(settings: &HsmSettings, state: &Path) -> Result<Hsm, HsmError> {
    // This path names the running program even after an upgrade has replaced its file.
    let worker = ["/proc/self/exe", "hsm", "worker"];
    Hsm::start(settings.clone(), worker.map(Into::into).into(), state)
}
