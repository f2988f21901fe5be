//! Where a Vault is and how to talk to it, and the variables that say so.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use zeroize::Zeroizing;

use crate::files::{self, MIB};
use crate::tls::client::Trust;
use crate::tls::{Authorities, key_pair, pem};

#[derive(Clone, Default)]
pub struct VaultSettings {
    /// `https://host:port` or `http://host:port`.
    pub address: String,
    pub token: Option<Zeroizing<String>>,
    pub namespace: Option<String>,
    /// A file or folder of certificates to trust instead of the system's.
    pub ca: Option<PathBuf>,
    /// The same as PEM text, for when there is no `ca`.
    pub ca_text: Option<String>,
    /// A PEM certificate and its private key.
    pub client_certificate: Option<(PathBuf, PathBuf)>,
    /// The name that Vault's certificate must have, if not that in `address`.
    pub server_name: Option<ServerName<'static>>,
    pub skips_verification: bool,
    pub proxy: Option<String>,
    pub timeout: Option<Duration>,
    pub retries: Option<u32>,
}

impl VaultSettings {
    /// Reads the variables that Vault's own command line uses, and the token that `vault login`
    /// leaves in `~/.vault-token`.
    pub fn from_env() -> Result<Self> {
        let saved_token = path("HOME").map(|home| home.join(".vault-token"));
        let token = match (variable("VAULT_TOKEN"), saved_token) {
            (Some(token), _) => Some(token),
            (None, Some(file)) if file.exists() => Some(files::read_text(&file, MIB)?),
            (None, _) => None,
        };
        let address = variable("VAULT_ADDR").context("set VAULT_ADDR to the address of Vault")?;
        Ok(Self { token: token.map(Zeroizing::new), ..Self::from_env_for(address)? })
    }

    /// Reads all of those variables but the address and the token.
    pub fn from_env_for(address: String) -> Result<Self> {
        let client_certificate = match (path("VAULT_CLIENT_CERT"), path("VAULT_CLIENT_KEY")) {
            (Some(certificate), Some(key)) => Some((certificate, key)),
            (None, None) => None,
            _ => bail!("set both VAULT_CLIENT_CERT and VAULT_CLIENT_KEY, or neither"),
        };
        let ca_text = variable("VAULT_CACERT_BYTES");
        let folder = path("VAULT_CAPATH").filter(|_| ca_text.is_none());
        let switch = |text: &str| match &*text.to_lowercase() {
            "1" | "t" | "true" => Some(true),
            "0" | "f" | "false" => Some(false),
            _ => None,
        };
        let time = |text: &str| {
            text.parse().map(Duration::from_secs).or_else(|_| humantime::parse_duration(text)).ok()
        };
        let host = |text: &str| text.to_owned().try_into().ok();
        Ok(Self {
            address,
            token: None,
            namespace: variable("VAULT_NAMESPACE"),
            ca: path("VAULT_CACERT").or(folder),
            ca_text,
            client_certificate,
            server_name: parsed("VAULT_TLS_SERVER_NAME", "a host name", host)?,
            skips_verification: parsed("VAULT_SKIP_VERIFY", "true or false", switch)? == Some(true),
            proxy: variable("VAULT_PROXY_ADDR").or_else(|| variable("VAULT_HTTP_PROXY")),
            timeout: parsed("VAULT_CLIENT_TIMEOUT", "a time like 30s", time)?
                .filter(|timeout| !timeout.is_zero()),
            retries: parsed("VAULT_MAX_RETRIES", "a number", |text| text.parse().ok())?,
        })
    }

    pub(super) fn tls(&self) -> Result<ClientConfig> {
        let trusting =
            |authorities| Trust::Authorities { authorities, name: self.server_name.clone() };
        let trust = match (&self.ca, &self.ca_text) {
            _ if self.skips_verification => Trust::Anyone,
            (Some(path), _) => trusting(Authorities::new(pem::read_authorities(path)?)?),
            (None, Some(text)) => {
                let certificates = pem::parse_certificates(text).context("VAULT_CACERT_BYTES")?;
                trusting(Authorities::new(certificates)?)
            }
            (None, None) => trusting(Authorities::of_the_system()),
        };
        let own = self.client_certificate.as_ref().map(|(certificate, key)| {
            let password = || Err(anyhow!("the key is encrypted; decrypt it with `openssl pkey`"));
            key_pair::read(certificate, key, password)
        });
        trust.into_tls(own.transpose()?)
    }
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn path(name: &str) -> Option<PathBuf> {
    variable(name).map(PathBuf::from)
}

fn parsed<T>(name: &str, form: &str, parse: impl Fn(&str) -> Option<T>) -> Result<Option<T>> {
    let parse = |text: String| parse(text.trim()).with_context(|| format!("{name} is not {form}"));
    variable(name).map(parse).transpose()
}
