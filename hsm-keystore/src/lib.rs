//! The PKCS#11 worker, wrapped records, stores and data-key cryptography.

pub mod crypto;
pub mod hsm;
pub mod kes_file;
mod keystore;
pub mod recovery;
pub mod secret;
pub mod store;

pub use keystore::*;
pub use store::{EtcdSettings, EtcdTls, StoreError, StoreSettings};
