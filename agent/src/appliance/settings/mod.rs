//! An appliance's settings: a folder of files, which travels as a bundle of kind `settings`.

mod folder;
mod kept;
mod openness;
mod paths;
mod risks;
mod rules;
mod secrets;
mod sheet;

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use kesbox_keystore::StoreSettings;
use kesbox_policy::{Candidate, Digest, Role, Trust};
use serde::{Deserialize, Serialize};

pub use self::folder::{Folder, tidy};
pub use self::paths::is_secret;
use self::paths::own_path;
pub use self::risks::risks_in;
pub use self::secrets::{SealingKey, SealingRecipient, seal};
pub use self::sheet::{Custodians, Recovery, Sheet};
use super::{AGENT_PORT, AGENT_STATE};
use crate::config::scalar::read_yaml;
use crate::config::{Config, syslog_tls};
use crate::files::{self, MIB};
use crate::tls::Acceptor;

pub const KIND: &str = "settings";
pub const CONFIG: &str = "config.yaml";
const SHEET: &str = "appliance.yaml";
const TRUST: &str = "trust.json";

/// The settings of one appliance, with its secrets in the clear.
#[derive(Deserialize)]
#[serde(try_from = "Content")]
pub struct Settings {
    pub sheet: Sheet,
    pub trust: Trust,
    pub content: Content,
}

/// What is stored of them.
#[derive(Serialize, Deserialize)]
pub struct Content {
    pub name: String,
    pub digest: Digest,
    pub files: BTreeMap<String, File>,
    /// False only where the first release enrolled the appliance. Settings that were signed for it
    /// hold secrets with no binding.
    #[serde(default)]
    needs_bindings: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct File(#[serde(with = "hex")] pub Vec<u8>);

impl Settings {
    /// Takes the appliance's own part of a bundle. Secrets that it leaves out stay as they were,
    /// so that whoever changes the network needs no PIN. Only those of a removed HSM go.
    pub fn of_bundle(
        bundle: &Candidate,
        name: &str,
        key: &SealingKey,
        current: Option<&Self>,
    ) -> Result<Self> {
        let mut files = BTreeMap::new();
        let own_prefix = format!("nodes/{name}/");
        let shared = bundle.files().filter(|(path, _)| !path.starts_with("nodes/"));
        let own = bundle.files().filter(|(path, _)| path.starts_with(&own_prefix));
        let mut bindings = Vec::new();
        for (path, content) in shared.chain(own).filter(|(path, _)| *path != "manifest.json") {
            let (path, content) = if is_secret(path) {
                let (path, secret, binding) = key.open(path, content)?;
                bindings.push((path, binding));
                (path, secret)
            } else {
                (path, content.to_vec())
            };
            rules::check(path, &content)?;
            files.insert(own_path(path).to_owned(), File(content));
        }

        if let Some(current) = current {
            files.append(&mut kept::secrets(&current.content.files, &files));
        }

        let needs_bindings = current.is_none_or(|current| current.content.needs_bindings);
        let (name, digest) = (name.to_owned(), *bundle.digest());
        let settings = Self::try_from(Content { name, digest, files, needs_bindings })?;
        // The caller verifies the bundle under both.
        let trusts = Vec::from_iter(current.into_iter().chain([&settings]).map(|one| &one.trust));
        for (path, binding) in bindings {
            match binding {
                Some(binding) => binding.require_fits(path, &trusts)?,
                None => ensure!(
                    !needs_bindings,
                    "{path} does not name its signers; have its owner seal it with \
                     `kesbox appliance seal`"
                ),
            }
        }
        let (sheet, manifest) = (&settings.sheet, bundle.manifest());
        ensure!(
            (&sheet.fleet, sheet.version) == (&manifest.fleet, manifest.version),
            "{SHEET} and the bundle's manifest differ in their fleet or version"
        );
        Ok(settings)
    }
}

impl TryFrom<Content> for Settings {
    type Error = anyhow::Error;

    fn try_from(content: Content) -> Result<Self> {
        let (sheet, trust) = parse(|path| content.files.get(path).map(|file| &file.0[..]))?;
        Ok(Self { sheet, trust, content })
    }
}

pub fn sheet_in(bundle: &Candidate) -> Result<Sheet> {
    Ok(parse(|wanted| Some(bundle.files().find(|(path, _)| *path == wanted)?.1))?.0)
}

/// Checks that the agent could start with this configuration, would keep its keys, and would take
/// its rules only from two signers.
pub fn check_config(path: &Path) -> Result<()> {
    openness::check(&files::read_text(path, 16 * MIB)?).context(CONFIG)?;
    let config = Config::load(path)?;
    let Sheet { fleet, .. } = read_yaml(&path.with_file_name(SHEET))?;
    ensure!(
        config.bundles.as_ref().is_some_and(|bundles| bundles.fleet == fleet),
        "{CONFIG}: set `bundles`, with `fleet: {fleet}` as in {SHEET}"
    );
    config.inline_rules()?;
    Acceptor::load(&config.tls()?)?;
    config.audit.syslog.as_ref().map(syslog_tls).transpose()?;
    ensure!(config.address.port() == AGENT_PORT, "{CONFIG}: `address` must have port {AGENT_PORT}");
    ensure!(config.state == Path::new(AGENT_STATE), "{CONFIG}: `state` must be {AGENT_STATE}");
    if let StoreSettings::Sqlite { path } = &config.store
        && path.parent() != Some(Path::new(AGENT_STATE))
    {
        bail!(
            "{CONFIG}: the key store must be a file in {AGENT_STATE}; nothing else survives a reboot"
        );
    }
    Ok(())
}

fn parse<'a>(file: impl Fn(&str) -> Option<&'a [u8]>) -> Result<(Sheet, Trust)> {
    let text = |path| {
        let content = file(path).with_context(|| format!("the settings have no {path}"))?;
        str::from_utf8(content).with_context(|| format!("{path} is not UTF-8 text"))
    };
    let trust = Trust::parse(text(TRUST)?).context(TRUST)?;
    for role in Role::BOTH {
        let mut signers = trust.file().trusted_signers.iter();
        ensure!(
            signers.any(|signer| Role::of_signer(&signer.name) == Some(role)),
            "{TRUST} has no {role} signer, so these settings could never be changed"
        );
    }
    Ok((Sheet::parse(text(SHEET)?).context(SHEET)?, trust))
}

#[cfg(test)]
mod tests;
