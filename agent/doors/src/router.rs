//! Which door a request is for.

use axum::response::{IntoResponse, Response};
use http::StatusCode;
use http::request::Parts;
use kesbox_node::gate::aside;
use percent_encoding::percent_decode_str;

use crate::transport::{Connection, RequestBody, Service};
use crate::{kes, transit};

pub(crate) struct Router;

impl Service for Router {
    async fn respond(connection: &Connection, head: &Parts, body: &mut RequestBody) -> Response {
        connection.was_used.set(true);
        let raw = head.uri.path();
        let path = if raw.contains('%') {
            percent_decode_str(raw).decode_utf8_lossy()
        } else {
            raw.into()
        };
        // No mount may lie there, which spares KES's busy routes a look at the settings.
        if !path.starts_with("/v1/key/")
            && let Some(found) = transit::claim(connection, head, &path)
        {
            return aside(|| transit::respond(connection, head, &path, found, body)).await;
        }
        kes::dispatch::respond(connection, head, &path, body).await
    }

    async fn record_unreadable(connection: &Connection, status: StatusCode) {
        connection.was_used.set(true);
        connection
            .core
            .gate
            .serve(&connection.caller, "", "", async |_| status.into_response())
            .await;
    }
}
