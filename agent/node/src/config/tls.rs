//! `tls`: the server's certificate, and what clients' certificates must satisfy.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::Deserialize;
use zeroize::Zeroizing;

use super::scalar::{Scalar, Switch};
use crate::tls::TlsSettings;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Section {
    key: Scalar<PathBuf>,
    cert: Scalar<PathBuf>,
    password: Option<Scalar<String>>,
    #[serde(default, deserialize_with = "super::scalar::empty_as_none")]
    pub(super) auth: Option<Scalar<Switch>>,
    #[serde(default, deserialize_with = "super::scalar::empty_as_none")]
    ca: Option<Scalar<PathBuf>>,
    #[serde(rename = "proxy")]
    _proxy: Option<Proxy>,
}

/// KES's sample configuration has this section, empty.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Proxy {
    #[serde(rename = "identities")]
    _identities: Option<Vec<ProxyIdentity>>,
    #[serde(rename = "header")]
    _header: Option<serde::de::IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(try_from = "String")]
enum ProxyIdentity {}

impl TryFrom<String> for ProxyIdentity {
    type Error = &'static str;

    fn try_from(_: String) -> Result<Self, Self::Error> {
        Err("tls.proxy is not supported, and has had no effect in KES since 2023; \
             remove its identities and have the proxy pass TCP through")
    }
}

impl Section {
    pub(super) fn settings(&self, base: &Path, certificate_required: bool) -> Result<TlsSettings> {
        let verifies = self.auth.as_ref().is_none_or(|Scalar(Switch(on))| *on);
        let ca = self.ca.as_ref().map(|Scalar(ca)| base.join(ca)).context(
            "tls.auth is on but tls.ca is not set; either set tls.ca to the CA that issues your \
             clients' certificates, or set `tls.auth: off` (--auth=off), which API keys need",
        );
        Ok(TlsSettings {
            key: base.join(&self.key.0),
            cert: base.join(&self.cert.0),
            password: self.password.clone().map(|Scalar(password)| Zeroizing::new(password)),
            client_ca: verifies.then_some(ca).transpose()?,
            certificate_required,
        })
    }
}
