//! Each operation's request and reply, in KES's JSON.

mod bundles;
mod data_keys;
mod logs;
mod master_keys;
mod policies;
mod service;

use kesbox_node::gate::{Allowed, Exchange};

use kesbox_node::routes::route;

use super::call::Call;
use super::error::Result;
use super::{metrics, openapi, reply};

pub(super) async fn handle(exchange: &Exchange<'_>, call: &mut Call<'_>) -> Result {
    use Allowed::*;
    // All that wait are boxed but the busiest, so that this future stays small.
    let allowed = exchange.allow().await?;
    if call.must_prepare() {
        Box::pin(prepare(exchange, call)).await?;
    }
    let mut response = match allowed {
        KeyGenerate(pass) => data_keys::generate(pass, call).await,
        KeyDecrypt(pass) => data_keys::decrypt(pass, call).await,
        KeyEncrypt(pass) => data_keys::encrypt(pass, call).await,
        KeyHmac(pass) => data_keys::hmac(pass, call).await,
        KeyRewrap(pass) => Box::pin(data_keys::rewrap(pass, call)).await,
        KeyBulkGenerate(pass) => Box::pin(data_keys::generate_each(pass, call)).await,
        KeyBulkDecrypt(pass) => Box::pin(data_keys::decrypt_each(pass, call)).await,
        KeyCreate(pass) => Ok(Box::pin(pass.create()).await.map(|()| reply::empty())?),
        KeyDelete(pass) => Ok(Box::pin(pass.delete()).await.map(|()| reply::empty())?),
        KeyImport(pass) => Box::pin(master_keys::import(pass, call)).await,
        KeyDescribe(pass) => Box::pin(master_keys::describe(pass, call)).await,
        KeyRotate(pass) => master_keys::described(pass.name(), Box::pin(pass.rotate()).await?),
        KeyRotateHmac(pass) => master_keys::described(pass.name(), Box::pin(pass.rotate()).await?),
        KeyVersions(pass) => master_keys::versions(pass.name(), Box::pin(pass.versions()).await?),
        KeyList(pass) => Box::pin(master_keys::list(pass.list(), call)).await,
        KeyListDeleted(pass) => Box::pin(master_keys::list(pass.list(), call)).await,
        KeyRetire(pass) => Box::pin(master_keys::retire(pass, call)).await,
        KeyRestore(pass) => Box::pin(master_keys::restore(pass, call)).await,
        KeyPurge(pass) => Box::pin(master_keys::purge(pass, call)).await,
        PolicyDescribe(pass) => policies::describe_policy(pass, call),
        PolicyRead(pass) => policies::describe_policy(pass, call),
        PolicyList(pass) => policies::list_policies(pass),
        IdentityDescribe(pass) => policies::describe_identity(pass),
        IdentitySelf(pass) => policies::describe_caller(pass),
        IdentityList(pass) => policies::list_identities(pass),
        IdentityBlock(pass) => Box::pin(policies::block(pass, call)).await,
        BundlePush(pass) => Box::pin(bundles::push(pass, call)).await,
        Rescue(pass) => Box::pin(bundles::rescue(pass, call)).await,
        BundleActive(pass) => Ok(reply::typed("application/gzip", pass.archive()?)),
        AuditLog(pass) => Ok(logs::reply(call, pass.follow()?)),
        ErrorLog(pass) => Ok(logs::console(call, pass.follow()?)),
        Version(_) => Ok(service::version()),
        Api(pass) => Ok(service::api(&pass.settings())),
        Ready(pass) => Box::pin(service::ready(pass)).await,
        Status(pass) => Ok(Box::pin(service::status(pass)).await),
        NodeStatus(pass) => Ok(Box::pin(service::node_status(pass)).await),
        Metrics(pass) => Ok(metrics::for_kes(&pass.vitals())),
        NodeMetrics(pass) => Ok(metrics::in_full(&pass.vitals())),
        OpenApi(_) => Ok(reply::json(&openapi::document())),
    }?;
    if let Some(version) = exchange.key_version() {
        reply::name_version(&mut response, version);
    }
    if let opened @ [_, ..] = &*exchange.opened_versions() {
        reply::name_opened_versions(&mut response, opened);
    }
    Ok(response)
}

/// The wait may outlast the rules that allowed the request. A probe needs no rule.
async fn prepare(exchange: &Exchange<'_>, call: &mut Call<'_>) -> Result<()> {
    call.prepare().await;
    if !route(call.operation).may_be_open {
        exchange.confirm().await?;
    }
    Ok(())
}
