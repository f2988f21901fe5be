//! Pushing bundles. Pushes and blocks do not queue behind changes to keys.

use anyhow::anyhow;
use kesbox_policy::{Endorsement, Rate};
use tokio::sync::{Semaphore, SemaphorePermit};

use super::pass::{Pass, op};
use crate::failure::{Failure, Result};
use crate::rules::{RulesError, Source};
use crate::shares::{Lane, Turn};
use crate::status::LoadedBundle;

/// Bounds the memory and time that callers whom no rule vouches for can take. Nobody waits for
/// a turn, since each waiting request would hold its headers.
static RESCUES: Semaphore = Semaphore::const_new(2);

/// Leave to send a bundle that is to permit its own push.
pub struct RescueTurn<'a>(Pass<'a, op::Rescue>, SemaphorePermit<'static>);

impl Pass<'_, op::BundlePush> {
    pub async fn push(self, archive: Vec<u8>) -> Result<LoadedBundle> {
        let (rules, peer) = (self.node().rule_source.clone(), self.peer()?.clone());
        let pushing = async move { rules.push(archive, Source::Push(&peer)).await };
        Ok(self.detach(self.turn().await?.during(pushing)).await??)
    }
}

impl<'a> Pass<'a, op::Rescue> {
    /// Asks for a trusted pair of signatures before any body is read. Otherwise strangers' slow
    /// bodies would keep out the one push that mends a lock-out.
    pub fn endorse(self, shown: Option<Endorsement>) -> Result<RescueTurn<'a>> {
        let refuse = |why: &'static str| Err(Failure::NoRescue(anyhow!(why)));
        let report = self.node().rule_source.report();
        if report.status().is_none() {
            return Err(Failure::NoRescue(RulesError::NotSigned.into()));
        }
        let Some(shown) = shown else {
            return refuse("no rule lets this identity push, and it shows no pair of signatures");
        };
        // Checking two signatures costs about what a handshake does, so with one check for each
        // connection a stranger gains no cheaper way to load the node.
        if self.exchange.caller.has_tried_rescue.replace(true) {
            return refuse("a connection gets one such push");
        }
        if !report.trusts(&shown) {
            return refuse("the trust file does not accept the signatures shown");
        }
        let busy = |_| Failure::Busy("other pushes are in progress; try again");
        Ok(RescueTurn(self, RESCUES.try_acquire().map_err(busy)?))
    }
}

impl RescueTurn<'_> {
    /// Succeeds only if the doubly signed bundle itself permits the caller, who otherwise learns
    /// nothing.
    pub async fn push(self, archive: Vec<u8>) -> Result<LoadedBundle> {
        let Self(pass, turn) = self;
        let (rules, peer) = (pass.node().rule_source.clone(), pass.peer()?.clone());
        let pushing = async move {
            let _turn = turn;
            rules.push(archive, Source::RescuePush(&peer)).await
        };
        let loaded = pass.detach(pushing).await?.map_err(|why| Failure::NoRescue(why.into()))?;
        pass.exchange.decided_by("the pushed bundle");
        Ok(loaded)
    }
}

impl<Op> Pass<'_, Op> {
    pub(super) async fn turn(&self) -> Result<Turn> {
        let (shares, identity) = (&self.node().shares, self.identity()?);
        let turn = shares.turn(identity, Lane::Rules).await?;
        let rate = self.exchange.confirm().await?.changes.unwrap_or(Rate::OF_CHANGES);
        shares.spend(identity, Lane::Rules, rate).map(|()| turn)
    }
}
