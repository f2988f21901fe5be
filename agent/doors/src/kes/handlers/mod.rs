//! Each operation's request and reply, in KES's JSON.

mod bundles;
mod data_keys;
mod logs;
mod master_keys;
mod policies;
mod service;

use kesbox_node::gate::{Allowed, Exchange, aside};
use kesbox_node::routes::route;

use super::call::Call;
use super::error::Result;
use super::{metrics, openapi, reply};

pub(super) async fn handle(exchange: &Exchange<'_>, call: &mut Call<'_>) -> Result {
    use Allowed::*;
    let allowed = exchange.allow().await?;
    if call.must_prepare() {
        aside(|| prepare(exchange, call)).await?;
    }
    let json = match allowed {
        KeyGenerate(pass) => data_keys::generate(pass, call).await,
        KeyDecrypt(pass) => data_keys::decrypt(pass, call).await,
        KeyEncrypt(pass) => data_keys::encrypt(pass, call).await,
        KeyHmac(pass) => data_keys::hmac(pass, call).await,
        seldom => return aside(|| handle_seldom(exchange, seldom, call)).await,
    }?;
    Ok(reply::of_version(json, exchange.key_version()))
}

async fn handle_seldom(
    exchange: &Exchange<'_>,
    allowed: Allowed<'_>,
    call: &mut Call<'_>,
) -> Result {
    let mut response = answer_seldom(allowed, call).await?;
    if let Some(version) = exchange.key_version() {
        reply::name_version(&mut response, version);
    }
    if let opened @ [_, ..] = &*exchange.opened_versions() {
        reply::name_opened_versions(&mut response, opened);
    }
    Ok(response)
}

async fn answer_seldom(allowed: Allowed<'_>, call: &mut Call<'_>) -> Result {
    use Allowed::*;
    match allowed {
        KeyGenerate(_) | KeyDecrypt(_) | KeyEncrypt(_) | KeyHmac(_) => {
            unreachable!("they are busy")
        }
        KeyRewrap(pass) => data_keys::rewrap(pass, call).await,
        KeyBulkGenerate(pass) => data_keys::generate_each(pass, call).await,
        KeyBulkDecrypt(pass) => data_keys::decrypt_each(pass, call).await,
        KeyCreate(pass) => Ok(pass.create().await.map(|()| reply::empty())?),
        KeyDelete(pass) => Ok(pass.delete().await.map(|()| reply::empty())?),
        KeyImport(pass) => master_keys::import(pass, call).await,
        KeyDescribe(pass) => master_keys::describe(pass, call).await,
        KeyRotate(pass) => master_keys::described(pass.name(), pass.rotate().await?),
        KeyRotateHmac(pass) => master_keys::described(pass.name(), pass.rotate().await?),
        KeyVersions(pass) => master_keys::versions(pass.name(), pass.versions().await?),
        KeyList(pass) => master_keys::list(pass.list(), call).await,
        KeyListDeleted(pass) => master_keys::list(pass.list(), call).await,
        KeyRetire(pass) => master_keys::retire(pass, call).await,
        KeyRestore(pass) => master_keys::restore(pass, call).await,
        KeyPurge(pass) => master_keys::purge(pass, call).await,
        PolicyDescribe(pass) => policies::describe_policy(pass, call),
        PolicyRead(pass) => policies::describe_policy(pass, call),
        PolicyList(pass) => policies::list_policies(pass),
        IdentityDescribe(pass) => policies::describe_identity(pass),
        IdentitySelf(pass) => policies::describe_caller(pass),
        IdentityList(pass) => policies::list_identities(pass),
        IdentityBlock(pass) => policies::block(pass, call).await,
        BundlePush(pass) => bundles::push(pass, call).await,
        Rescue(pass) => bundles::rescue(pass, call).await,
        BundleActive(pass) => Ok(reply::typed("application/gzip", pass.archive()?)),
        AuditLog(pass) => Ok(logs::reply(call, pass.follow()?)),
        ErrorLog(pass) => Ok(logs::console(call, pass.follow()?)),
        Version(_) => Ok(service::version()),
        Api(pass) => Ok(service::api(&pass.settings())),
        Ready(pass) => service::ready(pass, call).await,
        Status(pass) => Ok(service::status(pass).await),
        NodeStatus(pass) => Ok(service::node_status(pass).await),
        Metrics(pass) => Ok(metrics::for_kes(&pass.vitals())),
        NodeMetrics(pass) => Ok(metrics::in_full(&pass.vitals())),
        OpenApi(_) => Ok(reply::json(&openapi::document())),
    }
}

/// The wait may outlast the rules that allowed the request. A probe needs no rule.
async fn prepare(exchange: &Exchange<'_>, call: &mut Call<'_>) -> Result<()> {
    call.prepare().await;
    if !route(call.operation).may_be_open {
        exchange.confirm().await?;
    }
    Ok(())
}
