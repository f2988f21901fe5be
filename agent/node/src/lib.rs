//! One server without its sockets: configuration, HSMs, the rules in force, and the gate.

pub mod artifacts;
pub mod background;
pub mod bundle_files;
pub mod config;
pub mod disks;
mod failure;
pub mod gate;
mod health;
pub mod hsms;
pub mod kes_move;
mod key_change;
mod key_findings;
mod key_watch;
mod node;
mod peer;
pub mod reload;
mod renewals;
pub mod request_metrics;
pub mod routes;
mod rules;
mod seen_clients;
mod shares;
pub mod status;
pub mod tls;
mod verdict;

pub use node::Node;
pub use rules::InheritedRules;

pub const VERSION: &str = env!("CARGO_PKG_VERSION");

#[cfg(test)]
#[path = "../../../tests/simulation/mod.rs"]
mod simulation;
