//! A node in signed mode: what it holds, and how that is reconciled with the key store.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use kesbox_policy::{
    BundleError, Digest, Identity, Rules, Succession, Trust, UnverifiedBundle, VerifiedBundle,
};

use super::active::Active;
use super::blocks::{Blocks, MAX_BLOCKS};
use super::faults::Health;
use super::records::Records;
use super::report::Report;
use super::{Parts, RulesError};
use crate::artifacts::ArtifactStore;
use crate::status::{Block, BundleStatus, LoadedBundle};
use kesbox_audit::{Action, Change};

/// How often a write is tried against other nodes that write at the same moment.
pub(super) const ATTEMPTS: usize = 8;

pub(super) struct SignedSettings {
    pub name: String,
    pub root: Option<Identity>,
    pub trust_file: PathBuf,
    pub store: Option<Arc<ArtifactStore>>,
    pub poll: Duration,
}

pub(super) struct SignedRules {
    pub parts: Arc<Parts>,
    pub settings: SignedSettings,
    pub records: Records,
    pub trust: Arc<Trust>,
    /// The trust file as last read whole, while it would leave the node with no bundle.
    pub waiting_trust: Option<Arc<Trust>>,
    pub active: Option<Arc<Active>>,
    /// The highest version accepted by any node, whether or not it verifies here.
    pub last: Option<UnverifiedBundle>,
    pub blocks: Blocks,
    /// The hash of the artifact store's file, once it has been taken.
    pub taken: Option<Digest>,
    pub health: Health,
    pub needs_sync: bool,
    /// Whether the latest sync showed the active bundle to be the last, and read the blocks whole.
    pub is_current: bool,
    /// The ID that a bundle must name, while the store is one that was rebuilt from a copy.
    pub awaited: Option<String>,
    own_bundle: Option<UnverifiedBundle>,
    own_blocks: Blocks,
}

/// What went wrong and why, if the last bundle is not the active one.
type Unloaded = Option<(String, RulesError)>;

/// What the key store held when it was read.
struct Stored {
    blocks: Blocks,
    /// How its bundle, if it has one, relates to the last that this node knew.
    order: Option<Result<Succession, BundleError>>,
}

impl SignedRules {
    pub(super) async fn open(
        parts: Arc<Parts>,
        settings: SignedSettings,
        trust: Trust,
    ) -> Result<Self> {
        let records = Records::of(parts.clone(), &settings.name);
        records.require_one_fleet().await?;
        let (own_bundle, own_blocks) = (records.own_bundle()?, records.own_blocks()?);
        parts.log.begin(trust_change(&trust)).await?.finish(&anyhow::Ok(())).await;
        let mut fleet = Self {
            parts,
            settings,
            records,
            trust: trust.into(),
            waiting_trust: None,
            active: None,
            last: own_bundle.clone(),
            blocks: own_blocks.clone(),
            taken: None,
            health: Health::default(),
            needs_sync: true,
            is_current: false,
            awaited: None,
            own_bundle,
            own_blocks,
        };
        // The fault is in the report, and the next sync tries again.
        let _ = fleet.sync().await;
        Ok(fleet)
    }

    pub(super) fn reconfigure(&mut self, settings: SignedSettings) {
        if settings.store.is_none() {
            self.health.artifact.clear();
        }
        self.settings = settings;
        self.publish();
    }

    /// Takes up what other nodes have recorded, and records what only this one knows. An error is
    /// the key store's: a recorded bundle that does not verify here is only reported.
    pub(super) async fn sync(&mut self) -> Result<()> {
        let mut outcome = self.sync_once().await;
        for _ in 1..ATTEMPTS {
            if matches!(outcome, Err(RulesError::Conflict)) {
                outcome = self.sync_once().await;
            }
        }
        let kept = self.keep_own_copies();
        let (outcome, unloaded) = match outcome {
            Ok(unloaded) => (Ok(()), unloaded),
            Err(error) => (Err(anyhow::Error::from(error)), None),
        };
        // Only another record or trust file can mend a bundle, and each of those brings a sync.
        let may_pass =
            unloaded.as_ref().is_some_and(|(_, why)| !matches!(why, RulesError::Refused(_)));
        self.needs_sync = outcome.is_err() || kept.is_err() || may_pass;
        let unloaded = unloaded.map(|(what, why)| anyhow::Error::from(why).context(what));
        self.health
            .record
            .set(outcome.as_ref().err().or(unloaded.as_ref()).or(kept.as_ref().err()));
        self.publish();
        outcome
    }

