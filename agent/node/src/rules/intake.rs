//! How a bundle or a trust file comes into force. Each is in the audit log before it does.

use std::sync::Arc;

use anyhow::{Context, Result};
use kesbox_policy::{Expected, Operation, Request, Rules, Trust, UnverifiedBundle, VerifiedBundle};

use super::RulesError::{self, NotPermitted};
use super::active::Active;
use super::signed::{ATTEMPTS, SignedRules, trust_change};
use crate::bundle_files::read_trust;
use crate::peer::Peer;
use crate::status::LoadedBundle;
use kesbox_audit::{Action, Change};

/// Where a bundle came from.
#[derive(Clone, Copy)]
pub enum Source<'a> {
    KeyStore,
    ArtifactStore,
    /// From a caller whom the active rules allow to push.
    Push(&'a Peer),
    /// From any other caller, whom the bundle itself must allow to push. Without this, a bundle
    /// that locked everyone out could be mended only through the artifact store.
    RescuePush(&'a Peer),
}

/// A verified bundle that is not the active one.
struct Incoming {
    verified: VerifiedBundle,
    /// The trust file that it verified under, unless that is in force.
    new_trust: Option<Arc<Trust>>,
}

impl SignedRules {
    /// Verifies a bundle, records it for the whole fleet, and serves it.
    pub(super) async fn accept(
        &mut self,
        bundle: &UnverifiedBundle,
        source: Source<'_>,
    ) -> Result<LoadedBundle, RulesError> {
        for _ in 0..ATTEMPTS {
            // Until the record has been read, nothing says that this is not an older bundle.
            if self.needs_sync {
                self.sync().await?;
            }
            // Read now, since a file that cannot be read may be one that removes a signer.
            let on_disk = || {
                let trust = read_trust(&self.settings.trust_file);
                trust.map(Arc::new).context("no bundle is taken until the trust file is mended")
            };
            let incoming = self.verify(bundle, on_disk).await?;
            if let Source::RescuePush(caller) = source {
                self.admit_rescuer(caller, incoming.as_ref())?;
            }
            let last = self.last.as_ref().map(UnverifiedBundle::candidate);
            bundle.candidate().steps_from(last)?;
            if let Some(incoming) = incoming {
                incoming.verified.may_follow(last)?;
                // Nodes of the first release would keep their earlier rules. A published bundle
                // reaches them anyway, and refusing it here would only add to the stale nodes.
                if let Some(feature) = incoming.verified.new_feature()
                    && self.awaited.is_none()
                    && matches!(source, Source::Push(_) | Source::RescuePush(_))
                    && self.parts.keystore.is_format_1().await.map_err(anyhow::Error::from)?
                {
                    return Err(RulesError::NeedsUpgrade(feature));
                }
                self.needs_sync = true;
                match self.records.put_bundle(bundle).await {
                    Err(RulesError::Conflict) => continue,
                    recorded => recorded?,
                }
                self.last = Some(bundle.clone());
                self.activate(incoming, source).await?;
                // The bundle stands. What is left, such as recording lifted blocks, is retried.
                let _ = self.sync().await;
            }
            return Ok(self.active.as_deref().context("no bundle is active")?.into());
        }
        Err(RulesError::Conflict)
    }

    /// Serves a bundle that has been accepted before, if it verifies here.
    pub(super) async fn load_recorded(
        &mut self,
        bundle: &UnverifiedBundle,
    ) -> Result<(), RulesError> {
        match self.verify(bundle, || Ok(self.latest_trust())).await? {
            Some(incoming) => Ok(self.activate(incoming, Source::KeyStore).await?),
            None => Ok(()),
        }
    }

    /// Notes what the trust file now holds. Returns whether that is news.
    pub(super) fn offer_trust(&mut self, trust: Trust) -> bool {
        let waiting = (trust != *self.trust).then(|| Arc::new(trust));
        let is_news = waiting.is_some() && waiting != self.waiting_trust;
        self.waiting_trust = waiting;
        if is_news {
            self.taken = None;
            self.needs_sync = true;
        }
        is_news
    }

    /// Puts the waiting trust file into force, unless that would leave the node with no bundle.
    pub(super) async fn try_adopt_trust(&mut self) -> Result<()> {
        let Some(trust) = self.waiting_trust.clone() else { return Ok(()) };
        if let Some(active) = &self.active {
            trust.reverify(&active.verified).context(
                "it would leave this node with no valid bundle, as would a restart; \
                 mend the file, or publish a bundle that it verifies",
            )?;
        }
        let pending = self.parts.log.begin(trust_change(&trust)).await?;
        self.adopt_trust(trust);
        self.publish();
        pending.finish(&anyhow::Ok(())).await;
        Ok(())
    }

    /// Gives `None` for what is active already.
    async fn verify(
        &self,
        bundle: &UnverifiedBundle,
        trust: impl FnOnce() -> Result<Arc<Trust>>,
    ) -> Result<Option<Incoming>, RulesError> {
        let active = self.active.as_ref().map(|active| active.verified.bundle());
        if active == Some(bundle) {
            return Ok(None);
        }
        let trust = trust()?;
        let new_trust = (trust != self.trust).then(|| trust.clone());
        let (unverified, fleet) = (bundle.clone(), self.settings.name.clone());
        let verifying = tokio::task::spawn_blocking(move || {
            let verified = trust.verify(&unverified, Expected::policy(Some(&fleet)));
            verified.map(|verified| Incoming { verified, new_trust })
        });
        let incoming = verifying.await.map_err(anyhow::Error::from)??;
        // Any copy that verifies is better than an active one that no longer does.
        let is_stale = self.active.as_ref().is_some_and(|active| {
            active.has_outgrown(&incoming.verified)
                && incoming.new_trust.iter().all(|new| new.reverify(&active.verified).is_ok())
        });
        Ok((!is_stale).then_some(incoming))
    }

    fn admit_rescuer(&self, caller: &Peer, incoming: Option<&Incoming>) -> Result<(), RulesError> {
        let verified = &incoming.ok_or(NotPermitted)?.verified;
        let mut blocks = self.blocks.clone();
        blocks.lift(verified.manifest());
        let request = Request::parse(Operation::BundlePush.path()).ok_or(NotPermitted)?;
        let rules = self.rules_of(verified, &blocks);
        let is_allowed = rules.check(&caller.identity_under(&rules), &request).is_ok();
        if is_allowed { Ok(()) } else { Err(NotPermitted) }
    }

    async fn activate(
        &mut self,
        Incoming { verified, new_trust }: Incoming,
        source: Source<'_>,
    ) -> Result<()> {
        let mut blocks = self.blocks.clone();
        let lifted = blocks.lift(verified.manifest());
        let permitting = match source {
            Source::RescuePush(_) => Arc::new(self.rules_of(&verified, &blocks)),
            _ => self.parts.rules.load_full(),
        };
        let changes = (new_trust.as_deref().map(trust_change).into_iter())
            .chain([source.describe(Change::bundle(&verified), &permitting)])
            .chain(lifted.iter().map(|block| Change::new(Action::Unblock).with("block", block)));
        let mut pending = Vec::new();
        for change in Vec::from_iter(changes) {
            pending.push(self.parts.log.begin(change).await?);
        }

        if let Some(trust) = new_trust {
            self.adopt_trust(trust);
        }
        let active = Arc::new(Active::after(self.active.as_deref(), verified));
        (self.active, self.blocks) = (Some(active.clone()), blocks);
        self.health.loads += 1;
        self.publish();

        let (verified, [primary, secondary]) = (&active.verified, active.verified.attestations());
        let (digest, version) = (verified.digest(), verified.manifest().version);
        tracing::info!(
            "bundle {digest}, version {version}, is loaded, signed by {primary} and {secondary}"
        );
        active.rule_fault.iter().for_each(|fault| tracing::error!("{fault}"));
        for change in pending {
            change.finish(&anyhow::Ok(())).await;
        }
        Ok(())
    }

    fn adopt_trust(&mut self, trust: Arc<Trust>) {
        tracing::info!("the trust file is reloaded, with digest {}", trust.digest());
        (self.trust, self.waiting_trust) = (trust, None);
        self.health.trust_changes += 1;
        self.health.trust.clear();
    }
}

impl Source<'_> {
    fn describe(self, change: Change, rules: &Rules) -> Change {
        match self {
            Self::KeyStore => change.with("source", "key store"),
            Self::ArtifactStore => change.with("source", "artifact store"),
            Self::Push(caller) | Self::RescuePush(caller) => {
                change.by_holder(caller.identity_under(rules), caller.key).with("source", "push")
            }
        }
    }
}
