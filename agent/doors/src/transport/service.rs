//! What the transport needs of whoever answers its requests.

use axum::response::Response;
use http::StatusCode;
use http::request::Parts;

use super::{Connection, RequestBody};

pub(crate) trait Service: 'static {
    async fn respond(connection: &Connection, head: &Parts, body: &mut RequestBody) -> Response;

    /// Accounts for a request that the HTTP library refused before its method and path were known.
    async fn record_unreadable(connection: &Connection, status: StatusCode);
}
