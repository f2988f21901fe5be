//! `keystore` and `cache`: where wrapped keys are kept, and how long unwrapped ones are.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use kesbox_keystore::{CacheSettings, EtcdSettings, EtcdTls, StoreSettings};
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::scalar::{Period, Scalar, duration};
use crate::tls::client::{self, Trust};
use crate::tls::{Authorities, key_pair, pem};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Section {
    sqlite: Option<Sqlite>,
    etcd: Option<Etcd>,
    #[serde(rename = "fs", alias = "vault")]
    of_kes: Option<IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Sqlite {
    path: Scalar<PathBuf>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Etcd {
    endpoints: Vec<Scalar<String>>,
    prefix: Option<Scalar<String>>,
    tls: Option<EtcdTlsSection>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct EtcdTlsSection {
    ca: Scalar<PathBuf>,
    cert: Option<Scalar<PathBuf>>,
    key: Option<Scalar<PathBuf>>,
}

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields)]
pub(super) struct CacheSection {
    expiry: Option<Expiry>,
}

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields)]
struct Expiry {
    any: Option<Scalar<Period>>,
    unused: Option<Scalar<Period>>,
    offline: Option<Scalar<Period>>,
}

impl Section {
    /// The files that [`Section::settings`] reads.
    pub(super) fn files(&self, base: &Path) -> Vec<PathBuf> {
        let tls = self.etcd.iter().flat_map(|etcd| &etcd.tls);
        let paths = tls.flat_map(|tls| [&tls.ca].into_iter().chain(&tls.cert).chain(&tls.key));
        paths.map(|Scalar(path)| base.join(path)).collect()
    }

    pub(super) fn settings(self, base: &Path) -> Result<StoreSettings> {
        match (self.sqlite, self.etcd, self.of_kes) {
            (_, _, Some(_)) => bail!(
                "keystore: `fs` and `vault` are KES's stores; set `sqlite` or `etcd`, \
                 and copy the keys with `kesbox migrate`"
            ),
            (Some(sqlite), None, _) => Ok(StoreSettings::Sqlite { path: base.join(sqlite.path.0) }),
            (None, Some(etcd), _) => Ok(StoreSettings::Etcd(EtcdSettings {
                endpoints: etcd.endpoints.into_iter().map(Scalar::into_inner).collect(),
                prefix: etcd.prefix.map_or("kesbox".into(), Scalar::into_inner),
                tls: etcd.tls.map(|tls| tls.read(base)).transpose().context("keystore.etcd.tls")?,
            })),
            _ => bail!("keystore: set exactly one of `sqlite` and `etcd`"),
        }
    }
}

impl EtcdTlsSection {
    fn read(self, base: &Path) -> Result<EtcdTls> {
        let own = match (self.cert, self.key) {
            (Some(cert), Some(key)) => {
                let password =
                    || Err(anyhow!("the key is encrypted; decrypt it with `openssl pkey`"));
                let own = key_pair::read(&base.join(cert.0), &base.join(key.0), password);
                Some(own.context("cannot use the client certificate for the etcd endpoints")?)
            }
            (None, None) => None,
            _ => bail!("set both `cert` and `key`, or neither"),
        };
        let trusted = pem::read_authorities(&base.join(self.ca.0))?;
        let certificates = [trusted.clone(), own.iter().flat_map(|own| own.cert.clone()).collect()];
        let trust = Trust::Authorities { authorities: Authorities::new(trusted)?, name: None };
        Ok(EtcdTls { config: trust.into_tls(own)?.into(), certificates, explain: client::explain })
    }
}

impl CacheSection {
    pub(super) fn settings(self) -> CacheSettings {
        let (expiry, defaults) = (self.expiry.unwrap_or_default(), CacheSettings::default());
        // As in KES, zero stands for the default.
        let or = |setting, default| duration(setting).filter(|d| !d.is_zero()).unwrap_or(default);
        CacheSettings {
            any: or(expiry.any, defaults.any),
            unused: or(expiry.unused, defaults.unused),
            offline: or(expiry.offline, defaults.offline),
        }
    }
}
