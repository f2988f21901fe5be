//! Error replies. KES's SDK recognises an error by its status and exact text together.

use std::borrow::Cow;

use axum::response::{IntoResponse, Response};
use http::StatusCode;
use kesbox_base::inert::excerpt;
use kesbox_node::gate::{Failure, KeyError, StoreError};
use kesbox_policy::{Operation, Request};

use super::reply;
use crate::codec;
use crate::kes::wire::Message;

pub type Result<T = Response, E = Error> = std::result::Result<T, E>;

/// The gate's failure, which has yet to be put into KES's words, or this door's own.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Gate(#[from] Failure),
    #[error(transparent)]
    Door(#[from] ApiError),
}

impl Error {
    pub fn explained(self, request: &Request) -> ApiError {
        match self {
            Self::Gate(failure) => ApiError::of(failure, request.operation(), request.argument()),
            Self::Door(error) => error,
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub struct ApiError {
    status: StatusCode,
    message: Cow<'static, str>,
    /// What went wrong behind the message. It is logged, and never sent.
    cause: Option<String>,
}

impl ApiError {
    pub const BAD_BODY: Self = Self::fixed(StatusCode::BAD_REQUEST, "invalid request body");
    pub const NO_POLICY: Self = Self::fixed(StatusCode::NOT_FOUND, "policy does not exist");
    pub const NO_IDENTITY: Self = Self::fixed(StatusCode::NOT_FOUND, "identity does not exist");
    pub const TIMED_OUT: Self = Self::fixed(StatusCode::GATEWAY_TIMEOUT, "request timed out");

    pub fn new(status: StatusCode, message: impl Into<Cow<'static, str>>) -> Self {
        Self { status, message: message.into(), cause: None }
    }

    pub fn bad_request(message: impl Into<Cow<'static, str>>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn because(self, cause: impl std::fmt::Display) -> Self {
        Self { cause: Some(format!("{cause:#}")), ..self }
    }

    /// KES's words for the gate's failure. `argument` is what followed the route in the path.
    #[cold]
    pub fn of(failure: Failure, operation: Operation, argument: &str) -> Self {
        let status = codec::status_of(&failure);
        match failure {
            Failure::Key(error) | Failure::Lapsed(error) if status == StatusCode::BAD_GATEWAY => {
                Self::of_store(error, operation)
            }
            Failure::InvalidName => Self::bad_request(invalid_name(operation, argument)),
            _ => Self {
                status,
                message: failure.to_string().into(),
                cause: codec::cause_of(&failure),
            },
        }
    }

    /// A fault of the store or the HSM.
    fn of_store(error: KeyError, operation: Operation) -> Self {
        use Operation::*;
        let is_silent =
            matches!(error, KeyError::Store(StoreError::Unreachable(_) | StoreError::Hung(_)));
        let message = match operation {
            Ready if is_silent => {
                return Self::fixed(StatusCode::GATEWAY_TIMEOUT, "key store is not reachable")
                    .because(error);
            }
            KeyCreate | KeyImport => "failed to create key",
            KeyDelete => "failed to delete key",
            KeyRotate | KeyRotateHmac => "failed to rotate key",
            KeyRetire => "failed to retire key versions",
            KeyRestore => "failed to restore key",
            KeyPurge => "failed to purge key",
            KeyList | KeyListDeleted => "failed to list keys",
            _ if operation.path().starts_with("/v1/key/") => "failed to read key",
            _ => "key store is unavailable",
        };
        Self::fixed(StatusCode::BAD_GATEWAY, message).because(error)
    }

    /// Whether there is more to say to the operator than the client is told.
    pub(super) fn has_cause(&self) -> bool {
        self.cause.is_some()
    }

    const fn fixed(status: StatusCode, message: &'static str) -> Self {
        Self { status, message: Cow::Borrowed(message), cause: None }
    }
}

impl std::fmt::Display for ApiError {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(&self.message)?;
        self.cause.iter().try_for_each(|cause| write!(formatter, ": {cause}"))
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        (self.status, reply::json(&Message { message: self.message.into() })).into_response()
    }
}

fn invalid_name(operation: Operation, argument: &str) -> String {
    let argument = excerpt(argument);
    let kind = match operation {
        Operation::IdentityBlock => {
            return "an identity is 64 lower-case hexadecimal digits".into();
        }
        _ if operation.is_listing() => {
            return format!("listing pattern '{argument}' is empty, too long or is invalid");
        }
        Operation::PolicyDescribe | Operation::PolicyRead => "policy name",
        Operation::IdentityDescribe => "identity",
        _ => "key name",
    };
    format!("{kind} '{argument}' is empty, too long or contains invalid characters")
}
