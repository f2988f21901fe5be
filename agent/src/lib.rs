//! The `kesbox` program: server, audit log, command line and its client.

pub mod audit;
pub mod cli;
pub mod files;
