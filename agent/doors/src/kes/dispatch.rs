//! From a request's head to the gate, and from the gate's answer to a reply.

use std::pin::pin;

use axum::response::{IntoResponse, Redirect, Response};
use http::header::ACCEPT;
use http::request::Parts;
use http::{HeaderValue, StatusCode};
use kesbox_base::inert::excerpt;
use kesbox_node::gate::Exchange;
use kesbox_node::routes::route;
use kesbox_policy::{Request, is_valid_name};

use super::call::Call;
use super::error::{ApiError, Result};
use super::wire::BLOCKED_HEADER;
use super::{handlers, path};
use crate::codec::within_its_time;
use crate::transport::{Connection, RequestBody};

pub(crate) async fn respond(
    connection: &Connection,
    head: &Parts,
    path: &str,
    body: &mut RequestBody,
) -> Response {
    let answer = async |exchange: &Exchange| {
        let request = match find_route(exchange, head) {
            Ok(request) => request,
            Err(response) => return *response,
        };
        let mut call = Call { connection, head, body, operation: request.operation() };
        let outcome = within_its_time(exchange, pin!(handlers::handle(exchange, &mut call))).await;
        let late = || ApiError::TIMED_OUT.because("the client, the store or the HSM is slow");
        outcome.unwrap_or_else(|| Err(late().into())).unwrap_or_else(|error| {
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
    connection.core.gate.serve(&connection.caller, head.method.as_str(), path, answer).await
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
