//! The routes about master keys.

use http::StatusCode;
use http::header::ACCEPT;
use jiff::Timestamp;
use kesbox_base::inert::excerpt;
use kesbox_node::gate::{Cipher, Described, Failure, Pass, UsedVersion, op};
use serde_json::json;
use zeroize::Zeroizing;

use crate::kes::call::Call;
use crate::kes::error::{ApiError, Result};
use crate::kes::fields::{self, Binary};
use crate::kes::reply;
use crate::kes::wire::{self, NDJSON, VersionChoice, VersionState};

/// The most of a JSON reply that KES's SDK reads.
const SDK_REPLY_LIMIT: usize = 1 << 20;
/// How KES dates a key that has no date.
const UNDATED: Timestamp = Timestamp::constant(-62_135_596_800, 0);

pub(super) async fn import(pass: Pass<'_, op::KeyImport>, call: &mut Call<'_>) -> Result {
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
    pass.import(cipher, bytes).await?;
    Ok(reply::empty())
}

pub(super) async fn restore(pass: Pass<'_, op::KeyRestore>, call: &mut Call<'_>) -> Result {
    described(pass.name(), pass.restore(&chosen_versions(call).await?).await?)
}

pub(super) async fn retire(pass: Pass<'_, op::KeyRetire>, call: &mut Call<'_>) -> Result {
    versions(pass.name(), pass.retire(&chosen_versions(call).await?).await?)
}

pub(super) async fn describe(pass: Pass<'_, op::KeyDescribe>, call: &Call<'_>) -> Result {
    let (name, found) = (pass.name(), pass.describe().await?);
    match call.head.headers.contains_key(wire::DETAILS_HEADER) {
        true => described(name, found),
        false => Ok(reply::json(&as_in_kes(name, &found))),
    }
}

pub(super) async fn purge(pass: Pass<'_, op::KeyPurge>, call: &mut Call<'_>) -> Result {
    versions(pass.name(), pass.purge(&chosen_versions(call).await?).await?)
}

pub(super) async fn list(
    names: impl Future<Output = Result<Vec<String>, Failure>>,
    call: &Call<'_>,
) -> Result {
    let _turn = call.connection.core.admission.listings.acquire().await;
    let listing = wire::Names { names: names.await?, continue_at: None };
    let whole = reply::json_line(&listing);
    // The SDK, which sends no `Accept`, reads a listing of any length only line by line.
    let accept = call.head.headers.get(ACCEPT);
    if whole.len() <= SDK_REPLY_LIMIT || accept.is_some_and(|accept| accept != NDJSON) {
        return Ok(reply::typed(reply::JSON, whole));
    }
    let lines = listing.names.iter().flat_map(|name| reply::json_line(&json!({"name": name})));
    Ok(reply::typed(NDJSON, lines.collect::<Vec<u8>>()))
}

async fn chosen_versions(call: &mut Call<'_>) -> Result<Vec<String>> {
    let body = call.read_optional_body().await?;
    let choice: VersionChoice = serde_json::from_slice(&body).map_err(|_| ApiError::BAD_BODY)?;
    Ok(choice.versions)
}

pub(super) fn described(name: &str, found: Described) -> Result {
    let plain = as_in_kes(name, &found);
    let current = found.key.current;
    Ok(reply::json(&wire::KeyInfo {
        version: Some(current.number),
        version_created_at: Some(current.created_at.unwrap_or(UNDATED)),
        version_created_by: current.created_by,
        protected: found.is_protected,
        ..plain
    }))
}

fn as_in_kes(name: &str, Described { key, .. }: &Described) -> wire::KeyInfo {
    wire::KeyInfo {
        name: name.to_owned(),
        algorithm: key.cipher.name().to_owned(),
        created_at: key.created_at.unwrap_or(UNDATED),
        created_by: key.created_by.clone().unwrap_or_default(),
        version: None,
        version_created_at: None,
        version_created_by: None,
        protected: false,
    }
}

pub(super) fn versions(name: &str, versions: Vec<UsedVersion>) -> Result {
    let versions =
        versions.into_iter().map(|UsedVersion { info: version, last_use }| wire::KeyVersion {
            number: version.number,
            id: version.id.to_string(),
            state: match (&version.deleted, version.current) {
                (Some(_), _) => VersionState::Deleted,
                (None, true) => VersionState::Current,
                (None, false) => VersionState::Previous,
            },
            algorithm: version.cipher.name().to_owned(),
            created_at: version.created_at.unwrap_or(UNDATED),
            created_by: version.created_by.unwrap_or_default(),
            last_used_at: last_use,
            deletion: version.deleted.as_ref().map(|deletion| deletion.id().to_string()),
            deleted_at: version.deleted.map(|deletion| deletion.at),
        });
    Ok(reply::json(&wire::KeyVersions { name: name.to_owned(), versions: versions.collect() }))
}
