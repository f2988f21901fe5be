//! Blocking an identity, and working out which one is meant.

use std::collections::BTreeSet;

use kesbox_policy::{Identity, Operation, Quoted, Rules};

use super::exchange::Exchange;
use super::pass::{Pass, op};
use crate::failure::{Failure, Result};
use crate::status::Blocked;

/// As many digits as the audit log prints. Fewer could match someone else by a slip.
const SHORT_ID: usize = 12;
/// How many of the identities that share a name an error lists.
const LISTED: usize = 20;

impl Pass<'_, op::IdentityBlock> {
    /// Blocks the identity in the path. One that nothing names is most likely mistyped, and then
    /// success would leave the real one its access.
    pub async fn block(self, is_forced: bool) -> Result<Blocked> {
        let identity = self.named_identity().ok_or(Failure::InvalidName)?;
        self.block_chosen(|rules| {
            let is_named = rules.knows(&identity)
                || rules.blocks(&identity)
                || self.node().seen_clients.user_of(&identity).is_some();
            // Without a bundle, the refusal that helps is that there are no blocks at all.
            if is_named || is_forced || rules.bundle().is_none() {
                return Ok(identity);
            }
            Err(Failure::Mismatch(format!(
                "nothing is blocked: {identity} is not root and has no policy, nor has this node \
                 seen a client use it; check it, or block it all the same with --force"
            )))
        })
        .await
    }

    /// Blocks the one identity that has this label, or begins with these digits.
    pub async fn block_named(self, name: &str) -> Result<Blocked> {
        let peer = self.peer()?;
        self.block_chosen(|rules| {
            let (identity, caller) = (only_one_named(rules, name)?, peer.identity_under(rules));
            // Rules name identities by their hash, and another name must not get past them.
            let (block, hash) = (Operation::IdentityBlock, identity.to_string());
            rules.would_allow(&caller, block, &hash).map(|()| identity).map_err(|refusal| {
                self.exchange.decided_by(refusal.rule());
                Failure::Forbidden(format!("this identity may not call {}{hash}", block.path()))
            })
        })
        .await
    }

    async fn block_chosen(
        &self,
        choose: impl FnOnce(&Rules) -> Result<Identity>,
    ) -> Result<Blocked> {
        let (turn, by) = (self.turn().await?, self.peer()?.clone());
        let (rules, source) = (self.node().rules.load_full(), self.node().rule_source.clone());
        let identity = choose(&rules)?;
        let blocking = async move { source.block(identity, &by).await };
        let policy = rules.policy_of(&identity);
        let user = self.node().seen_clients.user_of(&identity);
        let user = user.and_then(|user| rules.issued_client(&user));
        Ok(Blocked {
            block: self.detach(turn.during(blocking)).await??,
            admin: rules.root() == Some(&identity),
            policy: policy.map(|policy| policy.name().to_owned()),
            label: policy.and_then(|policy| policy.label(&identity)).map(str::to_owned),
            key_of: user.map(|user| user.name.as_str().to_owned()),
        })
    }
}

impl Exchange<'_> {
    pub fn is_caller_blocked(&self) -> bool {
        let rules = self.gate.node.rules.load();
        self.caller.identity_under(&rules).is_some_and(|identity| rules.blocks(&identity))
    }
}

fn only_one_named(rules: &Rules, name: &str) -> Result<Identity> {
    let (name, digits) = (name.trim(), name.trim().to_ascii_lowercase());
    let mut found: BTreeSet<_> = rules.labels().remove(name).unwrap_or_default();
    if digits.len() >= SHORT_ID {
        found.extend(
            rules.identities().into_iter().filter(|id| id.to_string().starts_with(&digits)),
        );
    }
    let (name, count) = (Quoted(name), found.len());
    let why = match found.first() {
        Some(&only) if count == 1 => return Ok(only),
        Some(_) => {
            let listed = Vec::from_iter(found.iter().take(LISTED).map(Identity::to_string));
            format!(
                "{name} stands for {count} identities; block each by its hash: {}",
                listed.join(", ")
            )
        }
        None => format!(
            "{name} is neither the label of an identity in the active bundle, \
             nor its first {SHORT_ID} or more digits"
        ),
    };
    Err(Failure::Mismatch(format!("nothing is blocked: {why}")))
}
