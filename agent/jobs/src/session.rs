//! The one way for a job, which may run beside a server, to start the HSM, open the store and
//! apply a change.

use std::cell::OnceCell;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Result, ensure};
use kesbox_audit::{Change, ChangeLog};
use kesbox_base::files;
use kesbox_keystore::hsm::Hsm;
use kesbox_keystore::{KeyError, Keystore};
use kesbox_node::artifacts::copy_place;
use kesbox_node::config::Config;
use kesbox_node::hsms::start_hsm;
use nix::unistd::{User, geteuid};
use tokio::runtime::{Builder, Runtime};

/// Each part starts when it is first needed, and only once. So a job that refuses early has
/// neither tried a PIN nor created a file.
pub struct Session {
    pub config: Config,
    keystore: OnceCell<Keystore>,
    hsms: Vec<OnceCell<Hsm>>,
    next_hsm: OnceCell<Hsm>,
    changes: OnceCell<ChangeLog>,
    runtime: Runtime,
}

impl Session {
    pub fn new(config: &Path) -> Result<Self> {
        kesbox_keystore::secret::harden_process()?;
        let config = Config::load(config)?;
        refuse_root_on(&config.state)?;
        let hsms = vec![OnceCell::new(); config.hsms.len()];
        let (keystore, next_hsm, changes) = Default::default();
        // A thread of its own keeps a connection to etcd alive between calls to `block_on`.
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        Ok(Self { config, keystore, hsms, next_hsm, changes, runtime })
    }

    pub fn hsm(&self) -> Result<&Hsm> {
        self.hsm_at(0)
    }

    /// One of the configuration's `hsms`.
    pub fn hsm_at(&self, place: usize) -> Result<&Hsm> {
        once(&self.hsms[place], || Ok(start_hsm(&self.config.hsms[place], &self.config.state)?))
    }

    /// `hsm` and its standbys.
    pub fn serving_hsms(&self) -> Result<Vec<Hsm>> {
        (0..self.hsms.len()).map(|place| self.hsm_at(place).cloned()).collect()
    }

    /// The HSM under `hsm.next`, if the configuration has one.
    pub fn next_hsm(&self) -> Result<Option<&Hsm>> {
        let Some(settings) = &self.config.next_hsm else { return Ok(None) };
        once(&self.next_hsm, || Ok(start_hsm(settings, &self.config.state)?)).map(Some)
    }

    /// The store that this node has joined.
    pub fn keystore(&self) -> Result<&Keystore> {
        let Config { store, state, cache, .. } = &self.config;
        once(&self.keystore, || {
            // Starting an HSM would create the state folder, perhaps in a mistyped place.
            self.block_on(Keystore::check_joined(store, state))?;
            let keystore = self.block_on(Keystore::open(store, self.hsms()?, *cache, state))?;
            keystore.set_copy(self.config.backup.as_ref().map(copy_place));
            // A job that could not log its change should learn so before it does the work.
            self.changes()?;
            Ok(keystore)
        })
    }

    pub fn has_joined(&self) -> Result<bool> {
        Ok(self.block_on(Keystore::has_joined(&self.config.state))?)
    }

    pub fn block_on<T>(&self, work: impl Future<Output = T>) -> T {
        self.runtime.block_on(work)
    }

    pub(crate) fn hsms(&self) -> Result<Vec<Hsm>> {
        Ok(self.serving_hsms()?.into_iter().chain(self.next_hsm()?.cloned()).collect())
    }

    /// Only for the jobs that may be the first to run on a node.
    pub(crate) fn create_state_folder(&self) -> Result<()> {
        files::create_private_folder(&self.config.state)
    }

    /// Runs `work` between its two records in the audit log.
    pub(crate) fn apply<T>(
        &self,
        change: Change,
        work: impl Future<Output = Result<T, KeyError>>,
    ) -> Result<T> {
        Ok(self.block_on(self.changes()?.apply(change, work))??)
    }

    fn changes(&self) -> Result<&ChangeLog> {
        once(&self.changes, || ChangeLog::open(&self.config.state))
    }
}

/// No server may be running to take the job's changes to the continuous copy.
impl Drop for Session {
    fn drop(&mut self) {
        let changed = self.keystore.get().filter(|keys| keys.counters().store_writes > 0);
        if let Some(Err(error)) = changed.map(|keys| self.block_on(keys.follow_copy())) {
            tracing::warn!(
                "the continuous copy lacks this change until a server takes it there: {error}"
            );
        }
    }
}

/// The server could not write to the files that root would leave.
fn refuse_root_on(state: &Path) -> Result<()> {
    let owner = state.metadata().map_or(0, |folder| folder.uid());
    ensure!(
        owner == 0 || !geteuid().is_root(),
        "{} is not root's, so run this as its owner: runuser -u {} -- kesbox …",
        state.display(),
        User::from_uid(owner.into())?.map_or_else(|| "OWNER".into(), |user| user.name)
    );
    Ok(())
}

fn once<T>(cell: &OnceCell<T>, start: impl FnOnce() -> Result<T>) -> Result<&T> {
    match cell.get() {
        Some(started) => Ok(started),
        None => start().map(|started| cell.get_or_init(|| started)),
    }
}
