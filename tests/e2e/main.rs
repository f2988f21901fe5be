//! End-to-end tests: the real binary against real tokens, stores and clients.

mod artifacts;
mod bundles;
mod signing;
mod vault_client;
