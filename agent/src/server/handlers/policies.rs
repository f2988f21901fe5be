//! Read-only views of the rules in force.

use kesbox_policy::{Identity, Operation, Policy};

use super::Call;
use crate::server::error::{ApiError, Result};
use crate::server::reply;
use crate::wire::{Identities, IdentityInfo, Names, NoFields, PolicyInfo, RuleSet};

pub(super) fn describe_policy(call: &Call) -> Result {
    let policy = call.rules.policy(call.name("policy name")?).ok_or(ApiError::NO_POLICY)?;
    let shows_rules = call.permit.operation() == Operation::PolicyRead;
    let [allow, deny] = rule_sets(shows_rules.then_some(policy));
    let (created_at, created_by) = (call.node().started_at, admin(call));
    Ok(reply::json(&PolicyInfo { name: policy.name().into(), allow, deny, created_at, created_by }))
}

pub(super) fn list_policies(call: &Call) -> Result {
    let prefix = call.listing_prefix()?;
    let names = call.rules.policy_names().filter(|name| name.starts_with(prefix));
    let names = names.map(str::to_owned).collect();
    Ok(reply::json(&Names { names, continue_at: Some(String::new()) }))
}

pub(super) fn describe_identity(call: &Call) -> Result {
    call.name("identity")?;
    let identity = call.permit.argument_as_identity().ok_or(ApiError::NO_IDENTITY)?;
    Ok(reply::json(&identity_info(call, &identity)?))
}

pub(super) fn describe_caller(call: &Call) -> Result {
    let identity = call.permit.identity();
    let [allow, deny] = rule_sets(call.rules.policy_of(identity));
    let info = identity_info(call, identity)?;
    Ok(reply::json(&IdentityInfo { identity: Some(identity.to_string()), allow, deny, ..info }))
}

pub(super) fn list_identities(call: &Call) -> Result {
    let prefix = call.listing_prefix()?;
    let identities = call.rules.identities().into_iter().map(|identity| identity.to_string());
    let identities = identities.filter(|identity| identity.starts_with(prefix)).collect();
    Ok(reply::json(&Identities { identities, continue_at: String::new() }))
}

fn identity_info(call: &Call, identity: &Identity) -> Result<IdentityInfo> {
    let is_root = call.rules.root() == Some(identity);
    let policy = call.rules.policy_of(identity);
    if !is_root && policy.is_none() {
        return Err(ApiError::NO_IDENTITY);
    }
    Ok(IdentityInfo {
        identity: None,
        admin: is_root,
        policy: policy.map(|policy| policy.name().to_owned()),
        allow: RuleSet::new(),
        deny: RuleSet::new(),
        created_at: call.node().started_at,
        created_by: policy.map(|_| admin(call)),
    })
}

fn rule_sets(policy: Option<&Policy>) -> [RuleSet; 2] {
    let Some(source) = policy.map(Policy::source) else { return Default::default() };
    [&source.allow, &source.deny]
        .map(|rules| rules.iter().map(|rule| (rule.clone(), NoFields {})).collect())
}

fn admin(call: &Call) -> String {
    call.rules.root().map_or_else(|| "disabled".to_owned(), Identity::to_string)
}
