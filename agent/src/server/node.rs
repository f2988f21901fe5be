//! What a running server consists of.

use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use arc_swap::ArcSwap;
use jiff::Timestamp;
use kesbox_keystore::Keystore;
use kesbox_policy::Rules;
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

use super::hsms::Hsms;
use super::metrics::RequestMetrics;
use super::transport::Admission;
use crate::audit::{AuditLog, Change};
use crate::bundles::node::{Governor, Plan};
use crate::config::{ApiSettings, Config};
use crate::console::LogLimit;
use crate::tls::Acceptor;

pub(super) struct Node {
    pub(super) rules: Arc<ArcSwap<Rules>>,
    /// The only writer of `rules`.
    pub(super) governor: Arc<Governor>,
    pub(super) settings: ArcSwap<Settings>,
    /// Why the configuration on disk is not the one in force.
    pub(super) reload_fault: parking_lot::Mutex<Option<String>>,
    pub(super) hsms: Hsms,
    pub(super) keystore: Keystore,
    pub(super) audit: AuditLog,
    pub(super) metrics: RequestMetrics,
    pub(super) admission: Admission,
    pub(super) log_limit: LogLimit,
    /// The runtime for work that must outlive the request that asks for it.
    pub(super) control: Handle,
    pub(super) stopping: CancellationToken,
    pub(super) started: Instant,
    pub(super) started_at: Timestamp,
}

/// The settings that requests consult, replaced whole by a reload.
pub(super) struct Settings {
    pub(super) acceptor: Acceptor,
    pub(super) api: ApiSettings,
}

impl Settings {
    pub(super) fn load(config: &Config) -> Result<Self> {
        Ok(Self { acceptor: Acceptor::load(&config.tls()?)?, api: config.api.clone() })
    }
}

impl Node {
    /// Call this on the control runtime. An HSM or etcd that is down does not stop it.
    pub(super) async fn open(config: &Config) -> Result<Self> {
        let settings = Settings::load(config)?;
        let plan = Plan::first(config)?;
        let hsms = Hsms::start(config)?;
        let keystore =
            Keystore::open(&config.store, hsms.handles(), config.cache, &config.state).await?;
        let audit = AuditLog::open(&config.state, config.audit.clone(), hsms.clone())?;
        let rules = Arc::new(ArcSwap::from_pointee(Rules::refuse_all()));
        let changes = audit.changes().clone();
        let governor =
            Governor::open(plan, config, rules.clone(), keystore.clone(), changes).await?;
        // It takes effect only when the server listens.
        let change = Change::configuration(config, settings.acceptor.authorities.as_deref())?;
        audit.changes().configure(change, async { Ok(()) }).await??;
        Ok(Self {
            rules,
            governor: governor.into(),
            settings: ArcSwap::from_pointee(settings),
            reload_fault: None.into(),
            hsms,
            keystore,
            audit,
            metrics: RequestMetrics::new(std::thread::available_parallelism()?.get()),
            admission: Admission::new()?,
            log_limit: LogLimit::default(),
            control: Handle::current(),
            stopping: CancellationToken::new(),
            started: Instant::now(),
            started_at: Timestamp::now(),
        })
    }

    /// What keeps the node from serving in full, going by its latest checks.
    pub(super) fn known_fault(&self) -> Option<String> {
        let keys = self.keystore.status();
        let of_keys = keys.store.err().or(keys.hsm.err()).map(|error| error.to_string());
        let of_rules = self.governor.report().not_serving().map(str::to_owned);
        self.audit.status().fault.or(of_keys).or(of_rules)
    }
}
