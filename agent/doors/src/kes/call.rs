//! The parts of a request that the gate does not look at.

use bytes::Bytes;
use http::request::Parts;
use kesbox_node::routes::route;
use kesbox_policy::Operation;

use super::error::{ApiError, Result};
use crate::transport::{Connection, RequestBody};

pub(super) struct Call<'a> {
    pub(super) connection: &'a Connection,
    pub(super) head: &'a Parts,
    pub(super) body: &'a mut RequestBody,
    pub(super) operation: Operation,
}

impl Call<'_> {
    /// A body over the route's limit gets the same error as a malformed one, as in KES.
    pub(super) async fn read_body(&mut self) -> Result<Bytes> {
        self.body.read(route(self.operation).max_body).await.ok_or(ApiError::BAD_BODY.into())
    }

    /// Reads a missing body as `{}`, but not a streamed one that turns out empty: that is what
    /// KES's SDK sends when it fails over, having lost the real one.
    pub(super) async fn read_optional_body(&mut self) -> Result<Bytes> {
        if self.body.is_declared_empty(self.head) {
            return Ok(Bytes::from_static(b"{}"));
        }
        self.read_body().await
    }
}
