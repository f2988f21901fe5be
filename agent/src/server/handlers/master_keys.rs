//! Creating, describing, rotating and removing master keys.

use std::collections::BTreeSet;

use http::StatusCode;
use http::header::ACCEPT;
use jiff::Timestamp;
use kesbox_keystore::crypto::{Cipher, HmacKey, MasterKey};
use kesbox_keystore::kes_file::KesKey;
use kesbox_keystore::{KeyError, KeyInfo, Keystore, VersionInfo};
use serde_json::json;
use zeroize::Zeroizing;

use super::Call;
use crate::audit::{Action, Change};
use crate::console::AUDIT_TARGET;
use crate::server::error::{ApiError, Result, excerpt};
use crate::server::fields::{self, Binary};
use crate::server::reply;
use crate::wire::{self, NDJSON, VersionChoice, VersionState};

/// The most of a JSON reply that KES's SDK reads.
const SDK_REPLY_LIMIT: usize = 1 << 20;
/// How KES dates a key that has no date.
const UNDATED: Timestamp = Timestamp::constant(-62_135_596_800, 0);

pub(super) async fn create(call: &Call<'_>) -> Result {
    let change = Change::new(Action::KeyCreate);
    apply(call, change, "create", async |keys, name, by| keys.create(&name, Some(by)).await)
        .await?;
    Ok(reply::empty())
}

pub(super) async fn import(call: &mut Call<'_>) -> Result {
    call.key_name()?;
    let invalid = || ApiError::bad_request("invalid import key request body");
    let body = call.read_body().await.map_err(|_| invalid())?;
    let [Binary(bytes)] = fields::object(&body, ["key"]).ok_or_else(invalid)?;
    let bytes = Zeroizing::new(bytes);
    let [label]: [String; 1] = fields::object(&body, ["cipher"]).ok_or_else(invalid)?;

    let unacceptable = |message| ApiError::new(StatusCode::NOT_ACCEPTABLE, message);
    let cipher = Cipher::from_label(&label)
        .filter(|cipher| *cipher != Cipher::Untyped)
        .ok_or_else(|| unacceptable(format!("algorithm '{}' is not supported", excerpt(&label))))?;
    let bytes = <&[u8; 32]>::try_from(bytes.as_slice())
        .map_err(|_| unacceptable(format!("invalid key size for '{label}'")))?;
    let master = MasterKey::from_bytes(cipher, bytes);
    apply(call, Change::new(Action::KeyImport), "create", async |keys, name, by| {
        let (hmac, created_at) = (Some(HmacKey::generate()), Some(Timestamp::now()));
        keys.import(&name, KesKey { master, hmac, created_at, created_by: Some(by) }).await
    })
    .await?;
    Ok(reply::empty())
}

pub(super) async fn delete(call: &Call<'_>) -> Result {
    let change = Change::new(Action::KeyDelete);
    apply(call, change, "delete", async |keys, name, by| keys.delete(&name, Some(by)).await)
        .await?;
    Ok(reply::empty())
}

pub(super) async fn rotate(call: &Call<'_>) -> Result {
    let change = Change::new(Action::KeyRotate);
    let rotate = async |keys: Keystore, name: String, by| keys.rotate(&name, Some(by)).await;
    described(call, apply(call, change, "rotate", rotate).await?)
}

pub(super) async fn restore(call: &mut Call<'_>) -> Result {
    let ids = chosen_versions(call).await?;
    let change = Change::new(Action::KeyRestore).with("versions", &ids);
    let info = apply(call, change, "restore", async move |keys, name, _| {
        keys.restore(&name, |version| ids.is_empty() || ids.contains(&version.id.to_string())).await
    });
    described(call, info.await?)
}

pub(super) async fn purge(call: &mut Call<'_>) -> Result {
    let ids = chosen_versions(call).await?;
    if ids.is_empty() {
        return Err(ApiError::bad_request("a purge must name the versions to destroy"));
    }
    if let Some(id) = ids.iter().find(|id| !call.rules.may_purge(id)) {
        let message = format!("the active bundle does not name version {id} for purging");
        return Err(ApiError::new(StatusCode::FORBIDDEN, message));
    }
    let change = Change::new(Action::KeyPurge).with("versions", &ids);
    let purged = apply(call, change, "purge", async move |keys, name, _| {
        keys.purge(&name, |version| ids.contains(&version.id.to_string())).await
    });
    listed_versions(call, purged.await?)
}

pub(super) async fn describe(call: &Call<'_>) -> Result {
    let info = call.node().keystore.describe(call.key_name()?).await;
    described(call, info.map_err(ApiError::reading_key)?)
}

