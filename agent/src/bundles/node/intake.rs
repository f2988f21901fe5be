//! How a bundle or a trust file comes into force. Each is in the audit log before it does.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use jiff::Timestamp;
use kesbox_policy::{
    Expected, Identity, KeyVersion, Operation, Request, Trust, UnverifiedBundle, VerifiedBundle,
};

use super::fleet::{ATTEMPTS, Fleet};
use super::records::is_conflict;
use crate::audit::{Action, Change};
use crate::wire::LoadedBundle;

/// Where a bundle came from.
#[derive(Clone, Copy)]
pub enum Source {
    KeyStore,
    ArtifactStore,
    /// From a caller whom the active rules allow to push.
    Push(Identity),
    /// From any other caller, whom the bundle itself must allow to push. Without this, a bundle
    /// that locked everyone out could be mended only through the artifact store.
    RescuePush(Identity),
}

#[derive(Debug, thiserror::Error)]
#[error("neither the active bundle nor the pushed one lets this identity push")]
struct NotPermitted;

/// The bundle in force.
pub(super) struct Active {
    pub verified: VerifiedBundle,
    pub loaded_at: Timestamp,
    /// The keys that this content has been served under since the start.
    signings: Vec<Signing>,
}

/// The signer and key version of each role.
type Signing = [(String, KeyVersion); 2];

/// A verified bundle that is not the active one.
struct Incoming {
    verified: VerifiedBundle,
    /// The waiting trust file, if that is what it verified under.
    new_trust: Option<Arc<Trust>>,
}

impl Fleet {
    /// Verifies a bundle, records it for the whole fleet, and serves it.
    pub(super) async fn accept(
        &mut self,
        bundle: &UnverifiedBundle,
        source: Source,
    ) -> Result<LoadedBundle> {
        for _ in 0..ATTEMPTS {
            // Until the record has been read, nothing says that this is not an older bundle.
            if self.needs_sync {
                self.sync().await?;
            }
            let incoming = self.verify(bundle).await?;
            if let Source::RescuePush(caller) = source {
                self.admit_rescuer(&caller, incoming.as_ref())?;
            }
            if let Some(last) = &self.last {
                bundle.candidate().succeeds(last.candidate())?;
            }
            if let Some(incoming) = incoming {
                self.needs_sync = true;
                match self.records.put_bundle(bundle).await {
                    Err(error) if is_conflict(&error) => continue,
                    recorded => recorded?,
                }
                self.last = Some(bundle.clone());
                self.activate(incoming, source).await?;
                // The bundle stands. What is left, such as recording lifted blocks, is retried.
                let _ = self.sync().await;
            }
            return self.active.as_deref().map(LoadedBundle::from).context("no bundle is active");
        }
        bail!("other nodes keep recording bundles at the same time; try again")
    }

    /// Serves a bundle that has been accepted before, if it verifies here.
    pub(super) async fn load_recorded(&mut self, bundle: &UnverifiedBundle) -> Result<()> {
        match self.verify(bundle).await? {
            Some(incoming) => self.activate(incoming, Source::KeyStore).await,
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
    pub(super) async fn settle_trust(&mut self) -> Result<()> {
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
    async fn verify(&self, bundle: &UnverifiedBundle) -> Result<Option<Incoming>> {
        let active = self.active.as_ref().map(|active| active.verified.bundle());
        if active == Some(bundle) {
            return Ok(None);
        }
        let (trust, waiting) = (self.trust.clone(), self.waiting_trust.clone());
        let (unverified, fleet) = (bundle.clone(), self.settings.name.clone());
        let verifying = tokio::task::spawn_blocking(move || {
            let verify = |trust: &Trust| trust.verify(&unverified, Expected::policy(Some(&fleet)));
            match waiting.as_deref().map(verify) {
                Some(Ok(verified)) => Ok(Incoming { verified, new_trust: waiting }),
                _ => verify(&trust).map(|verified| Incoming { verified, new_trust: None }),
            }
        });
        let incoming = verifying.await??;
        let is_stale = incoming.new_trust.is_none()
            && self.active.as_ref().is_some_and(|active| active.has_outgrown(&incoming.verified));
        Ok((!is_stale).then_some(incoming))
    }

    fn admit_rescuer(&self, caller: &Identity, incoming: Option<&Incoming>) -> Result<()> {
        let verified = &incoming.ok_or(NotPermitted)?.verified;
        let mut blocks = self.blocks.clone();
        blocks.lift(verified.manifest());
        let request = Request::parse(Operation::BundlePush.path()).ok_or(NotPermitted)?;
        let is_allowed = self.rules_of(verified, &blocks).check(caller, &request).is_ok();
        if is_allowed { Ok(()) } else { Err(NotPermitted.into()) }
    }

    async fn activate(
        &mut self,
        Incoming { verified, new_trust }: Incoming,
        source: Source,
    ) -> Result<()> {
        let mut blocks = self.blocks.clone();
        let lifted = blocks.lift(verified.manifest());
        let changes = (new_trust.as_deref().map(trust_change).into_iter())
            .chain([source.describe(Change::bundle(&verified))])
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
        // Any other source has just been recorded, over the revision that was last read.
        self.is_confirmed |= !matches!(source, Source::KeyStore);
        self.health.loads += 1;
        self.publish();

        let (verified, [primary, secondary]) = (&active.verified, active.verified.attestations());
        let (digest, version) = (verified.digest(), verified.manifest().version);
        tracing::info!(
            "bundle {digest}, version {version}, is loaded, signed by {primary} and {secondary}"
        );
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

pub(super) fn trust_change(trust: &Trust) -> Change {
    Change::new(Action::Trust).with("digest", trust.digest()).with("trust", trust.file())
}

impl Active {
    fn after(earlier: Option<&Self>, verified: VerifiedBundle) -> Self {
        let earlier = earlier.filter(|earlier| earlier.verified.digest() == verified.digest());
        let mut signings = earlier.map(|earlier| earlier.signings.clone()).unwrap_or_default();
        signings.push(keys_of(&verified));
        Self { verified, loaded_at: Timestamp::now(), signings }
    }

    /// Whether this is the active content under keys that it has had before, or under a signer's
    /// earlier key. Taking it would make that key needed again, and would let whoever can write to
    /// the artifact store fill the audit log by switching between copies.
    fn has_outgrown(&self, other: &VerifiedBundle) -> bool {
        let (ours, theirs) = (keys_of(&self.verified), keys_of(other));
        let has_earlier_key =
            theirs.iter().zip(&ours).any(|(new, old)| new.0 == old.0 && new.1 < old.1);
        other.digest() == self.verified.digest()
            && (has_earlier_key || self.signings.contains(&theirs))
    }
}

fn keys_of(verified: &VerifiedBundle) -> Signing {
    let signatures = verified.attestations().each_ref().map(|attested| &attested.signature);
    signatures.map(|signature| (signature.signer.clone(), signature.key_version))
}

impl Source {
    fn describe(self, change: Change) -> Change {
        match self {
            Self::KeyStore => change.with("source", "key store"),
            Self::ArtifactStore => change.with("source", "artifact store"),
            Self::Push(caller) | Self::RescuePush(caller) => {
                change.by(caller).with("source", "push")
            }
        }
    }
}
