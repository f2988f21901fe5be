//! What every door's codec needs: JSON, base64, limits, and the deadline.

use std::error::Error as _;
use std::future::poll_fn;
use std::sync::LazyLock;
use std::task::Poll;

use axum::body::Body;
use axum::response::Response;
use base64::Engine;
use base64::engine::{GeneralPurposeConfig, Simd};
use futures_util::FutureExt;
use http::header::CONTENT_TYPE;
use http::{HeaderValue, StatusCode};
use kesbox_node::gate::{Exchange, Failure, KeyError, RulesError, aside};
use kesbox_policy::{MAX_ARCHIVE_SIZE, Operation};
use serde::Serialize;
use tokio::time::timeout;

pub const JSON: &str = "application/json";
/// The most items in one request.
pub const BULK_LIMIT: usize = 1000;

pub static BASE64: LazyLock<Simd> = LazyLock::new(|| {
    Simd::standard(GeneralPurposeConfig::new().with_decode_allow_trailing_bits(true))
});

pub fn typed(media_type: &'static str, body: impl Into<Body>) -> Response {
    let mut response = Response::new(body.into());
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(media_type));
    response
}

pub fn json(value: &impl Serialize) -> Response {
    typed(JSON, json_line(value))
}

pub fn json_line(value: &impl Serialize) -> Vec<u8> {
    let mut line = serde_json::to_vec(value).expect("wire types have only strings for keys");
    line.push(b'\n');
    line
}

pub fn push_base64(json: &mut Vec<u8>, bytes: &[u8]) {
    let start = json.len();
    json.resize(start + bytes.len().div_ceil(3) * 4, 0);
    BASE64.encode_slice(bytes, &mut json[start..]).expect("the room was just made");
}

/// What a reply that can be long may take while it is built. The rest is given back after.
pub fn room_for_reply(operation: Operation) -> usize {
    use Operation::*;
    match operation {
        KeyList | KeyListDeleted => 12 << 20,
        BundleActive => MAX_ARCHIVE_SIZE as usize,
        PolicyRead | PolicyList | IdentityList | IdentitySelf => 1 << 20,
        KeyVersions => 192 << 10,
        NodeMetrics | OpenApi => 128 << 10,
        _ => 0,
    }
}

/// The usual status for a failure. A door's protocol may prescribe another.
pub fn status_of(failure: &Failure) -> StatusCode {
    match failure {
        Failure::NoCertificate
        | Failure::InvalidName
        | Failure::Invalid(_)
        | Failure::Key(KeyError::AlreadyExists | KeyError::NotAuthentic)
        | Failure::Rules(RulesError::Refused(_) | RulesError::NotSigned) => StatusCode::BAD_REQUEST,
        Failure::Prohibited
        | Failure::NoRescue(_)
        | Failure::Forbidden(_)
        | Failure::Rules(RulesError::NotPermitted | RulesError::Revoked) => StatusCode::FORBIDDEN,
        Failure::Key(KeyError::NotFound) => StatusCode::NOT_FOUND,
        Failure::Mismatch(_)
        | Failure::MovingFromKes
        | Failure::Rules(RulesError::NeedsUpgrade(_))
        | Failure::Key(
            KeyError::NoHmacKey
            | KeyError::NoSuchHmacKey
            | KeyError::NothingDeleted
            | KeyError::TooManyVersions
            | KeyError::TooManyDeleted
            | KeyError::HasDeletedVersions
            | KeyError::NeedsUpgrade(_)
            | KeyError::PartlyPurged(..)
            | KeyError::Conflict,
        ) => StatusCode::CONFLICT,
        Failure::TooOften(..) | Failure::Busy(_) => StatusCode::TOO_MANY_REQUESTS,
        Failure::Key(KeyError::NotCopied(_)) => StatusCode::SERVICE_UNAVAILABLE,
        Failure::Key(_)
        | Failure::Lapsed(_)
        | Failure::Rules(RulesError::Conflict | RulesError::Failed(_)) => StatusCode::BAD_GATEWAY,
        // Want of rules is not a 403, so that clients try the next node.
        Failure::Unaudited(_) | Failure::Stopping | Failure::NoRules(_) | Failure::NoRoom => {
            StatusCode::SERVICE_UNAVAILABLE
        }
    }
}

/// What lies behind a failure's own words. It is for the log, and never for the caller.
pub fn cause_of(failure: &Failure) -> Option<String> {
    let causes = std::iter::successors(failure.source(), |&cause| cause.source());
    causes.map(ToString::to_string).reduce(|outer, inner| format!("{outer}: {inner}"))
}

/// Gives `None` if the handler misses the request's deadline.
///
/// Sets a timer only for a handler that really waits: hyper makes a chunked body's reader yield once.
pub async fn within_its_time<T>(
    exchange: &Exchange<'_>,
    mut handler: impl Future<Output = T> + Unpin,
) -> Option<T> {
    let mut is_first = true;
    let early = poll_fn(|context| match handler.poll_unpin(context) {
        Poll::Ready(outcome) => Poll::Ready(Some(outcome)),
        Poll::Pending if std::mem::take(&mut is_first) => {
            context.waker().wake_by_ref();
            Poll::Pending
        }
        Poll::Pending => Poll::Ready(None),
    });
    match early.await {
        None => aside(|| timeout(exchange.time_left(), handler)).await.ok(),
        done => done,
    }
}
