//! The two log streams.

use std::convert::Infallible;

use axum::body::Body;
use axum::response::Response;
use bytes::Bytes;
use futures_util::{Stream, StreamExt};

use crate::kes::call::Call;
use crate::kes::reply;
use crate::kes::wire::{Message, NDJSON};

pub(super) fn console(call: &Call, lines: impl Stream<Item = String> + Send + 'static) -> Response {
    reply(call, lines.map(|message| reply::json_line(&Message { message }).into()))
}

pub(super) fn reply(call: &Call, lines: impl Stream<Item = Bytes> + Send + 'static) -> Response {
    let keeps_connection_open = call.connection.streams.clone();
    let lines = lines.map(move |line| {
        let _ = &keeps_connection_open;
        Ok::<_, Infallible>(line)
    });
    reply::typed(NDJSON, Body::from_stream(lines))
}
