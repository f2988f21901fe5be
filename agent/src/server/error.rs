//! Error replies. KES's SDK recognises an error by its status and exact text together.

use std::borrow::Cow;

use axum::response::{IntoResponse, Response};
use http::StatusCode;
use kesbox_keystore::KeyError;

use super::reply;
use crate::wire::Message;

pub type Result<T = Response, E = ApiError> = std::result::Result<T, E>;

#[derive(Debug)]
pub struct ApiError {
    status: StatusCode,
    message: Cow<'static, str>,
    /// What went wrong behind a 5xx. It is logged, and never sent.
    cause: Option<String>,
}

impl ApiError {
    pub const PROHIBITED: Self = Self::fixed(StatusCode::FORBIDDEN, "prohibited by policy");
    pub const NO_CERTIFICATE: Self =
        Self::fixed(StatusCode::BAD_REQUEST, "tls: client certificate is required");
    pub const BAD_BODY: Self = Self::fixed(StatusCode::BAD_REQUEST, "invalid request body");
    pub const NO_POLICY: Self = Self::fixed(StatusCode::NOT_FOUND, "policy does not exist");
    pub const NO_IDENTITY: Self = Self::fixed(StatusCode::NOT_FOUND, "identity does not exist");
    pub const TIMED_OUT: Self = Self::fixed(StatusCode::GATEWAY_TIMEOUT, "request timed out");
    /// Not a 403, so that KES's SDK tries the next node.
    pub const NO_RULES: Self =
        Self::fixed(StatusCode::SERVICE_UNAVAILABLE, "this node has no valid policy");
    pub const UNAUDITED: Self =
        Self::fixed(StatusCode::SERVICE_UNAVAILABLE, "the audit log cannot be written");

    pub fn new(status: StatusCode, message: impl Into<Cow<'static, str>>) -> Self {
        Self { status, message: message.into(), cause: None }
    }

    pub fn bad_request(message: impl Into<Cow<'static, str>>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn because(self, cause: impl std::fmt::Display) -> Self {
        Self { cause: Some(format!("{cause:#}")), ..self }
    }

    /// `failure` is the text for a fault of the store or the HSM, such as `failed to read key`.
    pub fn of_key(error: KeyError, failure: impl Into<Cow<'static, str>>) -> Self {
        match error {
            KeyError::NotFound => Self::fixed(StatusCode::NOT_FOUND, "key does not exist"),
            KeyError::AlreadyExists => Self::bad_request("key already exists"),
            KeyError::NotAuthentic => {
                Self::bad_request("decryption failed: ciphertext is not authentic")
            }
            KeyError::NoHmacKey => Self::fixed(StatusCode::CONFLICT, "key does not support HMAC"),
            KeyError::NothingDeleted | KeyError::TooManyVersions | KeyError::Conflict => {
                Self::new(StatusCode::CONFLICT, error.to_string())
            }
            _ => Self::new(StatusCode::BAD_GATEWAY, failure).because(error),
        }
    }

    pub fn reading_key(error: KeyError) -> Self {
        Self::of_key(error, "failed to read key")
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

/// The start of a client's text, for quoting back to it.
pub(super) fn excerpt(text: &str) -> Cow<'_, str> {
    match text.char_indices().nth(128) {
        Some((end, _)) => format!("{}…", &text[..end]).into(),
        None => text.into(),
    }
}
