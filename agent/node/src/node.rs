//! What a running server consists of. Doors get at its parts only through the gate.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use arc_swap::ArcSwap;
use jiff::Timestamp;
use kesbox_keystore::Keystore;
use kesbox_policy::{Identity, Rules};
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

use super::hsms::Hsms;
use super::request_metrics::RequestMetrics;
use crate::artifacts::copy_place;
use crate::config::{ApiSettings, Config, syslog_tls};
use crate::disks::Disks;
use crate::gate::Caller;
use crate::kes_move::KesMove;
use crate::key_findings::KeyFindings;
use crate::rules::{Plan, RuleSource};
use crate::seen_clients::SeenClients;
use crate::shares::Shares;
use crate::tls::Acceptor;
use kesbox_audit::AuditLog;
use kesbox_base::console::LogLimit;

pub struct Node {
    pub(crate) rules: Arc<ArcSwap<Rules>>,
    /// The only writer of `rules`.
    pub(crate) rule_source: Arc<RuleSource>,
    pub(crate) settings: ArcSwap<Settings>,
    /// Why the configuration on disk is not the one in force.
    pub(crate) reload_fault: parking_lot::Mutex<Option<String>>,
    pub(crate) hsms: Hsms,
    pub(crate) keystore: Keystore,
    pub(crate) key_findings: parking_lot::Mutex<KeyFindings>,
    pub(crate) audit: AuditLog,
    pub(crate) metrics: RequestMetrics,
    pub(crate) shares: Shares,
    pub(crate) seen_clients: SeenClients,
    pub(crate) kes_move: KesMove,
    pub(crate) disks: Disks,
    pub log_limit: LogLimit,
    /// The runtime for work that must outlive the request that asks for it.
    pub(crate) control: Handle,
    pub stopping: CancellationToken,
    pub(crate) started: Instant,
    pub(crate) started_at: Timestamp,
}

/// The settings that requests consult, replaced whole by a reload.
pub(crate) struct Settings {
    pub(crate) acceptor: Arc<Acceptor>,
    pub(crate) api: ApiSettings,
    transit_mounts: Vec<String>,
}

impl Settings {
    pub fn load(config: &Config) -> Result<Self> {
        Ok(Self {
            acceptor: Acceptor::load(&config.tls()?)?.into(),
            api: config.api.clone(),
            transit_mounts: config.transit_mounts.clone(),
        })
    }
}

impl Node {
    /// Call this on the control runtime. An HSM or etcd that is down does not stop it.
    pub async fn open(config: &Config) -> Result<Self> {
        let settings = Settings::load(config)?;
        let plan = Plan::first(config)?;
        let hsms = Hsms::start(config)?;
        let keystore =
            Keystore::open(&config.store, hsms.handles(), config.cache, &config.state).await?;
        keystore.set_copy(config.backup.as_ref().map(copy_place));
        let audit = AuditLog::open(&config.state, config.audit.clone(), hsms.clone())?;
        audit.ship(syslog_tls)?;
        let rules = Arc::new(ArcSwap::from_pointee(Rules::refuse_all()));
        let changes = audit.changes().clone();
        let rule_source =
            RuleSource::open(plan, config, rules.clone(), keystore.clone(), changes).await?;
        // It takes effect only when the server listens.
        let change = config.as_change(settings.acceptor.authorities.as_deref())?;
        audit.changes().configure(change, async { Ok(()) }).await??;
        Ok(Self {
            rules,
            rule_source: rule_source.into(),
            settings: ArcSwap::from_pointee(settings),
            reload_fault: None.into(),
            hsms,
            keystore,
            key_findings: Default::default(),
            audit,
            metrics: RequestMetrics::new(std::thread::available_parallelism()?.get()),
            shares: Shares::default(),
            seen_clients: SeenClients::default(),
            kes_move: KesMove::default(),
            disks: Disks::of(config),
            log_limit: LogLimit::default(),
            control: Handle::current(),
            stopping: CancellationToken::new(),
            started: Instant::now(),
            started_at: Timestamp::now(),
        })
    }

    /// For handshakes.
    pub fn acceptor(&self) -> Arc<Acceptor> {
        self.settings.load().acceptor.clone()
    }

    pub fn with_transit_mounts<T>(&self, read: impl FnOnce(&[String]) -> T) -> T {
        read(&self.settings.load().transit_mounts)
    }

    /// The caller's identity, if the rules name it and do not block it. That allows it nothing.
    pub fn known_as(&self, caller: &Caller) -> Option<Identity> {
        let rules = self.rules.load();
        caller.identity_under(&rules).filter(|identity| rules.knows(identity))
    }

    /// Writes the last audit records. Call it once no request is left.
    pub async fn close(&self) -> Result<()> {
        self.save_last_uses().await;
        // What it misses follows at the next start, or from another node.
        tokio::time::timeout(Duration::from_secs(3), self.keystore.follow_copy()).await.ok();
        self.audit.shutdown().await
    }
}