    /// The block holds on this node at once, even if the key store cannot take it yet.
    pub(super) async fn block(
        &mut self,
        identity: Identity,
        by: Identity,
        key: Identity,
    ) -> Result<Block> {
        ensure!(
            self.blocks.has_room_for(&identity) || self.parts.rules.load().knows(&identity),
            "past the limit of {MAX_BLOCKS} blocked identities that no policy names"
        );
        let block = self.blocks.next(identity, by);
        let change = Change::new(Action::Block).by_holder(by, key);
        let change = change.with("block", &block).with("from_store", false);
        let pending = self.parts.log.begin(change).await?;
        self.blocks.add(block.clone());
        self.publish();
        pending.finish(&anyhow::Ok(())).await;
        tracing::warn!("identity {identity} is blocked by {by}, as block {}", block.block);
        self.sync().await.context(
            "the identity is blocked on this node alone until the key store is back; \
             block it on each of the others too",
        )?;
        let latest = self.blocks_in_force().find(|found| found.identity == identity);
        latest.cloned().context("another node has recorded a later block, and its end; try again")
    }

    pub(super) fn blocks_in_force(&self) -> impl Iterator<Item = &Block> {
        self.blocks
            .in_force(self.active.as_ref().map_or(0, |active| active.verified.manifest().version))
    }

    /// Makes the present state the one that requests and status see.
    pub(super) fn publish(&self) {
        let rules = match &self.active {
            None => Rules::refuse_all(),
            Some(active) => self.rules_of(&active.verified, &self.blocks),
        };
        self.parts.rules.store(rules.into());
        self.parts.report.store(self.report().into());
    }

    pub(super) fn rules_of(&self, verified: &VerifiedBundle, blocks: &Blocks) -> Rules {
        let blocked = blocks.in_force(verified.manifest().version).map(|block| block.identity);
        verified.rules(self.settings.root).with_blocked(blocked)
    }

    fn report(&self) -> Report {
        let health = &self.health;
        let behind = (!self.is_current).then(|| {
            if let Some(id) = &self.awaited {
                return format!(
                    "the store was rebuilt from a copy, whose rules may be out of date; publish or \
                     push a bundle whose manifest has resumes: \"{id}\""
                );
            }
            let cause = health.record.0.as_deref().or(health.artifact.0.as_deref());
            format!("no valid bundle: {}", cause.unwrap_or("publish or push one"))
        });
        let status = BundleStatus {
            fleet: self.settings.name.clone(),
            active: self.active.as_deref().map(LoadedBundle::from),
            trust: self.trust.digest(),
            blocked: self.blocks_in_force().cloned().collect(),
            artifact_fault: health.artifact.0.clone(),
            record_fault: health.record.0.clone(),
            trust_fault: health.trust.0.clone(),
            rule_fault: self.active.as_ref().and_then(|active| active.rule_fault.clone()),
            last_good_poll: health.last_good_poll,
            failed_polls: health.failed_polls,
            loads: health.loads,
            trust_changes: health.trust_changes,
        };
        let active = self.active.clone().map(|active| (active, self.trust.clone()));
        Report::signed(behind, status, active, self.latest_trust())
    }

    /// What a bundle must verify under. The trust in force may list a signer who has been removed.
    pub(super) fn latest_trust(&self) -> Arc<Trust> {
        self.waiting_trust.as_ref().unwrap_or(&self.trust).clone()
    }

