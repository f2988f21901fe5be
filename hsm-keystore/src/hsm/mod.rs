//! Wrapping secrets with a key that never leaves a PKCS#11 token.
//!
//! PKCS#11 calls cannot be cancelled and vendors' libraries crash, so the library runs in a
//! [`worker`] process. An [`Hsm`] sends it requests, holds them to a deadline and replaces it.

mod capabilities;
mod device;
mod error;
#[doc(hidden)]
pub mod fuzzing;
mod handle;
mod iv_history;
mod link;
mod operations;
mod pin;
mod protocol;
mod record;
mod settings;
pub mod signing_token;
mod silence;
#[cfg(feature = "simulation")]
pub(crate) mod simulated;
mod supervisor;
mod uri;
pub mod worker;

pub use capabilities::{Capabilities, Outcome};
pub use error::HsmError;
pub use handle::{Counters, Hsm};
pub use pin::Pin;
pub use record::{Canary, MAX_SECRET_LEN, Wrapped};
pub use settings::{HsmSettings, IvSource, Mechanism, OaepHash, Worker};
pub use uri::{KeyUri, TokenUri, UriError};
