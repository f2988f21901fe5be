//! A mount of Vault's Transit engine, reached through Vault's own variables.

use std::fmt;

use anyhow::{Context, Result, ensure};
use kesbox_jobs::migrate::{Description, Export, TransitSource};
use serde::de::DeserializeOwned;
use serde_json::json;

use crate::vault::{self, Vault, VaultSettings};

pub struct TransitMount {
    vault: Vault,
    address: String,
    mount: String,
}

impl TransitMount {
    pub fn connect(mount: &str) -> Result<Self> {
        let mount = mount.trim_matches('/').to_owned();
        ensure!(!mount.is_empty(), "name the path at which Vault has the engine, such as transit");
        let settings = VaultSettings::from_env()?;
        Ok(Self { vault: Vault::new(&settings)?, address: settings.address, mount })
    }

    fn read<T: DeserializeOwned>(&self, part: &str, name: &str) -> Result<T> {
        let found = self.vault.read(&format!("{}/{part}/{name}", self.mount), "")?;
        found.context("Vault lists it but has no data; it may have been deleted")
    }
}

impl TransitSource for TransitMount {
    fn names(&self) -> Result<Vec<String>> {
        let names = self.vault.list(&format!("{}/keys", self.mount));
        names.with_context(|| format!("cannot list {self}"))
    }

    fn describe(&self, name: &str) -> Result<Description> {
        self.read("keys", name)
    }

    fn make_exportable(&self, name: &str) -> Result<()> {
        self.vault
            .write(&format!("{}/keys/{name}/config", self.mount), &json!({"exportable": true}))
    }

    fn export(&self, name: &str) -> Result<[Export; 2]> {
        Ok([self.read("export/encryption-key", name)?, self.read("export/hmac-key", name)?])
    }

    fn is_outage(&self, error: &anyhow::Error) -> bool {
        vault::is_outage(error)
    }
}

impl fmt::Display for TransitMount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (Transit) in the Vault at {}", self.mount, self.address)
    }
}
