//! The parts of a request that the gate does not look at.

use bytes::Bytes;
use http::request::Parts;
use kesbox_node::routes::route;
use kesbox_policy::Operation;

use super::error::{ApiError, Result};
use crate::codec::room_for_reply;
use crate::transport::{BodyError, Connection, RequestBody};

pub(super) struct Call<'a> {
    pub(super) connection: &'a Connection,
    pub(super) head: &'a Parts,
    pub(super) body: &'a mut RequestBody,
    pub(super) operation: Operation,
}

impl Call<'_> {
    /// Whether there is an unwanted body to skip, or a long reply to make room for.
    pub(super) fn must_prepare(&self) -> bool {
        route(self.operation).max_body == 0
            && (room_for_reply(self.operation) > 0 || !self.body.has_ended())
    }

    pub(super) async fn prepare(&mut self) {
        self.body.skip(self.head).await;
        self.body.make_room(room_for_reply(self.operation)).await;
    }

    /// A body over the route's limit gets the same reply as a malformed one, as in KES.
    pub(super) async fn read_body(&mut self) -> Result<Bytes> {
        let limit = route(self.operation).max_body;
        self.body.read(limit).await.map_err(|error| match error {
            BodyError::BrokenOff => ApiError::BAD_BODY.into(),
            BodyError::TooLong => {
                ApiError::BAD_BODY.because(format!("it is over the limit of {limit} bytes")).into()
            }
        })
    }

    /// Reads a missing body as `{}`, but not a streamed one that turns out empty: that is what
    /// KES's SDK sends when it fails over, having lost the real one.
    pub(super) async fn read_optional_body(&mut self) -> Result<Bytes> {
        if self.body.is_declared_empty() {
            return Ok(Bytes::from_static(b"{}"));
        }
        self.read_body().await
    }
}
