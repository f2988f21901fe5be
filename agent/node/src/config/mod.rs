//! The configuration file: KES's YAML, with sections for the HSM, bundles and the audit log.
//!
//! Relative paths start from the file's own folder, so that every command finds the same store.

mod api;
mod backup;
mod bundles;
mod hsm;
mod keystore;
mod log;
mod policy;
pub mod scalar;
mod tls;
mod transit;

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result, anyhow, ensure};
use kesbox_keystore::hsm::HsmSettings;
use kesbox_keystore::{CacheSettings, StoreSettings};
use kesbox_policy::{Identity, PolicySource, Quoted, Rules, is_valid_name};
use serde::Deserialize;

pub use self::api::ApiSettings;
pub use self::bundles::BundleSettings;
pub use self::hsm::setting_of as hsm_setting;
pub use self::log::{LogSettings, syslog_tls};
use self::scalar::{Scalar, Switch, read_yaml};
use crate::artifacts::ArtifactSettings;
use crate::tls::TlsSettings;
use kesbox_audit::{Action, AuditSettings, Change};
use kesbox_base::files;

pub struct Config {
    pub path: PathBuf,
    pub address: SocketAddr,
    pub api: ApiSettings,
    pub transit_mounts: Vec<String>,
    /// This node's own folder.
    pub state: PathBuf,
    /// `hsm` and then its standbys, in the order in which they are asked.
    pub hsms: Vec<HsmSettings>,
    /// The HSM that the store is moving to.
    pub next_hsm: Option<HsmSettings>,
    pub store: StoreSettings,
    /// The certificates and key that `store` was read from.
    pub store_files: Vec<PathBuf>,
    /// Where the continuous copy goes.
    pub backup: Option<ArtifactSettings>,
    pub cache: CacheSettings,
    /// Without these, `policies` are in force.
    pub bundles: Option<BundleSettings>,
    pub policies: BTreeMap<String, PolicySource>,
    /// Keys to create if they do not exist.
    pub keys: BTreeSet<String>,
    pub audit: AuditSettings,
    pub log: LogSettings,
    root: Option<String>,
    tls: tls::Section,
}

/// Flags of `kesbox server` that take the place of settings.
#[derive(clap::Args, Clone, Default)]
pub struct Overrides {
    /// Listen on IP:PORT or :PORT instead of `address`
    #[arg(long = "addr", value_name = "ADDRESS")]
    pub address: Option<Address>,
    /// Whether clients' certificates must chain to `tls.ca`, instead of `tls.auth`
    #[arg(long, value_name = "on|off")]
    pub auth: Option<Switch>,
    /// The root identity, or `disabled`, instead of `admin.identity`
    #[arg(long, value_name = "IDENTITY")]
    pub root: Option<String>,
}

impl Config {
    pub fn load(path: &Path) -> Result<Self> {
        let file: File = read_yaml(path)?;
        file.into_config(std::path::absolute(path)?).with_context(|| path.display().to_string())
    }

    pub fn overridden(mut self, flags: &Overrides) -> Self {
        self.address = flags.address.map_or(self.address, |address| address.0);
        self.tls.auth = flags.auth.map(Scalar).or(self.tls.auth);
        self.root = flags.root.clone().or(self.root);
        self
    }

    /// The root identity. Any value that is not a hash disables root, but one must be given.
    pub fn root(&self) -> Result<Option<Identity>> {
        let root = self.root.as_deref().map(str::trim).filter(|root| !root.is_empty());
        let remedy =
            "no root identity; set admin.identity or --root to an identity, or to `disabled`";
        Ok(root.with_context(|| format!("{}: {remedy}", self.path.display()))?.parse().ok())
    }

    /// Where the node keeps its own copies of the bundle and the blocks.
    pub fn bundles_folder(&self) -> PathBuf {
        self.state.join("bundles")
    }

    pub fn tls(&self) -> Result<TlsSettings> {
        let certificate_required = self.api.open_probes().next().is_none();
        let settings = self.tls.settings(files::folder_of(&self.path), certificate_required);
        settings.with_context(|| self.path.display().to_string())
    }

