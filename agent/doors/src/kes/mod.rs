//! KES's API.

mod call;
pub(crate) mod dispatch;
mod error;
#[doc(hidden)] // Public for tests/fuzz.
pub mod fields;
mod handlers;
mod metrics;
mod openapi;
#[doc(hidden)] // Public for tests/fuzz.
pub mod path;
mod reply;
pub mod wire;
