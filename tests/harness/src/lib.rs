//! Starts the real parts that the tests and the benchmark run against.
//!
//! Each part lives in its own temporary folder, listens on loopback and ends when it is dropped.
//! A part that is missing or does not start panics, so a test can fail but never skip.

mod api_server;
mod balancer;
pub mod chart;
mod client;
mod etcd;
mod faulty_hsm;
mod fleet;
mod load;
mod minio;
mod node;
mod nss;
mod pki;
mod port;
mod process;
mod remote_token;
mod rsyslog;
mod signer;
mod small_disk;
mod token;
mod tools;
mod vault;
pub mod vectors;
mod wait;
mod web;

pub use api_server::ApiServer;
pub use balancer::{Balancer, relay};
pub use client::{Client, DataKey, Protocol, Reply, b64, unb64};
pub use etcd::Etcd;
pub use faulty_hsm::{Call, Fault, Faults, FaultyHsm, Gcm};
pub use fleet::{Bundle, Fleet};
pub use load::{Load, Tally};
pub use minio::Minio;
pub use node::Node;
pub use nss::NssToken;
pub use pki::{Credentials, Pki};
pub use port::Port;
pub use process::{Daemon, Outcome, Run, assert_mentions, children_of};
pub use remote_token::RemoteToken;
pub use rsyslog::Rsyslog;
pub use signer::Signer;
pub use small_disk::SmallDisk;
pub use token::Token;
pub use tools::{build_folder, harness_user, kesbox, manual_block, repository, tool};
pub use vault::Vault;
pub use wait::{PATIENCE, eventually, eventually_some};
pub use web::WebServer;

pub use {nix::sys::signal::Signal, reqwest::Method};
