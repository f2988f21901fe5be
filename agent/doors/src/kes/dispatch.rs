//! From a request's head to the gate, and from the gate's answer to a reply.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;

use axum::response::{IntoResponse, Redirect, Response};
use futures_util::FutureExt;
use http::header::ACCEPT;
use http::request::Parts;
use http::{HeaderValue, StatusCode};
use kesbox_base::inert::excerpt;
use kesbox_node::gate::Exchange;
use kesbox_node::routes::route;
use kesbox_policy::{Request, is_valid_name};
use percent_encoding::percent_decode_str;
use tokio::time::timeout;

use super::call::Call;
use super::error::{ApiError, Result};
use super::wire::BLOCKED_HEADER;
use super::{handlers, path};
use crate::transport::{Connection, RequestBody};

pub(crate) async fn respond(
    connection: &Connection,
    head: &Parts,
    body: &mut RequestBody,
) -> Response {
    connection.was_used.set(true);
    let raw = head.uri.path();
    let path =
        if raw.contains('%') { percent_decode_str(raw).decode_utf8_lossy() } else { raw.into() };
    let answer = async |exchange: &Exchange| {
        let request = match find_route(exchange, head) {
            Ok(request) => request,
            Err(response) => return *response,
        };
        let mut call = Call { connection, head, body, operation: request.operation() };
        let outcome = within_its_time(exchange, pin!(handlers::handle(exchange, &mut call))).await;
        outcome.unwrap_or_else(|error| {
            let error = error.explained(&request);
            if error.has_cause() {
                exchange.log_error(&error);
            }
            let mut response = error.into_response();
            if response.status() == StatusCode::FORBIDDEN && exchange.is_caller_blocked() {
                response.headers_mut().insert(BLOCKED_HEADER, HeaderValue::from_static("true"));
            }
            response
        })
    };
    connection.core.gate.serve(&connection.caller, head.method.as_str(), &path, answer).await
}

/// Accounts for a request that the HTTP library refused before its method and path were known.
pub(crate) async fn record_unreadable(connection: &Connection, status: StatusCode) {
    connection.was_used.set(true);
    connection.core.gate.serve(&connection.caller, "", "", async |_| status.into_response()).await;
}

fn find_route<'a>(exchange: &Exchange<'a>, head: &Parts) -> Result<Request<'a>, Box<Response>> {
    let request = exchange.request();
    // A valid name has no dot or slash, which spares the busy routes the search for them.
    if !request.is_some_and(|request| is_valid_name(request.argument()))
        && let Some(corrected) = path::corrected(head.uri.path())
    {
        return Err(Redirect::temporary(&corrected).into_response().into());
    }
    let Some(request) = request else {
        return Err((StatusCode::NOT_FOUND, "404 page not found\n").into_response().into());
    };
    let route = route(request.operation());
    if !route.accepts(&head.method) {
        let (received, expected) = (excerpt(head.method.as_str()), route.method.as_str());
        let message = format!("received method '{received}' expected '{expected}'");
        let error = ApiError::new(StatusCode::METHOD_NOT_ALLOWED, message);
        return Err(([(ACCEPT, expected)], error).into_response().into());
    }
    Ok(request)
}

/// Sets a timer only for a handler that really waits: hyper makes a chunked body's reader yield once.
async fn within_its_time(
    exchange: &Exchange<'_>,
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
    Box::pin(timeout(exchange.time_left(), handler)).await.map_err(late)?
}
