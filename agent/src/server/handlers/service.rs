//! KES's routes about the server itself.

use std::time::Duration;

use axum::response::Response;
use http::StatusCode;
use kesbox_keystore::{KeyError, StoreError};
use kesbox_policy::Operation;

use crate::routes::route;
use crate::server::error::{ApiError, Result};
use crate::server::metrics::Process;
use crate::server::node::Node;
use crate::server::{VERSION, reply};
use crate::wire::{ApiRoute, Status, Version};

pub(super) fn version() -> Response {
    let commit = option_env!("KESBOX_COMMIT").unwrap_or_default();
    reply::json(&Version { version: VERSION.to_owned(), commit: commit.to_owned() })
}

pub(super) fn api(node: &Node) -> Response {
    let settings = node.settings.load();
    let routes = Operation::ALL.map(|operation| {
        let route = route(operation);
        let timeout = settings.api.of(operation).timeout;
        ApiRoute {
            method: route.method.to_string(),
            path: operation.path().to_owned(),
            max_body: route.max_body,
            timeout: if route.is_stream { 0 } else { timeout.as_secs() },
        }
    });
    reply::json(&routes.as_slice())
}

pub(super) async fn ready(node: &Node) -> Result {
    readiness(node).await.map(|()| reply::empty())
}

pub(super) async fn readiness(node: &Node) -> Result<()> {
    if node.stopping.is_cancelled() {
        return Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "the server is stopping"));
    }
    if !node.audit.is_writable() {
        return Err(ApiError::UNAUDITED);
    }
    node.keystore.ready().await.map_err(|error| match error {
        KeyError::Store(StoreError::Unreachable(_)) => {
            ApiError::new(StatusCode::GATEWAY_TIMEOUT, "key store is not reachable").because(error)
        }
        _ => ApiError::new(StatusCode::BAD_GATEWAY, "key store is unavailable").because(error),
    })?;
    node.governor.report().readiness().map_err(|reason| ApiError::NO_RULES.because(reason))
}

pub(super) async fn status(node: &Node) -> Response {
    let probe = tokio::time::timeout(Duration::from_secs(3), node.keystore.ready()).await;
    let latency = probe.ok().and_then(Result::ok);
    let process = Process::now();
    reply::json(&Status {
        version: VERSION.to_owned(),
        os: std::env::consts::OS.to_owned(),
        arch: match std::env::consts::ARCH {
            "x86_64" => "amd64",
            "aarch64" => "arm64",
            other => other,
        }
        .to_owned(),
        uptime: node.started.elapsed().as_secs(),
        num_cpu: process.cpus,
        num_cpu_used: node.metrics.cores().len(),
        mem_heap_used: process.heap,
        mem_stack_used: process.stack,
        keystore_latency: latency.map(|latency| (latency.as_millis() as u64).max(1)),
        // The SDK rejects a reply that has only the first.
        keystore_unreachable: latency.is_none(),
        keystore_unavailable: latency.is_none(),
    })
}
