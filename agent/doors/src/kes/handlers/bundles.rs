//! Pushed bundles.

use kesbox_node::gate::{Failure, Pass, RulesError, op};
use kesbox_policy::BundleError;

use crate::kes::call::Call;
use crate::kes::error::Result;
use crate::kes::reply;
use crate::kes::wire::ENDORSEMENT_HEADER;

pub(super) async fn push(pass: Pass<'_, op::BundlePush>, call: &mut Call<'_>) -> Result {
    let archive = read_archive(call).await.map_err(Failure::Rules)?;
    Ok(reply::json(&pass.push(archive).await?))
}

pub(super) async fn rescue(pass: Pass<'_, op::Rescue>, call: &mut Call<'_>) -> Result {
    let shown = call.head.headers.get(ENDORSEMENT_HEADER);
    let turn = pass.endorse(shown.and_then(|json| serde_json::from_slice(json.as_bytes()).ok()))?;
    let archive = read_archive(call).await.map_err(|why| Failure::NoRescue(why.into()))?;
    Ok(reply::json(&turn.push(archive).await?))
}

async fn read_archive(call: &mut Call<'_>) -> Result<Vec<u8>, RulesError> {
    Ok(call.read_body().await.map_err(|_| BundleError::TooLarge)?.into())
}
