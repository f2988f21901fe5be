//! The two log streams.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::Body;
use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use http::StatusCode;
use kesbox_policy::Request;

use super::Call;
use crate::console;
use crate::server::error::{ApiError, Result};
use crate::server::reply;
use crate::wire::{Message, NDJSON};

pub(super) fn audit(call: &Call) -> Result {
    follow(call, call.node().audit.subscribe())
}

pub(super) fn console(call: &Call) -> Result {
    // A subscriber that falls behind gets an error from the channel, which ends its stream.
    let lines = console::subscribe().map(|lines| {
        stream::unfold(lines, async |mut lines| {
            let message = lines.recv().await.ok()?;
            Some((reply::json_line(&Message { message }).into(), lines))
        })
    });
    follow(call, lines)
}

/// Streams lines for as long as the rules allow it and the node is not stopping.
fn follow(call: &Call, lines: Option<impl Stream<Item = Bytes> + Send + 'static>) -> Result {
    let full = ApiError::new(StatusCode::TOO_MANY_REQUESTS, "this log has too many subscribers");
    let (identity, path) = (*call.permit.identity(), call.permit.operation().path());
    let node = call.node().clone();
    let is_allowed = move || {
        let rules = node.rules.load();
        !node.stopping.is_cancelled()
            && Request::parse(path).is_some_and(|request| rules.check(&identity, &request).is_ok())
    };
    // Each line is checked, and a quiet stream on a timer.
    let keeps_connection_open = call.connection.streams.clone();
    let is_still_allowed = is_allowed.clone();
    let cut_off = async move {
        while is_still_allowed() {
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
        drop(keeps_connection_open);
    };
    let lines = lines.ok_or(full)?.take_while(move |_| std::future::ready(is_allowed()));
    Ok(reply::typed(NDJSON, Body::from_stream(lines.take_until(cut_off).map(Ok::<_, Infallible>))))
}
