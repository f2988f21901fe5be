//! End-to-end tests: the real binary against real tokens, stores and clients.

mod artifacts;
mod audit;
mod bundles;
mod certificates;
mod cli;
mod config_files;
mod dev;
mod diagnosis;
mod floods;
mod frames;
mod hsm;
mod hsm_outages;
mod keys;
mod limits;
mod memory;
mod migrate;
mod minio;
mod monitoring;
mod openapi;
mod protocol;
mod recover;
mod reload;
mod secrets;
mod signing;
mod storage_faults;
mod vault_client;
