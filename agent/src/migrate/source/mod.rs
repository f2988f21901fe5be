//! Reading a KES store. Nothing here writes to one.

mod folder;
mod vault;

use std::fmt::Display;
use std::path::Path;

use anyhow::Result;
use zeroize::Zeroizing;

use super::kes_config::Store;

/// What KES stored under a name, or why that one entry cannot be read.
pub type Entry = Result<Zeroizing<Vec<u8>>>;

/// A KES store; it displays as its location.
pub trait Source: Display {
    /// The name of every entry, key or not.
    fn names(&self) -> Result<Vec<String>>;

    /// The entries, in the order asked for. The outer error means that the store itself failed.
    fn read(&mut self, names: &[String]) -> Result<Vec<Entry>>;
}

/// Opens the store that a KES configuration file names.
///
/// As in KES, relative paths start from the working directory.
pub fn open(kes_config: &Path) -> Result<Box<dyn Source>> {
    Ok(match Store::read(kes_config)? {
        Store::Folder(path) => Box::new(folder::Folder::new(&path)?),
        Store::Vault(settings) => Box::new(vault::VaultKv::connect(*settings)?),
    })
}
