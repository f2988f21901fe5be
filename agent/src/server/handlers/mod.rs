//! What each route does, once the policy has allowed it.

pub(super) mod bundles;
mod data_keys;
mod logs;
mod master_keys;
mod node_status;
mod policies;
mod service;

use std::future::poll_fn;
use std::task::Poll;

use bytes::Bytes;
use futures_util::FutureExt;
use http::request::Parts;
use kesbox_policy::{Operation, Permit, Rules, is_valid_name, listing_prefix};
use tokio::time::{Instant, timeout_at};

use super::error::{ApiError, Result, excerpt};
use super::node::Node;
use super::transport::{Connection, RequestBody};
use super::{metrics, openapi, reply};
use crate::routes::route;

/// An authorised request. Handlers learn the key's name from the permit and from nowhere else.
pub(super) struct Call<'a> {
    pub(super) connection: &'a Connection,
    pub(super) head: &'a Parts,
    pub(super) rules: &'a Rules,
    pub(super) permit: Permit<'a>,
    pub(super) body: &'a mut RequestBody,
}

pub(super) async fn handle(call: &mut Call<'_>) -> Result {
    use Operation::*;
    match call.permit.operation() {
        KeyGenerate | KeyDecrypt | KeyEncrypt | KeyHmac | KeyRewrap | KeyBulkGenerate
        | KeyBulkDecrypt => data_keys::handle(call).await,
        // Boxed, so that the busy routes' futures stay small.
        _ => Box::pin(administer(call)).await,
    }
}

async fn administer(call: &mut Call<'_>) -> Result {
    use Operation::*;
    match call.permit.operation() {
        KeyCreate => master_keys::create(call).await,
        KeyImport => master_keys::import(call).await,
        KeyDescribe => master_keys::describe(call).await,
        KeyList => master_keys::list(call).await,
        KeyDelete => master_keys::delete(call).await,
        KeyRotate => master_keys::rotate(call).await,
        KeyRestore => master_keys::restore(call).await,
        KeyPurge => master_keys::purge(call).await,
        KeyVersions => master_keys::versions(call).await,
        PolicyDescribe | PolicyRead => policies::describe_policy(call),
        PolicyList => policies::list_policies(call),
        IdentityDescribe => policies::describe_identity(call),
        IdentitySelf => policies::describe_caller(call),
        IdentityList => policies::list_identities(call),
        IdentityBlock => bundles::block(call).await,
        BundlePush => bundles::push(call).await,
        BundleActive => bundles::active(call),
        AuditLog => logs::audit(call),
        ErrorLog => logs::console(call),
        NodeStatus => Ok(reply::json(&node_status::of(call.node()).await)),
        OpenApi => Ok(reply::json(&openapi::document())),
        operation => probe(call.node(), operation).await,
    }
}

/// The routes that need no permit, and so can be opened to anyone.
pub(super) async fn probe(node: &Node, operation: Operation) -> Result {
    match operation {
        Operation::Version => Ok(service::version()),
        Operation::Api => Ok(service::api(node)),
        Operation::Ready => service::ready(node).await,
        Operation::Status => Ok(service::status(node).await),
        Operation::Metrics => Ok(metrics::for_kes(node)),
        Operation::NodeMetrics => Ok(metrics::in_full(node)),
        _ => Err(ApiError::PROHIBITED),
    }
}

/// Sets a timer only for a handler that really waits: hyper makes a chunked body's reader yield once.
pub(super) async fn within(
    deadline: Instant,
    mut handler: impl Future<Output = Result> + Unpin,
) -> Result {
    let mut is_first = true;
    let early = poll_fn(|context| match handler.poll_unpin(context) {
        Poll::Ready(outcome) => Poll::Ready(Some(outcome)),
        Poll::Pending if std::mem::take(&mut is_first) => {
            context.waker().wake_by_ref();
            Poll::Pending
        }
        Poll::Pending => Poll::Ready(None),
    });
    if let Some(outcome) = early.await {
        return outcome;
    }
    let late = |_| ApiError::TIMED_OUT.because("the client, the store or the HSM is slow");
    Box::pin(timeout_at(deadline, handler)).await.map_err(late)?
}

impl<'a> Call<'a> {
    fn node(&self) -> &'a std::sync::Arc<Node> {
        &self.connection.core.node
    }

    fn key_name(&self) -> Result<&'a str> {
        self.name("key name")
    }

    fn name(&self, kind: &str) -> Result<&'a str> {
        let name = self.permit.argument();
        if is_valid_name(name) {
            return Ok(name);
        }
        let name = excerpt(name);
        let message = format!("{kind} '{name}' is empty, too long or contains invalid characters");
        Err(ApiError::bad_request(message))
    }

    fn listing_prefix(&self) -> Result<&'a str> {
        let pattern = self.permit.argument();
        listing_prefix(pattern).ok_or_else(|| {
            let pattern = excerpt(pattern);
            let message = format!("listing pattern '{pattern}' is empty, too long or is invalid");
            ApiError::bad_request(message)
        })
    }

    /// A body over the route's limit gets the same error as a malformed one, as in KES.
    async fn read_body(&mut self) -> Result<Bytes> {
        self.body.read(route(self.permit.operation()).max_body).await.ok_or(ApiError::BAD_BODY)
    }

    /// Reads a missing body as `{}`, but not a streamed one that turns out empty: that is what
    /// KES's SDK sends when it fails over, having lost the real one.
    async fn read_optional_body(&mut self) -> Result<Bytes> {
        if self.body.is_declared_empty(self.head) {
            return Ok(Bytes::from_static(b"{}"));
        }
        self.read_body().await
    }
}
