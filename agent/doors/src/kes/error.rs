//! Error replies. KES's SDK recognises an error by its status and exact text together.

use std::borrow::Cow;
use std::error::Error as _;

use axum::response::{IntoResponse, Response};
use http::StatusCode;
use kesbox_base::inert::excerpt;
use kesbox_node::gate::{Failure, KeyError, RulesError, StoreError};
use kesbox_policy::{Operation, Request};

use super::reply;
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
        let status = match failure {
            Failure::Key(error) => return Self::of_key(error, operation),
            Failure::Lapsed(error) => return Self::of_store(error, operation),
            Failure::InvalidName => return Self::bad_request(invalid_name(operation, argument)),
            Failure::NoCertificate
            | Failure::Invalid(_)
            | Failure::Rules(RulesError::Refused(_) | RulesError::NotSigned) => {
                StatusCode::BAD_REQUEST
            }
            Failure::Prohibited
            | Failure::NoRescue(_)
            | Failure::Forbidden(_)
            | Failure::Rules(RulesError::NotPermitted) => StatusCode::FORBIDDEN,
            Failure::Mismatch(_) | Failure::MovingFromKes => StatusCode::CONFLICT,
            Failure::TooOften(..) | Failure::Busy(_) => StatusCode::TOO_MANY_REQUESTS,
            Failure::Rules(RulesError::Conflict | RulesError::Failed(_)) => StatusCode::BAD_GATEWAY,
            // Want of rules is not a 403, so that KES's SDK tries the next node.
            Failure::Unaudited(_) | Failure::Stopping | Failure::NoRules(_) | Failure::NoRoom => {
                StatusCode::SERVICE_UNAVAILABLE
            }
        };
        let causes = std::iter::successors(failure.source(), |&cause| cause.source());
        let cause =
            causes.map(ToString::to_string).reduce(|outer, inner| format!("{outer}: {inner}"));
        Self { status, message: failure.to_string().into(), cause }
    }

    fn of_key(error: KeyError, operation: Operation) -> Self {
        match error {
            KeyError::NotFound => Self::fixed(StatusCode::NOT_FOUND, "key does not exist"),
            KeyError::AlreadyExists => Self::bad_request("key already exists"),
            KeyError::NotAuthentic => {
                Self::bad_request("decryption failed: ciphertext is not authentic")
            }
            KeyError::NoHmacKey => Self::fixed(StatusCode::CONFLICT, "key does not support HMAC"),
            KeyError::NothingDeleted
            | KeyError::TooManyVersions
            | KeyError::TooManyDeleted
            | KeyError::HasDeletedVersions
            | KeyError::NeedsUpgrade(_)
            | KeyError::Conflict => Self::new(StatusCode::CONFLICT, error.to_string()),
            _ => Self::of_store(error, operation),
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