    /// The part that decides who is served, for the audit log. `authorities` are those read from
    /// `tls.ca`, and `None` stands for `tls.auth: off`.
    pub fn as_change(&self, authorities: Option<&[Identity]>) -> Result<Change> {
        let open_routes = Vec::from_iter(self.api.open_probes().map(|route| route.path()));
        Ok(Change::new(Action::Configuration)
            .with("root", self.root()?)
            .with("authorities", authorities)
            .with("open_routes", open_routes)
            .with("fleet", self.bundles.as_ref().map(|bundles| &bundles.fleet))
            .with("policies", &self.policies))
    }

    /// The rules of the inline policies. With none, only root is served.
    pub fn inline_rules(&self) -> Result<Rules> {
        let rules = Rules::new(self.root()?, self.policies.clone());
        rules.and_then(|rules| rules.check_denials().map(|()| rules)).map_err(|error| {
            anyhow!(files::place(&self.path, error.fault.text().as_deref(), error))
        })
    }

    /// What is accepted, as in KES, but is unlikely to be meant. `rules` are its
    /// [`inline_rules`](Self::inline_rules).
    pub fn warnings(&self, rules: &Rules) -> Vec<String> {
        let mut warnings = Vec::new();
        let is_meant = matches!(self.root.as_deref().map(str::trim), Some("disabled" | "_"));
        if rules.root().is_none() && !is_meant {
            // The value is not shown, since it may be an API key.
            warnings.push(
                "admin.identity is not 64 hexadecimal digits, so nobody is root; set it to what \
                 `kesbox identity of` prints, or to `disabled`"
                    .to_owned(),
            );
        }
        warnings.extend(rules.warnings());
        warnings
    }
}

/// `IP:PORT`, or `:PORT` for every interface.
#[derive(Clone, Copy)]
pub struct Address(pub SocketAddr);

impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let host = if text.starts_with(':') { "0.0.0.0" } else { "" };
        let address = format!("{host}{text}").parse();
        address.map(Self).map_err(|_| format!("{} is neither IP:PORT nor :PORT", Quoted(text)))
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(rename = "version")]
    _version: Option<Version>,
    address: Option<Scalar<Address>>,
    admin: Option<Admin>,
    tls: tls::Section,
    api: Option<api::Section>,
    transit: Option<transit::Section>,
    state: Option<Scalar<PathBuf>>,
    hsm: Option<hsm::Section>,
    keystore: keystore::Section,
    backup: Option<backup::Section>,
    cache: Option<keystore::CacheSection>,
    bundles: Option<bundles::Section>,
    policy: Option<policy::Section>,
    keys: Option<Vec<DeclaredKey>>,
    audit: Option<log::AuditSection>,
    log: Option<log::Section>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Version {
    V1,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Admin {
    identity: Option<Scalar<String>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct DeclaredKey {
    name: Scalar<String>,
}

impl File {
    fn into_config(self, path: PathBuf) -> Result<Config> {
        let base = files::folder_of(&path);
        let policies = policy::sources(self.policy.unwrap_or_default());
        ensure!(
            self.bundles.is_none() || policies.is_empty(),
            "both `bundles` and `policy` are set; move the inline policies into a bundle"
        );
        let mut keys = BTreeSet::new();
        for DeclaredKey { name: Scalar(name) } in self.keys.unwrap_or_default() {
            ensure!(is_valid_name(&name), "keys: {} is not a valid key name", Quoted(&name));
            ensure!(keys.insert(name.clone()), "keys: {name} is listed twice");
        }
        let hsm = self.hsm.context("no `hsm` section; master keys are always wrapped by an HSM")?;
        let (hsms, next_hsm) = hsm.settings(base)?;
        Ok(Config {
            address: self.address.map_or(([0, 0, 0, 0], 7373).into(), |Scalar(address)| address.0),
            api: ApiSettings::new(self.api.unwrap_or_default())?,
            transit_mounts: self.transit.unwrap_or_default().mounts()?,
            state: base.join(self.state.map_or("state".into(), |Scalar(state)| state)),
            hsms,
            next_hsm,
            store_files: self.keystore.files(base),
            store: self.keystore.settings(base)?,
            backup: self.backup.map(|backup| backup.settings(base)).transpose()?,
            cache: self.cache.unwrap_or_default().settings(),
            bundles: self.bundles.map(|bundles| bundles.settings(base)).transpose()?,
            policies,
            keys,
            audit: self.audit.unwrap_or_default().settings(base)?,
            log: self.log.unwrap_or_default().settings(),
            root: self.admin.and_then(|admin| admin.identity).map(Scalar::into_inner),
            tls: self.tls,
            path,
        })
    }
}
