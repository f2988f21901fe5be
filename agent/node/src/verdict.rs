//! Deciding a request afresh, when the lease or the rules that it arrived under no longer hold.

use std::sync::Arc;

use kesbox_keystore::Moment;
use kesbox_policy::{Identity, Rates, Request, Rules};

use crate::Node;
use crate::failure::{Failure, Result};
use crate::peer::Peer;
use crate::rules::Lapse;

/// What decided a request, for its audit record.
pub(crate) struct Grounds {
    pub rule: String,
    pub rules: Arc<Rules>,
    /// Who those rules took the caller for.
    pub identity: Option<Identity>,
}

impl Node {
    /// Decides under a lease that holds now, and whose documents are at least of `generation`.
    /// Only the routes that report the node's health need no lease.
    pub(crate) async fn judge(
        &self,
        peer: &Peer,
        request: &Request<'_>,
        generation: u64,
    ) -> (Result<Rates>, Grounds) {
        let lease = &self.rule_source.lease;
        let holds = lease.renewed().generation >= generation && Moment::now() < lease.end();
        let lapse = match holds || request.operation().reports_health() {
            true => None,
            false if !self.rules.load().are_valid() => Some(Lapse::Rules),
            false => self.rule_source.renew().await.err(),
        };
        let rules = self.rules.load_full();
        let identity = peer.identity_under(&rules);
        let (outcome, rule) = match (rules.check(&identity, request), lapse) {
            (Err(refusal), _) if !rules.are_valid() => {
                (Err(Failure::NoRules(None)), refusal.rule())
            }
            // Rules that are out of date may lack a new client, so only a block still stands.
            (_, Some(lapse)) if !rules.blocks(&identity) => (Err(lapse.into()), Rules::UNCONFIRMED),
            (Err(refusal), _) => (Err(Failure::Prohibited), refusal.rule()),
            (Ok(permit), _) => (Ok(permit.rates()), permit.rule()),
        };
        (outcome, Grounds { rule: rule.to_owned(), rules, identity: Some(identity) })
    }
}

impl From<Lapse> for Failure {
    fn from(lapse: Lapse) -> Self {
        match lapse {
            Lapse::Store(error) => Self::Lapsed(error),
            Lapse::Rules => Self::NoRules(None),
        }
    }
}
