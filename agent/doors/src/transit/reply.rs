//! Vault's replies and errors.

use std::borrow::Cow;

use axum::response::Response;
use http::StatusCode;
use kesbox_node::gate::{Failure, KeyError};
use serde::Serialize;
use serde_json::json;

use super::route::{NoRoute, Route};
use crate::codec::{self, JSON};

/// What comes before `data`. Some clients need these fields, and none reads their values.
const OPENING: &[u8] =
    br#"{"request_id":"","lease_id":"","renewable":false,"lease_duration":0,"mount_type":"transit","data":"#;

pub const NOT_AUTHENTIC: &str = "cipher: message authentication failed";

pub type Result<T = Response> = std::result::Result<T, Error>;

#[derive(Debug)]
pub enum Error {
    Gate(Failure),
    Door(StatusCode, Cow<'static, str>),
}

/// A reply whose `data` is being written.
pub struct Reply(pub Vec<u8>);

impl Reply {
    pub fn begin(room: usize) -> Self {
        let mut json = Vec::with_capacity(OPENING.len() + room);
        json.extend_from_slice(OPENING);
        Self(json)
    }

    pub fn raw(&mut self, json: &str) -> &mut Self {
        self.0.extend_from_slice(json.as_bytes());
        self
    }

    pub fn value(&mut self, value: &(impl Serialize + ?Sized)) -> &mut Self {
        serde_json::to_writer(&mut self.0, value).expect("replies have only strings for keys");
        self
    }

    pub fn plaintext(&mut self, bytes: &[u8]) -> &mut Self {
        codec::push_base64(&mut self.raw(r#""plaintext":""#).0, bytes);
        self.raw("\"")
    }

    /// `field` is a name that needs no escaping.
    pub fn labelled(&mut self, field: &str, version: u32, bytes: &[u8]) -> &mut Self {
        self.raw("\"").raw(field).raw(r#"":"vault:v"#).value(&version).raw(":");
        codec::push_base64(&mut self.0, bytes);
        self.raw("\"")
    }

    pub fn ciphertext(&mut self, version: u32, bytes: &[u8]) -> &mut Self {
        self.labelled("ciphertext", version, bytes).raw(r#","key_version":"#).value(&version)
    }

    pub fn finish(mut self, status: StatusCode, warning: Option<String>) -> Response {
        if let Some(warning) = warning {
            self.raw(r#","warnings":"#).value(&[warning]);
        }
        self.raw("}\n");
        let mut response = codec::typed(JSON, self.0);
        *response.status_mut() = status;
        response
    }
}

pub fn data(data: &impl Serialize, warning: Option<String>) -> Response {
    let mut reply = Reply::begin(0);
    reply.value(data);
    reply.finish(StatusCode::OK, warning)
}

pub fn no_content() -> Response {
    let mut response = Response::default();
    *response.status_mut() = StatusCode::NO_CONTENT;
    response
}

/// An empty message makes an empty list, which is how Vault says that there is nothing to read.
pub fn error(status: StatusCode, message: &str) -> Response {
    let errors = Vec::from_iter([message].into_iter().filter(|message| !message.is_empty()));
    let mut response = codec::json(&json!({"errors": errors}));
    *response.status_mut() = status;
    response
}

impl Error {
    /// Vault's status and words, and what the operator should be told besides.
    pub fn explain(self, route: Route) -> (StatusCode, Cow<'static, str>, Option<String>) {
        let failure = match self {
            Self::Door(status, message) => return (status, message, None),
            Self::Gate(failure) => failure,
        };
        let (status, message) = match (&failure, route) {
            (Failure::Key(KeyError::NotFound), Route::Read) => (StatusCode::NOT_FOUND, ""),
            (
                Failure::Key(KeyError::NotFound),
                Route::Rotate | Route::Configure | Route::Delete,
            ) => (StatusCode::BAD_REQUEST, "key not found"),
            (Failure::Key(KeyError::NotFound), _) => {
                (StatusCode::BAD_REQUEST, "encryption key not found")
            }
            (Failure::Key(KeyError::NotAuthentic), _) => (StatusCode::BAD_REQUEST, NOT_AUTHENTIC),
            (Failure::Prohibited | Failure::NoCertificate, _) => {
                (StatusCode::FORBIDDEN, "permission denied")
            }
            (Failure::InvalidName, _) => (
                StatusCode::BAD_REQUEST,
                "a key's name takes 1 to 80 of A-Z a-z 0-9 _ -, and cannot begin or end with -",
            ),
            _ => match codec::status_of(&failure) {
                // Vault's clients try again after a 503, and SeaweedFS looks for this word.
                StatusCode::BAD_GATEWAY => {
                    let (status, cause) =
                        (StatusCode::SERVICE_UNAVAILABLE, codec::cause_of(&failure));
                    return (
                        status,
                        "the key store or the HSM is unavailable".into(),
                        cause.or(Some(failure.to_string())),
                    );
                }
                StatusCode::CONFLICT => {
                    return (StatusCode::BAD_REQUEST, failure.to_string().into(), None);
                }
                status => return (status, failure.to_string().into(), codec::cause_of(&failure)),
            },
        };
        (status, message.into(), None)
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        Self::Gate(failure)
    }
}

impl From<Cow<'static, str>> for Error {
    fn from(message: Cow<'static, str>) -> Self {
        Self::Door(StatusCode::BAD_REQUEST, message)
    }
}

impl From<&'static str> for Error {
    fn from(message: &'static str) -> Self {
        Cow::from(message).into()
    }
}

impl From<NoRoute> for Response {
    fn from(why: NoRoute) -> Self {
        match why {
            NoRoute::Path => error(StatusCode::NOT_FOUND, "unsupported path"),
            NoRoute::Method => error(StatusCode::METHOD_NOT_ALLOWED, "unsupported operation"),
        }
    }
}
