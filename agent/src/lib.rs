//! The `kesbox` program: the command line, its client, signing, migration and the appliance.

pub mod appliance;
pub mod bundles;
pub mod cli;
pub mod client;
mod dev;
pub mod kms;
pub mod migrate;
mod server;
pub mod setup;
pub mod signing;
pub mod vault;
mod worker_listener;
mod worker_units;

pub use kesbox_audit as audit;
use kesbox_base::{console, files, inert};
pub use kesbox_doors::kes::wire;
use kesbox_node::routes;
pub use kesbox_node::{artifacts, config, tls};
