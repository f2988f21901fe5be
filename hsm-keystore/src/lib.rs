//! The PKCS#11 worker, wrapped records, stores and data-key cryptography.

pub mod crypto;
pub mod hsm;
pub mod kes_file;
pub mod recovery;
pub mod secret;
