//! Starting HSM workers, and opening the key store for a command that may run beside a server.

use std::path::Path;

use anyhow::Result;
use kesbox_keystore::hsm::{Hsm, HsmError};
use kesbox_keystore::{KeyError, Keystore};
pub use kesbox_node::hsms::start_hsm;
use tokio::runtime::{Builder, Runtime};

use crate::audit::{Change, ChangeLog};
use crate::config::Config;

pub struct Session {
    pub config: Config,
    pub keystore: Keystore,
    /// In the order of `config.hsms`.
    pub hsms: Vec<Hsm>,
    changes: ChangeLog,
    runtime: Runtime,
}

impl Session {
    pub fn open(config: &Path) -> Result<Self> {
        let (config, runtime) = (Config::load(config)?, runtime()?);
        // Starting an HSM would create the state folder, perhaps in a mistyped place.
        runtime.block_on(Keystore::check_joined(&config.store, &config.state))?;
        let hsms = start_hsms(&config)?;
        Self::with(config, hsms, runtime)
    }

    pub fn with(config: Config, hsms: Vec<Hsm>, runtime: Runtime) -> Result<Self> {
        let opening = Keystore::open(&config.store, hsms.clone(), config.cache, &config.state);
        let keystore = runtime.block_on(opening)?;
        Ok(Self { changes: ChangeLog::open(&config.state)?, config, keystore, hsms, runtime })
    }

    pub fn block_on<T>(&self, work: impl Future<Output = T>) -> T {
        self.runtime.block_on(work)
    }

    /// Runs `work` between its two records in the audit log.
    pub fn apply<T>(
        &self,
        change: Change,
        work: impl Future<Output = Result<T, KeyError>>,
    ) -> Result<T> {
        Ok(self.block_on(self.changes.apply(change, work))??)
    }
}

/// A runtime for a process that will hold secrets. It goes on working between calls to it, as a
/// connection to etcd needs.
pub fn runtime() -> Result<Runtime> {
    kesbox_keystore::secret::harden_process()?;
    Ok(Builder::new_multi_thread().worker_threads(1).enable_all().build()?)
}

pub fn start_hsms(config: &Config) -> Result<Vec<Hsm>, HsmError> {
    config.hsms.iter().map(|settings| start_hsm(settings, &config.state)).collect()
}
