//! The one way from a caller to the keys.
//!
//! A door hands its request to [`Gate::serve`], which writes the audit record however the request
//! ends. Within it, [`Exchange::allow`] checks the audit log, the lease, the rules, the caller's
//! rate and the name, and gives a [`Pass`]. Every operation is a method of its own kind of pass,
//! and nothing else outside this crate reaches the keystore.
//!
//! ```
//! # use kesbox_node::gate::*;
//! async fn hmac(exchange: &Exchange<'_>) -> Result<[u8; 32]> {
//!     match exchange.allow().await? {
//!         Allowed::KeyHmac(pass) => pass.hmac(b"message").await,
//!         _ => Err(Failure::Prohibited),
//!     }
//! }
//! ```
//!
//! So a door cannot use a pass for another operation,
//!
//! ```compile_fail,E0599
//! # use kesbox_node::gate::*;
//! async fn hmac(pass: Pass<'_, op::KeyDescribe>) -> Result<[u8; 32]> {
//!     pass.hmac(b"message").await
//! }
//! ```
//!
//! make one for itself,
//!
//! ```compile_fail,E0624
//! # use kesbox_node::gate::*;
//! fn forge<'a>(exchange: &'a Exchange<'a>, request: kesbox_policy::Request<'a>) -> Allowed<'a> {
//!     Allowed::of(exchange, request)
//! }
//! ```
//!
//! keep one past its audit record,
//!
//! ```compile_fail,E0521
//! # use kesbox_node::gate::*;
//! async fn keep(gate: &Gate, caller: &Caller) {
//!     let mut kept = None;
//!     gate.serve(caller, "PUT", "/v1/key/hmac/key", async |exchange| {
//!         kept = exchange.allow().await.ok();
//!         http::Response::new(())
//!     })
//!     .await;
//! }
//! ```
//!
//! or go round the gate.
//!
//! ```compile_fail,E0616
//! async fn peek(gate: &kesbox_node::gate::Gate) {
//!     gate.node().keystore.key("key").await;
//! }
//! ```

mod blocking;
mod caller;
mod data_keys;
mod exchange;
mod master_keys;
mod pass;
mod rule_changes;
mod views;

pub use caller::Caller;
pub use data_keys::{Items, Rewrapped};
pub use exchange::{Exchange, Gate};
pub use kesbox_keystore::crypto::{Cipher, DATA_KEY, Dialect, drawing_once, transit};
pub use kesbox_keystore::{KeyError, KeyInfo, StoreError, VersionInfo, aside};
pub use master_keys::{Described, UsedVersion};
pub use pass::{Allowed, Pass, op};
pub use rule_changes::RescueTurn;
pub use views::{ShowsRules, ShowsVitals, Vitals};

pub use crate::failure::{Failure, Result};
pub use crate::rules::RulesError;
