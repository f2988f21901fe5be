//! Where a store is, in a form that can be remembered: its settings without their credentials.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

use super::{EtcdSettings, StoreSettings};

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Place {
    Sqlite { path: OsString },
    Etcd { endpoints: Vec<String>, prefix: String },
}

impl Place {
    pub fn of(settings: &StoreSettings) -> Self {
        match settings.clone() {
            StoreSettings::Sqlite { path } => {
                Self::Sqlite { path: std::path::absolute(&path).unwrap_or(path).into() }
            }
            StoreSettings::Etcd(EtcdSettings { endpoints, prefix, .. }) => {
                Self::Etcd { endpoints, prefix }
            }
        }
    }

    /// With the certificates of `other`, if both are in etcd.
    pub fn reached_like(self, other: &StoreSettings) -> StoreSettings {
        let tls = match other {
            StoreSettings::Etcd(other) => other.tls.clone(),
            StoreSettings::Sqlite { .. } => None,
        };
        match self {
            Self::Sqlite { path } => StoreSettings::Sqlite { path: path.into() },
            Self::Etcd { endpoints, prefix } => {
                StoreSettings::Etcd(EtcdSettings { endpoints, prefix, tls })
            }
        }
    }
}
