//! Reading a KES store, to which nothing here writes, or Vault's Transit engine.

mod aws;
mod folder;
mod transit;
mod vault;

use std::path::Path;

use anyhow::Result;
use kesbox_jobs::migrate::{Entry, Source};

pub use self::transit::TransitMount;
use super::kes_config::Store;

/// Opens the store that a KES configuration file names.
///
/// As in KES, relative paths start from the working directory.
pub fn open(kes_config: &Path) -> Result<Box<dyn Source>> {
    Ok(match Store::read(kes_config)? {
        Store::Folder(path) => Box::new(folder::Folder::new(&path)?),
        Store::Aws(settings) => Box::new(aws::SecretsManager::new(&settings)?),
        Store::Vault(settings) => Box::new(vault::VaultKv::connect(*settings)?),
    })
}
