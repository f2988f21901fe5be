//! Pushing and downloading bundles, and blocking identities.

use anyhow::{Context, ensure};
use http::StatusCode;
use http::request::Parts;
use kesbox_policy::{BundleError, Identity, MAX_ARCHIVE_SIZE};
use tokio::sync::Semaphore;

use super::Call;
use crate::bundles::node::{NotSigned, Source};
use crate::server::error::{ApiError, Result};
use crate::server::node::Node;
use crate::server::reply;
use crate::server::transport::{Connection, RequestBody};
use crate::wire::ENDORSEMENT_HEADER;

/// Bounds the memory and time that callers whom no rule vouches for can take. Nobody waits for
/// a turn, since each waiting request would hold its headers.
static RESCUES: Semaphore = Semaphore::const_new(2);

pub(super) async fn push(call: &mut Call<'_>) -> Result {
    let archive = read_archive(call.body).await.map_err(rejection)?;
    let (governor, source) = (call.node().governor.clone(), Source::Push(*call.permit.identity()));
    let pushing = detached(call.node(), async move { governor.push(archive, source).await });
    Ok(reply::json(&pushing.await.map_err(rejection)?))
}

/// A push that the active rules refuse. It succeeds only if the doubly signed bundle itself permits
/// the caller, who otherwise learns nothing; the reason goes to the log.
pub(in crate::server) async fn rescue(
    connection: &Connection,
    caller: Identity,
    head: &Parts,
    body: &mut RequestBody,
) -> Result {
    let node = &connection.core.node;
    require_endorsement(connection, head).map_err(|why| ApiError::PROHIBITED.because(why))?;
    let turn = RESCUES.try_acquire().map_err(|_| {
        ApiError::new(StatusCode::TOO_MANY_REQUESTS, "other pushes are in progress; try again")
    })?;
    let attempt = async {
        let (governor, archive) = (node.governor.clone(), read_archive(body).await?);
        detached(node, async move {
            let _turn = turn;
            governor.push(archive, Source::RescuePush(caller)).await
        })
        .await
    };
    Ok(reply::json(&attempt.await.map_err(|error| ApiError::PROHIBITED.because(error))?))
}

pub(super) fn active(call: &Call) -> Result {
    let report = call.node().governor.report();
    let active = report.active().ok_or_else(|| rejection(NotSigned.into()))?;
    Ok(reply::typed("application/gzip", active.bundle().to_archive()))
}

pub(super) async fn block(call: &Call<'_>) -> Result {
    let invalid = || ApiError::bad_request("an identity is 64 lower-case hexadecimal digits");
    let identity = call.permit.argument_as_identity().ok_or_else(invalid)?;
    let (governor, by) = (call.node().governor.clone(), *call.permit.identity());
    let blocking = detached(call.node(), async move { governor.block(identity, by).await });
    Ok(reply::json(&blocking.await.map_err(rejection)?))
}

/// Strangers get no turn, or their slow bodies would keep out the one push that mends a lock-out.
fn require_endorsement(connection: &Connection, head: &Parts) -> anyhow::Result<()> {
    let report = connection.core.node.governor.report();
    ensure!(report.status().is_some(), NotSigned);
    let shown = (head.headers.get(ENDORSEMENT_HEADER))
        .and_then(|json| serde_json::from_slice(json.as_bytes()).ok())
        .context("no rule lets this identity push, and it shows no pair of signatures")?;
    // So checking signatures costs us little more than the handshakes do.
    ensure!(!connection.has_tried_rescue.replace(true), "a connection gets one such push");
    ensure!(report.trusts(&shown), "the trust file does not accept the signatures shown");
    Ok(())
}

async fn read_archive(body: &mut RequestBody) -> anyhow::Result<Vec<u8>> {
    Ok(body.read(MAX_ARCHIVE_SIZE as usize).await.ok_or(BundleError::TooLarge)?.into())
}

/// Runs a change to its end even if the client leaves.
async fn detached<T: Send + 'static>(
    node: &Node,
    change: impl Future<Output = anyhow::Result<T>> + Send + 'static,
) -> anyhow::Result<T> {
    node.control.spawn(change).await?
}

fn rejection(error: anyhow::Error) -> ApiError {
    // A damaged record has a bundle's error too, but beneath what was being done.
    let cause = error.chain().next();
    if cause.is_some_and(|cause| cause.is::<BundleError>() || cause.is::<NotSigned>()) {
        return ApiError::bad_request(error.to_string());
    }
    ApiError::new(StatusCode::BAD_GATEWAY, error.to_string()).because(error.root_cause())
}
