//! Which rules a running node serves, and every way in which they change.
//!
//! Requests only ever read one snapshot. Changes take turns under one lock and end by storing a
//! new snapshot, so no request waits for a change or sees half of one.

mod active;
mod blocks;
mod faults;
mod inherited;
mod inline;
mod intake;
mod lease;
mod records;
mod report;
mod signed;
mod tasks;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use arc_swap::ArcSwap;
use kesbox_keystore::{KeyError, Keystore, Moment};
use kesbox_policy::{BundleError, Identity, Operation, Rules, Trust, UnverifiedBundle};
use tokio::sync::{Mutex, Notify};
use tokio::time::timeout;

pub use inherited::InheritedRules;
pub(crate) use intake::Source;

use self::inline::Inline;
use self::lease::Lease;
use self::report::Report;
use self::signed::{SignedRules, SignedSettings};
use crate::artifacts::ArtifactStore;
use crate::bundle_files::read_trust;
use crate::config::Config;
use crate::peer::Peer;
use crate::status::{Block, LoadedBundle};
use kesbox_audit::ChangeLog;

/// How long a request waits for the rules to catch up with the store.
const CATCH_UP: Duration = Duration::from_secs(4);

/// Keeps a node's rules in step with its configuration, its key store and the artifact store.
pub(crate) struct RuleSource {
    pub(crate) lease: Lease,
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
    Signed(Box<SignedRules>),
}

/// What a configuration asks for, checked and not yet in force.
pub(crate) struct Plan(Wanted);

enum Wanted {
    Inline(Rules),
    /// The trust file is read here only on entering signed mode. From then on it has its own reload.
    Signed(SignedSettings, Option<Trust>),
}

/// Why a bundle or a block was not taken.
#[derive(Debug, thiserror::Error)]
pub enum RulesError {
    #[error(transparent)]
    Refused(#[from] BundleError),
    #[error("this node serves inline policies; change them in its configuration file")]
    NotSigned,
    #[error("neither the active bundle nor the pushed one lets this identity push")]
    NotPermitted,
    #[error("the rules have changed, and no longer allow this")]
    Revoked,
    #[error("the first release cannot read {0} in a bundle; run `kesbox store upgrade` first")]
    NeedsUpgrade(&'static str),
    #[error("other nodes keep recording bundles or blocks at the same time; try again")]
    Conflict,
    /// The key store's fault, or the audit log's.
    #[error(transparent)]
    Failed(#[from] anyhow::Error),
}

/// Why the lease cannot be renewed.
pub(crate) enum Lapse {
    Store(KeyError),
    Rules,
}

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
            "`bundles.fleet` cannot change: a key store belongs to one fleet"
        );
        let settings = SignedSettings {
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

impl RuleSource {
    /// Loads what the key store last accepted into `rules`. An artifact store, key store or HSM
    /// that is down does not stop it; [`run`](Self::run) catches up.
    pub async fn open(
        plan: Plan,
        config: &Config,
        rules: Arc<ArcSwap<Rules>>,
        keystore: Keystore,
        log: ChangeLog,
    ) -> Result<Self> {
        let (report, folder) = (ArcSwap::default(), config.bundles_folder());
        let parts = Arc::new(Parts { rules, report, keystore, log, folder });
        let mode = Mutex::new(Mode::Inline(Inline::new(parts.clone())));
        let rule_source =
            Self { lease: Lease::new(config.cache.lease()), parts, mode, poll_now: Notify::new() };
        rule_source.apply(plan).await?;
        rule_source.first_poll().await;
        Ok(rule_source)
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
                *mode = Mode::Signed(
                    SignedRules::open(self.parts.clone(), settings, trust).await?.into(),
                );
            }
            (Mode::Signed(fleet), Wanted::Signed(settings, _)) => fleet.reconfigure(settings),
            _ => bail!("the plan was made for another mode"),
        }
        self.poll_now.notify_one();
        Ok(())
    }

    /// Takes a bundle handed to this node. Do not drop the future midway.
    pub async fn push(
        &self,
        archive: Vec<u8>,
        source: Source<'_>,
    ) -> Result<LoadedBundle, RulesError> {
        let bundle = tokio::task::spawn_blocking(move || UnverifiedBundle::read(&archive))
            .await
            .map_err(anyhow::Error::from)??;
        let mut mode = self.mode.lock().await;
        if let Source::Push(by) = source {
            self.still_allows(by, Operation::BundlePush, "")?;
        }
        mode.fleet()?.accept(&bundle, source).await
    }

    /// Cuts an identity off on every node of the fleet. Do not drop the future midway.
    pub async fn block(&self, identity: Identity, by: &Peer) -> Result<Block, RulesError> {
        let mut mode = self.mode.lock().await;
        let caller = self.still_allows(by, Operation::IdentityBlock, &identity.to_string())?;
        Ok(mode.fleet()?.block(identity, caller, by.key).await?)
    }

    /// For whoever holds `mode`: the change that held it before may have blocked the caller.
    fn still_allows(
        &self,
        caller: &Peer,
        operation: Operation,
        argument: &str,
    ) -> Result<Identity, RulesError> {
        let rules = self.parts.rules.load();
        let caller = caller.identity_under(&rules);
        rules.would_allow(&caller, operation, argument).or(Err(RulesError::Revoked))?;
        Ok(caller)
    }

    /// Renews the lease as of some moment during this call. So a node that wakes from a pause
    /// answers rightly if it can, and a lease shorter than the checks' interval works too.
    pub async fn renew(&self) -> Result<(), Lapse> {
        let asked = Moment::now();
        match self.parts.keystore.confirm().await {
            Ok(()) if timeout(CATCH_UP, self.lease.is_renewed_after(asked)).await == Ok(true) => {
                Ok(())
            }
            Err(error) if self.lease.renewed().as_of.is_some() => Err(Lapse::Store(error)),
            _ => Err(Lapse::Rules),
        }
    }

    /// Why the node refuses requests for want of rules.
    pub fn not_serving(&self) -> Option<String> {
        let (has_none, overdue) =
            (!self.parts.rules.load().are_valid(), self.lease.end().elapsed());
        // A lease shorter than the checks' interval is often overdue for a moment.
        let is_stuck = overdue > Duration::from_secs(1) && self.lease.renewed().as_of.is_some();
        let behind = self.report().behind.clone().filter(|_| has_none || !overdue.is_zero());
        behind.or_else(|| is_stuck.then(|| "the lease has ended, and has not been renewed".into()))
    }

    /// The latest state, without waiting for a change in progress.
    pub fn report(&self) -> Arc<Report> {
        self.parts.report.load_full()
    }
}

impl Mode {
    fn needs_sync(&self) -> bool {
        match self {
            Self::Inline(inline) => inline.needs_sync(),
            Self::Signed(fleet) => fleet.needs_sync,
        }
    }

    /// A fault is in the report.
    async fn sync(&mut self) {
        match self {
            Self::Inline(inline) => inline.sync().await,
            Self::Signed(fleet) => drop(fleet.sync().await),
        }
    }

    fn is_current(&self) -> bool {
        match self {
            Self::Inline(inline) => inline.is_current,
            Self::Signed(fleet) => fleet.is_current,
        }
    }

    fn fleet(&mut self) -> Result<&mut SignedRules, RulesError> {
        match self {
            Self::Signed(fleet) => Ok(fleet),
            Self::Inline(_) => Err(RulesError::NotSigned),
        }
    }
}
