//! The JSON that the server and the command line exchange.
//!
//! Bodies that only hold bytes, such as `{"plaintext": …}`, have no type here: the server reads
//! and writes those field by field, since they are its hot path.

mod keys;
mod policies;
mod service;

pub use kesbox_node::status::*;
pub use keys::*;
pub use policies::*;
pub use service::*;

/// The media type of logs, and of listings too long for KES's SDK to read as one JSON value.
pub const NDJSON: &str = "application/x-ndjson";

/// In a push, the bundle's [`Endorsement`](kesbox_policy::Endorsement) as JSON.
pub const ENDORSEMENT_HEADER: &str = "kesbox-endorsement";

/// On a 403, says that the caller is blocked. The body cannot: KES's SDK matches its exact text.
pub const BLOCKED_HEADER: &str = "kesbox-blocked";
