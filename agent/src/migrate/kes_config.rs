//! KES's configuration file, in the spellings of all its releases.
//!
//! Moving keys reads only the store's part, so the variables that the rest names need not be set.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

use crate::config::scalar::{Scalar, Switch, read_yaml};

/// The settings of a section that have no field of their own.
pub type Others = BTreeMap<String, IgnoredAny>;

/// A setting that KES treats alike when it is absent, null or empty.
#[derive(Clone, Default, Deserialize)]
pub struct Text(Option<Scalar<String>>);

impl Text {
    pub fn get(&self) -> Option<&str> {
        self.0.as_ref().map(|text| text.0.as_str()).filter(|text| !text.is_empty())
    }

    pub fn path(&self) -> Option<PathBuf> {
        self.get().map(PathBuf::from)
    }
}

pub enum Store {
    Folder(PathBuf),
    Vault(Box<VaultStore>),
    Aws(Box<AwsStore>),
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct AwsStore {
    pub endpoint: Text,
    pub region: Text,
    pub credentials: Section<AwsCredentials>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct AwsCredentials {
    pub accesskey: Text,
    pub secretkey: Text,
    pub token: Text,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct VaultStore {
    pub endpoint: Text,
    pub engine: Text,
    pub version: Text,
    pub namespace: Text,
    pub prefix: Text,
    pub transit: Section<VaultTransit>,
    pub approle: Section<VaultLogin>,
    pub kubernetes: Section<VaultLogin>,
    pub tls: Section<VaultTls>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct VaultTransit {
    pub engine: Text,
    pub key: Text,
}

/// AppRole has `id` and `secret`; Kubernetes, `role` and `jwt`.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct VaultLogin {
    pub engine: Text,
    pub namespace: Text,
    pub id: Text,
    pub secret: Text,
    pub role: Text,
    pub jwt: Text,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct VaultTls {
    pub key: Text,
    pub cert: Text,
    pub ca: Text,
}

impl Store {
    pub fn read(path: &Path) -> Result<Self> {
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct File {
            keystore: Option<Stores>,
            keys: Section<Keys<Stores>>,
        }
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Stores {
            fs: Section<Fs>,
            vault: Section<VaultStore>,
            aws: Section<Aws>,
            #[serde(flatten)]
            others: Others,
        }
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Fs {
            path: Text,
        }

        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Aws {
            secretsmanager: Section<AwsStore>,
        }

        let file: File = read_yaml(path)?;
        let Stores { fs, vault, aws, others } =
            file.keystore.or(file.keys.0.store).unwrap_or_default();
        let path = path.display();
        // KES's sample file lists every kind of store, and leaves all but one blank.
        let (vault, aws) = (vault.0, aws.0.secretsmanager.0);
        let named = [
            fs.path.path().map(Self::Folder),
            vault.endpoint.get().is_some().then(|| Self::Vault(vault.into())),
            aws.endpoint.get().is_some().then(|| Self::Aws(aws.into())),
        ];
        let mut named = named.into_iter().flatten();
        match (named.next(), named.next()) {
            (Some(store), None) => Ok(store),
            (Some(_), Some(_)) => bail!("{path} names several stores; KES takes only one"),
            (None, _) if others.is_empty() => bail!(
                "{path} has neither keystore.fs.path nor the endpoint of keystore.vault or \
                 keystore.aws.secretsmanager"
            ),
            (None, _) => bail!(
                "{path} has the store {:?}, and only fs, vault and aws can be read; \
                 first copy it to an fs store with the provider's own tool, as the manual shows; \
                 `kes migrate` stops at 1,025 keys",
                Vec::from_iter(others.keys())
            ),
        }
    }
}

/// Everything but the store.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Settings {
    pub address: Text,
    pub admin: Section<Admin>,
    /// The admin identity, up to v0.17.2.
    pub root: Text,
    pub tls: Section<Tls>,
    pub api: Section<BTreeMap<String, Section<Route>>>,
    pub policy: Section<BTreeMap<String, Section<Policy>>>,
    pub cache: Section<Cache>,
    pub log: Section<Log>,
    pub keys: Section<Keys<IgnoredAny>>,
    #[serde(flatten)]
    pub others: Others,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Admin {
    pub identity: Text,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Tls {
    pub key: Text,
    pub cert: Text,
    /// As written: a `${VARIABLE}` must not be copied out of the environment into a file.
    pub password: Option<String>,
    pub auth: Text,
    pub ca: Text,
    pub proxy: Section<Proxy>,
    #[serde(flatten)]
    pub others: Others,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Proxy {
    pub identities: Section<Vec<Text>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Route {
    pub skip_auth: Section<Scalar<Switch>>,
    pub timeout: Text,
}

/// KES skips a misspelt `deny`; carrying that over in silence would keep the hole open.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Policy {
    /// Called `paths` up to v0.14.0.
    #[serde(alias = "paths")]
    pub allow: Section<Vec<String>>,
    pub deny: Section<Vec<String>>,
    pub identities: Section<Vec<Text>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Cache {
    pub expiry: Section<Expiry>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Expiry {
    pub any: Text,
    pub unused: Text,
    pub offline: Text,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Log {
    pub error: Text,
    pub audit: Text,
}

/// A section that may be there with nothing under it.
#[derive(Default)]
pub struct Section<T>(pub T);

impl<T> std::ops::Deref for Section<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<'de, T: Deserialize<'de> + Default> Deserialize<'de> for Section<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Option::deserialize(deserializer).map(|section| Self(section.unwrap_or_default()))
    }
}

/// `keys` is a list of keys to create; before v0.14.0 it was the store.
pub struct Keys<S> {
    pub declared: Vec<IgnoredAny>,
    store: Option<S>,
}

impl<S> Default for Keys<S> {
    fn default() -> Self {
        Self { declared: Vec::new(), store: None }
    }
}

impl<'de, S: Deserialize<'de>> Deserialize<'de> for Keys<S> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self::default())
    }
}

impl<'de, S: Deserialize<'de>> Visitor<'de> for Keys<S> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of keys")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Self, A::Error> {
        Ok(Self { declared: Vec::deserialize(SeqAccessDeserializer::new(list))?, ..self })
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Self, A::Error> {
        Ok(Self { store: Some(S::deserialize(MapAccessDeserializer::new(map))?), ..self })
    }
}
