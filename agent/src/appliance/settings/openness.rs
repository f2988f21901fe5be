//! Signers see `config.yaml` but no secret, so it may take only credentials from secrets.

use std::path::{Component, Path};

use anyhow::{Result, ensure};
use kesbox_policy::Quoted;
use serde_json::Value;

use crate::config::scalar::{parse_yaml, variable_in};

/// Their values prove who the appliance is, and decide nothing about whom it trusts.
const CREDENTIALS: [&str; 11] = [
    "tls.key",
    "tls.password",
    "hsm.pin_file",
    "hsm.next.pin_file",
    "hsm.standby.pin_file",
    "keystore.etcd.tls.key",
    "audit.syslog.key",
    "bundles.s3.access_key",
    "bundles.s3.secret_key",
    "backup.s3.access_key",
    "backup.s3.secret_key",
];

/// The other settings that name a file.
const FILES: [&str; 9] = [
    "tls.cert",
    "tls.ca",
    "keystore.etcd.tls.ca",
    "keystore.etcd.tls.cert",
    "audit.syslog.ca",
    "audit.syslog.cert",
    "bundles.trust",
    "bundles.ca",
    "backup.ca",
];

/// The image's own files, which were signed with it, and the settings under `/etc/kesbox`.
const SIGNED_FOLDERS: [&str; 3] = ["/etc", "/opt", "/usr"];

pub(super) fn check(config: &str) -> Result<()> {
    check_setting("", &parse_yaml(config)?)
}

fn check_setting(name: &str, value: &Value) -> Result<()> {
    match value {
        Value::Object(fields) => fields.iter().try_for_each(|(field, value)| {
            check_setting(format!("{name}.{field}").trim_start_matches('.'), value)
        }),
        Value::Array(items) => items.iter().try_for_each(|item| check_setting(name, item)),
        Value::String(text) if !CREDENTIALS.contains(&name) => {
            ensure!(
                variable_in(text).is_none(),
                "{} comes from a variable, which signers cannot see; write its value out",
                Quoted(name)
            );
            ensure!(
                !FILES.contains(&name) || is_shown(text.as_ref()),
                "{name} must name a file that signers see: one of the settings, outside `secrets`"
            );
            Ok(())
        }
        _ => Ok(()),
    }
}

fn is_shown(file: &Path) -> bool {
    let hides = |part: Component| part == Component::ParentDir || part.as_os_str() == "secrets";
    let is_signed = file.is_relative() || SIGNED_FOLDERS.iter().any(|top| file.starts_with(top));
    is_signed && !file.components().any(hides)
}
