//! Which rules a running node serves, and every way in which they change.
//!
//! Requests only ever read one snapshot. Changes take turns under one lock and end by storing a
//! new snapshot, so no request waits for a change or sees half of one.

mod blocks;
mod fleet;
mod inline;
mod intake;
mod records;
mod report;
mod tasks;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use arc_swap::ArcSwap;
use kesbox_keystore::Keystore;
use kesbox_policy::{Identity, Rules, Trust, UnverifiedBundle};
use tokio::sync::{Mutex, Notify};

pub use intake::Source;
pub use report::Report;

use self::fleet::{Fleet, FleetSettings};
use self::inline::Inline;
use super::read_trust;
use crate::artifacts::ArtifactStore;
use crate::audit::ChangeLog;
use crate::config::Config;
use crate::wire::{Block, LoadedBundle};

/// Keeps a node's rules in step with its configuration, its key store and the artifact store.
pub struct Governor {
    parts: Arc<Parts>,
    mode: Mutex<Mode>,
    poll_now: Notify,
}

/// What both modes work with.
struct Parts {
    rules: Arc<ArcSwap<Rules>>,
    report: ArcSwap<Report>,
    keystore: Keystore,
    log: ChangeLog,
    /// This node's own copies of what it has accepted.
    folder: PathBuf,
}

enum Mode {
    Inline(Inline),
    Signed(Box<Fleet>),
}

/// What a configuration asks for, checked and not yet in force.
pub struct Plan(Wanted);

enum Wanted {
    Inline(Rules),
    /// The trust file is read here only on entering signed mode. From then on it has its own reload.
    Signed(FleetSettings, Option<Trust>),
}

/// The request makes sense only on a node that takes its rules from bundles.
#[derive(Debug, thiserror::Error)]
#[error("this node serves inline policies; change them in its configuration file")]
pub struct NotSigned;

impl Plan {
    /// The plan of a node that is starting.
    pub fn first(config: &Config) -> Result<Self> {
        Self::after(None, config)
    }

    fn after(fleet: Option<&str>, config: &Config) -> Result<Self> {
        let rules = config.inline_rules()?;
        config.warnings(&rules).iter().for_each(|warning| tracing::warn!("{warning}"));
        let Some(bundles) = &config.bundles else {
            ensure!(fleet.is_none(), inline::SUPERSEDED);
            return Ok(Self(Wanted::Inline(rules)));
        };
        ensure!(
            fleet.is_none_or(|fleet| fleet == bundles.fleet),
            "another `bundles.fleet` takes a restart"
        );
        let settings = FleetSettings {
            name: bundles.fleet.clone(),
            root: config.root()?,
            trust_file: bundles.trust.clone(),
            store: bundles.store.as_ref().map(ArtifactStore::open).transpose()?.map(Arc::new),
            poll: bundles.poll,
        };
        let trust = fleet.is_none().then(|| read_trust(&bundles.trust)).transpose()?;
        Ok(Self(Wanted::Signed(settings, trust)))
    }
}

impl Governor {
    /// Loads what the key store last accepted into `rules`. An artifact store, key store or HSM
    /// that is down does not stop it; [`run`](Self::run) catches up.
    pub async fn open(
        plan: Plan,
        config: &Config,
        rules: Arc<ArcSwap<Rules>>,
        keystore: Keystore,
        log: ChangeLog,
    ) -> Result<Self> {
        let (report, folder) = (ArcSwap::default(), config.state.join("bundles"));
        let parts = Arc::new(Parts { rules, report, keystore, log, folder });
        let mode = Mutex::new(Mode::Inline(Inline::new(parts.clone())));
        let governor = Self { parts, mode, poll_now: Notify::new() };
        governor.apply(plan).await?;
        governor.first_poll().await;
        Ok(governor)
    }

    /// Checks a reloaded configuration.
    pub fn plan(&self, config: &Config) -> Result<Plan> {
        Plan::after(self.report().status().map(|status| &*status.fleet), config)
    }

    pub async fn apply(&self, plan: Plan) -> Result<()> {
        let mode = &mut *self.mode.lock().await;
        match (&mut *mode, plan.0) {
            (Mode::Inline(inline), Wanted::Inline(rules)) => inline.replace(rules).await?,
            (Mode::Inline(_), Wanted::Signed(settings, Some(trust))) => {
                *mode =
                    Mode::Signed(Fleet::open(self.parts.clone(), settings, trust).await?.into());
            }
            (Mode::Signed(fleet), Wanted::Signed(settings, _)) => fleet.reconfigure(settings),
            _ => bail!("the plan was made for another mode"),
        }
        self.poll_now.notify_one();
        Ok(())
    }

    /// Takes a bundle handed to this node. Do not drop the future midway.
    pub async fn push(&self, archive: Vec<u8>, source: Source) -> Result<LoadedBundle> {
        let bundle =
            tokio::task::spawn_blocking(move || UnverifiedBundle::read(&archive)).await??;
        self.mode.lock().await.fleet()?.accept(&bundle, source).await
    }

    /// Cuts an identity off on every node of the fleet. Do not drop the future midway.
    pub async fn block(&self, identity: Identity, by: Identity) -> Result<Block> {
        self.mode.lock().await.fleet()?.block(identity, by).await
    }

    /// The latest state, without waiting for a change in progress.
    pub fn report(&self) -> Arc<Report> {
        self.parts.report.load_full()
    }
}

impl Mode {
    fn fleet(&mut self) -> Result<&mut Fleet, NotSigned> {
        match self {
            Self::Signed(fleet) => Ok(fleet),
            Self::Inline(_) => Err(NotSigned),
        }
    }
}
