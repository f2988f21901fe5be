//! The `kesbox` program: server, audit log, command line and its client.

pub mod appliance;
pub mod artifacts;
pub mod audit;
pub mod bundles;
pub mod cli;
pub mod client;
pub mod config;
pub mod console;
mod dev;
pub mod files;
pub mod inert;
pub mod migrate;
pub mod recovery;
pub mod routes;
pub mod server;
mod session;
pub mod signing;
pub mod tls;
pub mod vault;
pub mod wire;
