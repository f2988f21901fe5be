//! The PKCS#11 worker, wrapped records, stores and data-key cryptography.

mod aside;
mod clock;
pub mod crypto;
pub mod hsm;
pub mod kes_file;
mod keystore;
pub mod recovery;
pub mod secret;
#[cfg(feature = "simulation")]
pub mod simulation;
pub mod store;

pub use aside::aside;
pub use clock::{Calendar, Moment};
pub use keystore::*;
pub use store::{EtcdSettings, EtcdTls, StoreError, StoreSettings};
