//! KES's routes about the server itself.

use axum::response::Response;
use kesbox_node::VERSION;
use kesbox_node::config::ApiSettings;
use kesbox_node::gate::{Pass, op};
use kesbox_node::routes::route;
use kesbox_policy::Operation;

use crate::kes::call::Call;
use crate::kes::error::{ApiError, Result};
use crate::kes::metrics::Process;
use crate::kes::reply;
use crate::kes::wire::{ApiRoute, Status, Version};

pub(super) fn version() -> Response {
    let commit = option_env!("KESBOX_COMMIT").unwrap_or_default();
    reply::json(&Version { version: VERSION.to_owned(), commit: commit.to_owned() })
}

pub(super) fn api(settings: &ApiSettings) -> Response {
    let routes = Operation::ALL.map(|operation| {
        let route = route(operation);
        let timeout = settings.of(operation).timeout;
        ApiRoute {
            method: route.method.to_string(),
            path: operation.path().to_owned(),
            max_body: route.max_body,
            timeout: if route.is_stream { 0 } else { timeout.as_secs() },
        }
    });
    reply::json(&routes.as_slice())
}

pub(super) async fn ready(pass: Pass<'_, op::Ready>, call: &mut Call<'_>) -> Result {
    match call.head.uri.query() {
        Some("warm=true") => pass.warm_readiness().await?,
        _ => pass.readiness().await?,
    }
    Ok(reply::empty())
}

pub(super) async fn node_status(pass: Pass<'_, op::NodeStatus>) -> Response {
    reply::json(
        &pass.status(|failure| ApiError::of(failure, Operation::Ready, "").to_string()).await,
    )
}

pub(super) async fn status(pass: Pass<'_, op::Status>) -> Response {
    let latency = pass.store_latency().await;
    let vitals = pass.vitals();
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
        uptime: vitals.uptime.as_secs(),
        num_cpu: process.cpus,
        num_cpu_used: vitals.requests.cores().len(),
        mem_heap_used: process.heap,
        mem_stack_used: process.stack,
        keystore_latency: latency.map(|latency| (latency.as_millis() as u64).max(1)),
        // The SDK rejects a reply that has only the first.
        keystore_unreachable: latency.is_none(),
        keystore_unavailable: latency.is_none(),
    })
}