pub(super) async fn versions(call: &Call<'_>) -> Result {
    let versions = call.node().keystore.versions(call.key_name()?).await;
    listed_versions(call, versions.map_err(ApiError::reading_key)?)
}

pub(super) async fn list(call: &Call<'_>) -> Result {
    let names = call.node().keystore.list(call.listing_prefix()?).await;
    let names = names.map_err(|error| ApiError::of_key(error, "failed to list keys"))?;
    let listing = wire::Names { names, continue_at: None };
    let whole = reply::json_line(&listing);
    // The SDK, which sends no `Accept`, reads a listing of any length only line by line.
    let accept = call.head.headers.get(ACCEPT);
    if whole.len() <= SDK_REPLY_LIMIT || accept.is_some_and(|accept| accept != NDJSON) {
        return Ok(reply::typed(reply::JSON, whole));
    }
    let lines = listing.names.iter().flat_map(|name| reply::json_line(&json!({"name": name})));
    Ok(reply::typed(NDJSON, lines.collect::<Vec<u8>>()))
}

/// Logs a change durably, then makes it. It runs to its end even if the client leaves.
async fn apply<T: Send + 'static, F>(
    call: &Call<'_>,
    change: Change,
    verb: &'static str,
    operation: impl FnOnce(Keystore, String, String) -> F,
) -> Result<T>
where
    F: Future<Output = Result<T, KeyError>> + Send + 'static,
{
    let (node, name, identity) = (call.node(), call.key_name()?, *call.permit.identity());
    let (change, started) = (change.by(identity).key(name), std::time::Instant::now());
    let operation = operation(node.keystore.clone(), name.to_owned(), identity.to_string());
    let log = node.audit.changes().clone();
    let outcome = node.control.spawn(async move { log.apply(change, operation).await }).await;
    let outcome = outcome.map_err(|error| ApiError::UNAUDITED.because(error))?;
    let value = outcome
        .map_err(|error| ApiError::UNAUDITED.because(error))?
        .map_err(|error| ApiError::of_key(error, format!("failed to {verb} key")))?;
    tracing::info!(
        target: AUDIT_TARGET,
        {
            req.method = call.head.method.as_str(),
            req.path = call.head.uri.path(),
            req.ip = %call.connection.address,
            req.identity = %identity,
            res.code = 200,
            res.time = ?started.elapsed(),
        },
        "secret key '{name}' {verb}d"
    );
    Ok(value)
}

/// The IDs in the body, if each is a deleted version of this key: a typing error changes nothing.
async fn chosen_versions(call: &mut Call<'_>) -> Result<BTreeSet<String>> {
    let name = call.key_name()?;
    let body = call.read_optional_body().await?;
    let choice: VersionChoice = serde_json::from_slice(&body).map_err(|_| ApiError::BAD_BODY)?;
    let versions = call.node().keystore.versions(name).await.map_err(ApiError::reading_key)?;
    let deleted = versions.iter().filter(|version| version.deleted.is_some());
    let deleted: BTreeSet<_> = deleted.map(|version| version.id.to_string()).collect();
    let chosen: BTreeSet<_> = choice.versions.iter().map(|id| id.to_ascii_lowercase()).collect();
    if let Some(id) = chosen.difference(&deleted).next() {
        let message = format!("key '{name}' has no deleted version '{}'", excerpt(id));
        return Err(ApiError::new(StatusCode::CONFLICT, message));
    }
    Ok(chosen)
}

fn described(call: &Call, info: KeyInfo) -> Result {
    Ok(reply::json(&wire::KeyInfo {
        name: call.key_name()?.to_owned(),
        algorithm: info.cipher.name().to_owned(),
        created_at: info.created_at.unwrap_or(UNDATED),
        created_by: info.created_by.unwrap_or_default(),
    }))
}

fn listed_versions(call: &Call, versions: Vec<VersionInfo>) -> Result {
    let versions = versions.into_iter().map(|version| wire::KeyVersion {
        id: version.id.to_string(),
        state: match (&version.deleted, version.current) {
            (Some(_), _) => VersionState::Deleted,
            (None, true) => VersionState::Current,
            (None, false) => VersionState::Previous,
        },
        algorithm: version.cipher.name().to_owned(),
        created_at: version.created_at.unwrap_or(UNDATED),
        created_by: version.created_by.unwrap_or_default(),
        deleted_at: version.deleted.map(|deletion| deletion.at),
    });
    let name = call.key_name()?.to_owned();
    Ok(reply::json(&wire::KeyVersions { name, versions: versions.collect() }))
}
