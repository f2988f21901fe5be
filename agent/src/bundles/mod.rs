//! Policy bundles before they are signed: their sources and their review.

pub mod review;
pub mod sources;

pub use kesbox_node::bundle_files::{read_bundle, read_published, read_trust};
