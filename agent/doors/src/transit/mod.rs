//! Vault's Transit API.

mod batch;
mod data_keys;
#[doc(hidden)] // Public for tests/fuzz, like the next two.
pub mod fields;
#[doc(hidden)]
pub mod items;
mod keys;
mod reply;
#[doc(hidden)]
pub mod route;
mod system;

use std::pin::pin;

use axum::response::Response;
use bytes::Bytes;
use http::StatusCode;
use http::request::Parts;
use kesbox_node::gate::{Allowed, Dialect, Exchange, Failure, aside};
use kesbox_node::routes;
use kesbox_policy::{Operation, Request};

use self::batch::ChosenStatus;
use self::fields::Fields;
use self::reply::{Error, Result};
use self::route::{NoRoute, Route};
use crate::codec;
use crate::transport::{BodyError, Connection, RequestBody};

const DOOR: &str = "transit";
/// Paths under this may hold a token.
const AUTH: &str = "/v1/auth/";

/// Gives `None` for a request that is not this door's. Vault's clients can read only JSON, so the
/// door also takes their requests for paths that nobody serves.
pub(crate) fn claim<'a>(
    connection: &Connection,
    head: &Parts,
    path: &'a str,
) -> Option<std::result::Result<(Route<'a>, &'a str), NoRoute>> {
    connection.core.gate.node().with_transit_mounts(|mounts| {
        let found = route::find(&head.method, path, head.uri.query().unwrap_or_default(), mounts);
        let is_for_vault = || {
            route::under_mount(path, mounts).is_some()
                || path.starts_with("/v1/sys/")
                || (["x-vault-request", "x-vault-token"]
                    .iter()
                    .any(|name| head.headers.contains_key(*name))
                    && Request::parse(path).is_none())
        };
        if !mounts.is_empty() && (found.is_ok() || is_for_vault()) {
            return Some(found);
        }
        path.starts_with(AUTH).then_some(Err(NoRoute::Path))
    })
}

pub(crate) async fn respond(
    connection: &Connection,
    head: &Parts,
    path: &str,
    found: std::result::Result<(Route<'_>, &str), NoRoute>,
    body: &mut RequestBody,
) -> Response {
    let judged = match found {
        Ok((route, name)) => route.path(name),
        Err(_) if path.starts_with(AUTH) => AUTH.into(),
        Err(_) => path.into(),
    };
    let answer = async |exchange: &Exchange| {
        exchange.came_through(DOOR);
        exchange.speak(Dialect::Transit);
        let route = match found {
            Ok((route, _)) => route,
            Err(why) => return why.into(),
        };
        let handling = handle(connection, exchange, route, head, body);
        let outcome = codec::within_its_time(exchange, pin!(handling)).await;
        let late = || Err(Error::Door(StatusCode::GATEWAY_TIMEOUT, "request timed out".into()));
        outcome.unwrap_or_else(late).unwrap_or_else(|error| {
            let (status, message, cause) = error.explain(route);
            if let Some(cause) = cause {
                exchange.log_error(format_args!("{message}: {cause}"));
            }
            reply::error(status, &message)
        })
    };
    let (gate, method) = (&connection.core.gate, head.method.as_str());
    let mut response = gate.serve(&connection.caller, method, &judged, answer).await;
    if let Some(ChosenStatus(status)) = response.extensions_mut().remove() {
        *response.status_mut() = status;
    }
    response
}

async fn handle(
    connection: &Connection,
    exchange: &Exchange<'_>,
    route: Route<'_>,
    head: &Parts,
    body: &mut RequestBody,
) -> Result {
    let allowed = exchange.allow().await?;
    refuse_headers(head)?;
    let json = match codec::room_for_reply(route.operation()) {
        0 => read_body(body).await?,
        // These routes take no fields, and a long body would take room a second time.
        room => {
            body.skip(head).await;
            body.make_room(room).await;
            exchange.confirm().await.map(|_| Bytes::new())?
        }
    };
    let fields = Fields::parse(&json)?;
    match (allowed, route) {
        (Allowed::KeyEncrypt(pass), _) => data_keys::encrypt(pass, fields).await,
        (Allowed::KeyDecrypt(pass), _) => data_keys::decrypt(exchange, pass, fields).await,
        (Allowed::KeyGenerate(pass), Route::DataKey { shows_plaintext }) => {
            data_keys::generate(pass, fields, shows_plaintext).await
        }
        (Allowed::KeyHmac(pass), Route::Hmac(algorithm)) => {
            data_keys::hmac(pass, fields, algorithm).await
        }
        (Allowed::KeyRewrap(pass), _) => aside(|| data_keys::rewrap(pass, fields)).await,
        (Allowed::KeyCreate(pass), _) => aside(|| keys::create(pass, fields)).await,
        (Allowed::KeyDescribe(pass), Route::Configure) => {
            aside(|| keys::configure(pass, fields)).await
        }
        (Allowed::KeyDescribe(pass), _) => aside(|| keys::read(pass, fields)).await,
        (Allowed::KeyRotate(pass), _) => aside(|| keys::rotate(pass, fields)).await,
        (Allowed::KeyDelete(pass), _) => {
            Ok(aside(|| pass.delete()).await.map(|()| reply::no_content())?)
        }
        (Allowed::KeyList(pass), _) => {
            let _turn = aside(|| connection.core.admission.listings.acquire()).await;
            aside(|| keys::list(pass)).await
        }
        (Allowed::Version(_), _) => Ok(system::about(route)),
        (Allowed::Ready(pass), _) => aside(|| system::health(pass)).await,
        (Allowed::IdentitySelf(pass), _) => system::token(pass, route),
        // No route of this door maps onto any other operation.
        _ => Err(Failure::Prohibited.into()),
    }
}

async fn read_body(body: &mut RequestBody) -> Result<Bytes> {
    let limit = routes::route(Operation::KeyDecrypt).max_body;
    body.read(limit).await.map_err(|error| match error {
        BodyError::BrokenOff => Error::from("failed to parse JSON input: it was broken off"),
        BodyError::TooLong => Error::Door(
            StatusCode::PAYLOAD_TOO_LARGE,
            format!("the request is over the limit of {limit} bytes").into(),
        ),
    })
}

/// A caller who sets these expects another key, or a reply that hides its plaintext.
fn refuse_headers(head: &Parts) -> Result<()> {
    for (name, value) in &head.headers {
        match (name.as_str(), value.as_bytes()) {
            (_, b"") | ("x-vault-namespace", b"root" | b"root/" | b"/") => {}
            ("x-vault-namespace", _) => return Err("namespaces are not supported here".into()),
            ("x-vault-wrap-ttl", _) => return Err("response wrapping is not supported here".into()),
            _ => {}
        }
    }
    Ok(())
}
