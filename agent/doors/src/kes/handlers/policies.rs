//! Views of the rules in force, and blocks.

use kesbox_node::gate::{Failure, Pass, ShowsRules, op};
use kesbox_policy::{Identity, Operation, Policy, Rules, listing_prefix};

use crate::kes::call::Call;
use crate::kes::error::{ApiError, Result};
use crate::kes::reply;
use crate::kes::wire::{
    BY_NAME, BlockRequest, Identities, IdentityInfo, Names, NoFields, PolicyInfo, RuleSet,
};

pub(super) fn describe_policy(pass: Pass<impl ShowsRules>, call: &Call) -> Result {
    let rules = pass.rules();
    let policy = rules.policy(pass.name()).ok_or(ApiError::NO_POLICY)?;
    let [allow, deny] = rule_sets((call.operation == Operation::PolicyRead).then_some(policy));
    let (created_at, created_by) = (pass.rules_date(), admin(&rules));
    Ok(reply::json(&PolicyInfo { name: policy.name().into(), allow, deny, created_at, created_by }))
}

pub(super) fn list_policies(pass: Pass<op::PolicyList>) -> Result {
    let (rules, prefix) = (pass.rules(), listing_prefix(pass.name()).ok_or(Failure::InvalidName)?);
    let names = rules.policy_names().filter(|name| name.starts_with(prefix));
    let mut names = names.map(str::to_owned).collect();
    rules.keep_listable(&pass.identity()?, Operation::PolicyList, pass.name(), &mut names);
    Ok(reply::json(&Names { names, continue_at: Some(String::new()) }))
}

pub(super) fn describe_identity(pass: Pass<op::IdentityDescribe>) -> Result {
    let identity = pass.named_identity().ok_or(ApiError::NO_IDENTITY)?;
    Ok(reply::json(&identity_info(&pass, &pass.rules(), &identity)?))
}

pub(super) fn describe_caller(pass: Pass<op::IdentitySelf>) -> Result {
    let (rules, identity) = (pass.rules(), pass.identity()?);
    let [allow, deny] = rule_sets(rules.policy_of(&identity));
    let info = identity_info(&pass, &rules, &identity)?;
    Ok(reply::json(&IdentityInfo { identity: Some(identity.to_string()), allow, deny, ..info }))
}

pub(super) fn list_identities(pass: Pass<op::IdentityList>) -> Result {
    let (rules, prefix) = (pass.rules(), listing_prefix(pass.name()).ok_or(Failure::InvalidName)?);
    let identities = rules.identities().into_iter().map(|identity| identity.to_string());
    let mut identities = identities.filter(|identity| identity.starts_with(prefix)).collect();
    rules.keep_listable(&pass.identity()?, Operation::IdentityList, pass.name(), &mut identities);
    Ok(reply::json(&Identities { identities, continue_at: String::new() }))
}

pub(super) async fn block(pass: Pass<'_, op::IdentityBlock>, call: &mut Call<'_>) -> Result {
    let body = call.read_optional_body().await?;
    let BlockRequest { name, force } =
        serde_json::from_slice(&body).map_err(|_| ApiError::BAD_BODY)?;
    Ok(reply::json(&match name {
        None => pass.block(force).await?,
        Some(name) if pass.name() == BY_NAME => pass.block_named(&name).await?,
        Some(_) => return Err(ApiError::BAD_BODY.into()),
    }))
}

fn identity_info(
    pass: &Pass<impl ShowsRules>,
    rules: &Rules,
    identity: &Identity,
) -> Result<IdentityInfo> {
    let is_root = rules.root() == Some(identity);
    let policy = rules.policy_of(identity);
    let blocked = pass.block_of(identity);
    if !is_root && policy.is_none() && blocked.is_none() {
        return Err(ApiError::NO_IDENTITY.into());
    }
    Ok(IdentityInfo {
        identity: None,
        admin: is_root,
        policy: policy.map(|policy| policy.name().to_owned()),
        allow: RuleSet::new(),
        deny: RuleSet::new(),
        created_at: pass.rules_date(),
        created_by: policy.map(|_| admin(rules)),
        label: policy.and_then(|policy| policy.label(identity)).map(str::to_owned),
        bundle_version: pass.bundle_version(),
        blocked,
    })
}

fn rule_sets(policy: Option<&Policy>) -> [RuleSet; 2] {
    let Some(source) = policy.map(Policy::source) else { return Default::default() };
    [&source.allow, &source.deny]
        .map(|rules| rules.iter().map(|rule| (rule.clone(), NoFields {})).collect())
}

fn admin(rules: &Rules) -> String {
    rules.root().map_or_else(|| "disabled".to_owned(), Identity::to_string)
}