    async fn sync_once(&mut self) -> Result<Unloaded, RulesError> {
        let stored = self.read_records().await;
        let unloaded = self.load_last().await;
        let stored = stored.inspect_err(|_| self.is_current = false)?;
        let active = self.active.clone();
        let current = active.as_ref().map(|active| active.verified.bundle());
        let current = current.filter(|active| {
            self.last.as_ref().is_some_and(|last| last.digest() == active.digest())
        });
        // Writes may fail from here on, but they only pass on what this node already applies.
        let has_twin = matches!(stored.order, Some(Err(BundleError::VersionReused { .. })));
        let resumed = current.and_then(|bundle| bundle.manifest().resumes.as_ref());
        let resumed = resumed.filter(|id| self.awaited.as_ref() == Some(id));
        let is_held = self.awaited.is_some() && resumed.is_none();
        self.is_current = current.is_some() && !has_twin && !is_held;
        self.publish();

        if stored.blocks != self.blocks {
            self.records.put_blocks(&self.blocks).await?;
        }
        match (stored.order, current) {
            (None | Some(Err(BundleError::Older { .. })), Some(bundle)) => {
                self.records.put_bundle(bundle).await?;
            }
            // A higher version ends this, so it must not stand in the way of accepting one.
            (Some(Err(twin @ BundleError::VersionReused { .. })), _) => {
                return Ok(Some((
                    "the key store's last bundle is not this node's".into(),
                    twin.into(),
                )));
            }
            _ => {}
        }
        if let Some(id) = resumed {
            let resuming = self.parts.keystore.resume(id).await;
            resuming.context("cannot record that the store has resumed")?;
            self.awaited = None;
        }
        Ok(unloaded)
    }

    async fn read_records(&mut self) -> Result<Stored> {
        let blocks = self.records.blocks().await?;
        let (news, log) = (self.blocks.merge(&blocks), self.parts.log.clone());
        // The node that made each has logged it first. Here, a block must not wait for the disk.
        tokio::spawn(async move {
            for change in news {
                if let Err(error) = log.apply(change, async { anyhow::Ok(()) }).await {
                    tracing::error!("another node's block is not in this audit log: {error:#}");
                }
            }
        });
        if let Some(active) = &self.active {
            self.blocks.lift(active.verified.manifest());
            // Whatever is wrong with the bundle's record, a block must not wait for it.
            self.publish();
        }
        // Before the bundle, which is recorded before the wait ends. In the other order, the
        // copy's old bundle could be paired with that end.
        self.awaited = self.parts.keystore.awaits().await?;
        let bundle = self.records.bundle().await?;
        let order = bundle.as_ref().map(|bundle| match &self.last {
            Some(last) => bundle.candidate().succeeds(last.candidate()),
            None => Ok(Succession::Newer),
        });
        if matches!(order, Some(Ok(_))) {
            self.last = bundle;
        }
        Ok(Stored { blocks, order })
    }

    async fn load_last(&mut self) -> Unloaded {
        let last = self.last.clone()?;
        let loaded = self.load_recorded(&last).await;
        // Another node may have recorded signatures by a key that this one does not trust yet. If
        // the own copy is older, it gets no lease and only lets operators ask what is wrong.
        if self.active.is_none()
            && let Some(own) = self.own_bundle.clone()
        {
            let _ = self.load_recorded(&own).await;
        }
        let version = last.manifest().version;
        Some((format!("cannot load the last accepted bundle, version {version}"), loaded.err()?))
    }

    fn keep_own_copies(&mut self) -> Result<()> {
        let active = self.active.as_ref().map(|active| active.verified.bundle());
        if let Some(bundle) = active.filter(|&active| Some(active) != self.own_bundle.as_ref()) {
            self.records.keep_own_bundle(bundle)?;
            self.own_bundle = Some(bundle.clone());
        }
        if self.blocks != self.own_blocks {
            self.records.keep_own_blocks(&self.blocks)?;
            self.own_blocks = self.blocks.clone();
        }
        Ok(())
    }
}

pub(super) fn trust_change(trust: &Trust) -> Change {
    Change::new(Action::Trust).with("digest", trust.digest()).with("trust", trust.file())
}
