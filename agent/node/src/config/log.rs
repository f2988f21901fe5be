//! `log` and `audit`: what the console shows, the room that the audit log may take, and where
//! else it goes.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result, anyhow, bail};
use bytesize::ByteSize;
use kesbox_policy::Quoted;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use serde::Deserialize;
use tracing::level_filters::LevelFilter;

use super::scalar::{Period, Scalar, duration};
use crate::tls::client::Trust;
use crate::tls::key_pair;
use kesbox_audit::{AuditSettings, SyslogSettings};

const SYSLOG_PORT: u16 = 6514;

#[derive(Clone, Copy)]
pub struct LogSettings {
    pub error: LevelFilter,
    /// For the console lines on key changes. The audit log itself cannot be turned off.
    pub audit: LevelFilter,
}

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields)]
pub(super) struct Section {
    error: Option<Scalar<Level>>,
    audit: Option<Scalar<Level>>,
}

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields)]
pub(super) struct AuditSection {
    budget: Option<Scalar<ByteSize>>,
    checkpoint: Option<Scalar<Period>>,
    node: Option<Scalar<String>>,
    syslog: Option<SyslogSection>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct SyslogSection {
    address: Scalar<String>,
    ca: Option<Scalar<PathBuf>>,
    cert: Option<Scalar<PathBuf>>,
    key: Option<Scalar<PathBuf>>,
}

impl Section {
    pub(super) fn settings(self) -> LogSettings {
        let level = |setting: Option<_>| setting.map_or(LevelFilter::INFO, |Scalar(Level(l))| l);
        LogSettings { error: level(self.error), audit: level(self.audit) }
    }
}

impl AuditSection {
    pub(super) fn settings(self, base: &Path) -> Result<AuditSettings> {
        let defaults = AuditSettings::default();
        let interval = duration(self.checkpoint).filter(|interval| !interval.is_zero());
        AuditSettings {
            budget: self.budget.map_or(defaults.budget, |Scalar(size)| size.as_u64()),
            checkpoint_interval: interval.unwrap_or(defaults.checkpoint_interval),
            host: self.node.map_or(defaults.host, Scalar::into_inner),
            syslog: self.syslog.map(|it| it.settings(base)).transpose().context("audit.syslog")?,
        }
        .checked()
    }
}

impl SyslogSection {
    fn settings(self, base: &Path) -> Result<SyslogSettings> {
        let Scalar(address) = self.address;
        let (host, port) = host_and_port(&address)
            .with_context(|| format!("{} is neither HOST nor HOST:PORT", Quoted(&address)))?;
        let [ca, cert, key] = [self.ca, self.cert, self.key].map(|path| Some(base.join(path?.0)));
        if cert.is_some() != key.is_some() {
            bail!("set both `cert` and `key`, or neither");
        }
        Ok(SyslogSettings { host: host.to_owned(), port, ca, identity: cert.zip(key) })
    }
}

fn host_and_port(address: &str) -> Option<(&str, u16)> {
    let (host, port) = match address.rsplit_once(':').filter(|_| !address.ends_with(']')) {
        Some((host, port)) => (host, port.parse().ok().filter(|port| *port != 0)?),
        None => (address, SYSLOG_PORT),
    };
    let bracketed = host.strip_prefix('[').and_then(|host| host.strip_suffix(']'));
    let host = bracketed.or((!host.contains(':')).then_some(host))?;
    ServerName::try_from(host).ok().map(|_| (host, port))
}

/// Reads the files that `audit.syslog` names.
pub fn syslog_tls(settings: &SyslogSettings) -> Result<ClientConfig> {
    let password = || Err(anyhow!("the key is encrypted; decrypt it with `openssl pkey`"));
    let read = || {
        let own = settings.identity.as_ref().map(|(cert, key)| key_pair::read(cert, key, password));
        Trust::authorities(settings.ca.as_deref())?.into_tls(own.transpose()?)
    };
    read().context("audit.syslog")
}

/// KES's levels are numbers four apart, with `info` at 0: a name, a number, or `name+number`.
struct Level(LevelFilter);

impl FromStr for Level {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let threshold = |term: &str| match term.trim().to_ascii_lowercase().as_str() {
            "debug" => Some(-4),
            "on" | "true" | "info" | "" => Some(0),
            "warn" => Some(4),
            "error" => Some(8),
            "off" | "false" => Some(9),
            number => number.parse::<i16>().ok().map(i64::from),
        };
        Ok(Self(match text.split('+').map(threshold).sum() {
            Some(..=-4) => LevelFilter::DEBUG,
            Some(-3..=0) => LevelFilter::INFO,
            Some(1..=4) => LevelFilter::WARN,
            Some(5..=8) => LevelFilter::ERROR,
            Some(9_i64..) => LevelFilter::OFF,
            None => Err(format!("{} is not on, off, debug, info, warn or error", Quoted(text)))?,
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_receiver_is_a_host_and_perhaps_a_port() {
        assert_eq!(host_and_port("siem.example"), Some(("siem.example", 6514)));
        assert_eq!(host_and_port("192.0.2.1:10"), Some(("192.0.2.1", 10)));
        assert_eq!(host_and_port("[::1]"), Some(("::1", 6514)));
        assert_eq!(host_and_port("[::1]:10"), Some(("::1", 10)));
        for text in ["", ":10", "a:0", "a:", "a:70000", "fd00::1:10", "tls://a:10", "a b"] {
            assert_eq!(host_and_port(text), None, "{text}");
        }
    }
}
