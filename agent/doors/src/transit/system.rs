//! The look-ups that Vault's clients make before they start. A token is never read.

use axum::response::Response;
use jiff::Timestamp;
use kesbox_node::VERSION;
use kesbox_node::gate::{Failure, Pass, op};
use serde_json::json;

use super::reply::{self, Result};
use super::route::Route;
use crate::codec;

pub fn about(route: Route) -> Response {
    codec::json(&match route {
        Route::Leader => json!({"ha_enabled": false, "is_self": false, "leader_address": ""}),
        _ => json!({
            "type": "pkcs11",
            "initialized": true,
            "sealed": false,
            "t": 1,
            "n": 1,
            "progress": 0,
            "version": VERSION,
            "storage_type": "kesbox",
        }),
    })
}

pub async fn health(pass: Pass<'_, op::Ready>) -> Result {
    pass.readiness().await?;
    Ok(codec::json(&json!({
        "initialized": true,
        "sealed": false,
        "standby": false,
        "server_time_utc": Timestamp::now().as_second(),
        "version": VERSION,
    })))
}

/// Describes the caller's certificate as a token that never expires.
pub fn token(pass: Pass<'_, op::IdentitySelf>, route: Route) -> Result {
    let (rules, identity) = (pass.rules(), pass.identity()?);
    if !rules.knows(&identity) {
        return Err(Failure::Prohibited.into());
    }
    let policies = [rules.policy_of(&identity).map_or("root", |policy| policy.name())];
    if route == Route::RenewToken {
        let auth = json!({"client_token": "", "policies": policies, "lease_duration": 0, "renewable": false});
        return Ok(codec::json(&json!({"auth": auth})));
    }
    let data = json!({
        "id": "",
        "accessor": "",
        "display_name": identity,
        "policies": policies,
        "type": "service",
        "ttl": 0,
        "creation_ttl": 0,
        "explicit_max_ttl": 0,
        "num_uses": 0,
        "expire_time": null,
        "renewable": false,
    });
    Ok(reply::data(&data, None))
}
