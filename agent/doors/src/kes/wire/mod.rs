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

/// In a reply, the number of the key version that encrypted or decrypted. KES's bodies stay as
/// they are.
pub const KEY_VERSION_HEADER: &str = "kesbox-key-version";

/// In the reply to a rewrap or a bulk decrypt, the numbers of the versions that decrypted.
pub const OPENED_VERSIONS_HEADER: &str = "kesbox-opened-versions";

/// In a request, it has `/v1/key/describe/` say more than KES does.
pub const DETAILS_HEADER: &str = "kesbox-details";

/// In a push, the bundle's [`Endorsement`](kesbox_policy::Endorsement) as JSON.
pub const ENDORSEMENT_HEADER: &str = "kesbox-endorsement";

/// On a 403, says that the caller is blocked. The body cannot: KES's SDK matches its exact text.
pub const BLOCKED_HEADER: &str = "kesbox-blocked";
