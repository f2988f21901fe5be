//! End-to-end tests: the real binary against real tokens, stores and clients.

mod artifacts;
mod signing;
mod vault_client;
