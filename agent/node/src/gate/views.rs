//! What a caller may read of the node: its rules, its health and its logs.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use jiff::Timestamp;
use kesbox_base::console;
use kesbox_keystore::{Counters, Status, hsm};
use kesbox_policy::{Identity, Request, Rules};

use super::pass::{Pass, op};
use crate::config::ApiSettings;
use crate::failure::{Failure, Result};
use crate::request_metrics::RequestMetrics;
use crate::rules::RulesError;
use crate::status::{Block, NodeStatus};

/// The operations that show the rules in force.
pub trait ShowsRules {}
impl ShowsRules for op::PolicyDescribe {}
impl ShowsRules for op::PolicyRead {}
impl ShowsRules for op::PolicyList {}
impl ShowsRules for op::IdentityDescribe {}
impl ShowsRules for op::IdentityList {}
impl ShowsRules for op::IdentitySelf {}

/// The operations that show figures.
pub trait ShowsVitals {}
impl ShowsVitals for op::Status {}
impl ShowsVitals for op::Metrics {}
impl ShowsVitals for op::NodeMetrics {}

/// What the node's latest checks found, and its counters.
pub struct Vitals<'a> {
    pub status: NodeStatus,
    pub keys: Status,
    pub counters: Counters,
    pub hsms: Vec<hsm::Counters>,
    pub requests: &'a RequestMetrics,
    pub has_valid_rules: bool,
    pub lease_left: Duration,
    pub uptime: Duration,
    pub unlocked_key_bytes: usize,
}

impl<Op: ShowsRules> Pass<'_, Op> {
    pub fn rules(&self) -> Arc<Rules> {
        self.node().rules.load_full()
    }

    /// The active bundle's date. Inline policies have none, and get the node's start, as in KES.
    pub fn rules_date(&self) -> Timestamp {
        let report = self.node().rule_source.report();
        report.active().map_or(self.node().started_at, |active| active.manifest().created_at)
    }

    pub fn bundle_version(&self) -> Option<u64> {
        self.node().rule_source.report().active().map(|active| active.manifest().version)
    }

    pub fn block_of(&self, identity: &Identity) -> Option<Block> {
        let report = self.node().rule_source.report();
        report.status()?.blocked.iter().find(|block| block.identity == *identity).cloned()
    }
}

impl<'a, Op: ShowsVitals> Pass<'a, Op> {
    pub fn vitals(self) -> Vitals<'a> {
        let node = self.node();
        Vitals {
            status: node.status(node.known_fault()),
            keys: node.keystore.status(),
            counters: node.keystore.counters(),
            hsms: node.hsms.handles().iter().map(hsm::Hsm::counters).collect(),
            requests: &node.metrics,
            has_valid_rules: node.rule_source.not_serving().is_none(),
            lease_left: node.lease_left(),
            uptime: node.started.elapsed(),
            unlocked_key_bytes: kesbox_keystore::secret::unlocked_bytes(),
        }
    }
}

impl Pass<'_, op::Status> {
    /// Asks the store now. `None` if it, or the HSM, is down.
    pub async fn store_latency(&self) -> Option<Duration> {
        tokio::time::timeout(Duration::from_secs(3), self.node().keystore.ready()).await.ok()?.ok()
    }
}

impl Pass<'_, op::Ready> {
    pub async fn readiness(self) -> Result<()> {
        self.node().readiness().await
    }

    pub async fn warm_readiness(self) -> Result<()> {
        self.node().warm_readiness().await
    }
}

impl Pass<'_, op::NodeStatus> {
    /// `describe` gives the door's words for why the node is not ready.
    pub async fn status(self, describe: impl FnOnce(Failure) -> String) -> NodeStatus {
        self.node().status(self.node().readiness().await.err().map(describe))
    }
}

impl Pass<'_, op::Api> {
    pub fn settings(self) -> ApiSettings {
        self.node().settings.load().api.clone()
    }
}

impl Pass<'_, op::BundleActive> {
    pub fn archive(self) -> Result<Vec<u8>> {
        let report = self.node().rule_source.report();
        Ok(report.active().ok_or(RulesError::NotSigned)?.bundle().to_archive())
    }
}

impl Pass<'_, op::AuditLog> {
    /// Requests from now on, as KES's lines.
    pub fn follow(self) -> Result<impl Stream<Item = Bytes> + Send + use<>> {
        self.while_allowed(self.node().audit.subscribe())
    }
}

impl Pass<'_, op::ErrorLog> {
    pub fn follow(self) -> Result<impl Stream<Item = String> + Send + use<>> {
        // A subscriber that falls behind gets an error from the channel, which ends its stream.
        self.while_allowed(console::subscribe().map(|lines| {
            stream::unfold(lines, async |mut lines| Some((lines.recv().await.ok()?, lines)))
        }))
    }
}

impl<Op> Pass<'_, Op> {
    /// Passes lines on for as long as the lease and the rules allow it and the node is not stopping.
    fn while_allowed<Lines: Stream<Item: Send> + Send>(
        &self,
        lines: Option<Lines>,
    ) -> Result<impl Stream<Item = Lines::Item> + Send + use<Op, Lines>> {
        let lines = lines.ok_or(Failure::Busy("this log has too many subscribers"))?;
        let operation = self.exchange.request().map(|request| request.operation());
        let request = operation.and_then(|operation| Request::parse(operation.path()));
        let (request, peer) = (request.ok_or(Failure::Prohibited)?, self.peer()?.clone());
        let node = self.node().clone();
        let is_allowed = move || {
            let (node, peer) = (node.clone(), peer.clone());
            async move {
                !node.stopping.is_cancelled() && node.judge(&peer, &request, 0).await.0.is_ok()
            }
        };
        // Each line is checked, and a quiet stream on a timer.
        let is_still_allowed = is_allowed.clone();
        let cut_off = async move {
            while is_still_allowed().await {
                tokio::time::sleep(Duration::from_millis(500)).await;
            }
        };
        Ok(lines.take_while(move |_| is_allowed()).take_until(cut_off))
    }
}
