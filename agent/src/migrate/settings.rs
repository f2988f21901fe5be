//! The kesbox configuration that means what a KES configuration meant.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use jiff::Timestamp;
use kesbox_policy::{Identity, Manifest, Operation, PolicySource, Quoted, Rules};
use serde::Serialize;
use serde_json::{Value, json};

use super::kes_config::{Others, Settings, Text};
use super::rules::{self, Matching};
use crate::bundles::sources;
use crate::config::Config;
use crate::config::scalar::{Switch, read_yaml};
use crate::files::{self, Access};
use crate::routes::{MINIO_RULES, route};

/// What decides a KES configuration's meaning but is not in the file, and one choice.
#[derive(clap::Args, Default)]
pub struct KesFacts {
    /// KES is release 2023-10-03 or older: its rules are shell globs, and --auth defaults to on
    #[arg(long, requires = "write_config")]
    pub old_kes: bool,

    /// The --auth flag that KES obeys; releases from 2023-11-09 ignore theirs
    #[arg(long, value_name = "on|off", requires = "write_config")]
    pub auth: Option<Switch>,

    /// An application runs as KES's admin: disable root, and give it a policy of this name
    #[arg(long, value_name = "NAME", requires = "write_config")]
    pub root_as_policy: Option<String>,
}

/// A translated configuration.
pub struct Equivalent {
    file: File,
    root: Option<Identity>,
    /// Everything that works differently, for the operator to read.
    pub notes: Vec<String>,
}

/// Where Debian and its relatives keep the system's roots.
const SYSTEM_ROOTS: &str = "/etc/ssl/certs/ca-certificates.crt";

const HEADER: &str = "\
# Written by `kesbox migrate`. Set `hsm` to your own token before `kesbox init`.
# To sign the policies, replace `policy` with `bundles`, and build the folder policy-sources.
";

#[derive(Serialize)]
struct File {
    #[serde(flatten)]
    settings: Value,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    policy: BTreeMap<String, PolicySource>,
}

impl Equivalent {
    pub fn of(kes_config: &Path, facts: &KesFacts) -> Result<Self> {
        let kes: Settings = read_yaml(kes_config)?;
        Self::translate(kes, facts).with_context(|| kes_config.display().to_string())
    }

    /// Writes `config.yml` and `policy-sources/`, and replaces neither.
    pub fn write(&self, folder: &Path) -> Result<[PathBuf; 2]> {
        let paths = ["config.yml", "policy-sources"].map(|name| folder.join(name));
        for path in &paths {
            ensure!(!path.exists(), "{} exists; remove it or name another folder", path.display());
        }
        let [config, policy_sources] = &paths;
        files::create_private_folder(folder)?;
        let text = HEADER.to_owned() + &serde_saphyr::to_string(&self.file)?;
        // It may hold the password of the TLS key.
        files::write(config, text.as_bytes(), Access::Owner)?;
        let manifest =
            Manifest::new("default", 1, Timestamp::now(), "kesbox migrate", "none", self.root);
        sources::write(policy_sources, &manifest, &self.file.policy)?;
        Config::load(config).context("the configuration was written, but needs mending")?;
        Ok(paths)
    }

    fn translate(mut kes: Settings, facts: &KesFacts) -> Result<Self> {
        let mut notes = Vec::new();
        let matching = if facts.old_kes { Matching::Glob } else { Matching::Prefix };
        if !facts.old_kes {
            notes.push(
                "the file is read as KES from 2023-11-09 reads it; an older release grants less \
                 with the same file, so for one of those add --old-kes or --auth"
                    .into(),
            );
        }
        let mut policy = BTreeMap::new();
        for (name, source) in kes.policy.iter() {
            policy.insert(name.clone(), rules::translate(name, source, matching, &mut notes)?);
        }
        let root = root(&kes, facts, &mut policy, &mut notes)?;
        for policy in Rules::new(root, policy.clone())?.policies() {
            let name = Quoted(policy.name());
            notes.extend(
                policy.warnings().iter().map(|warning| format!("policy {name}: {warning}")),
            );
        }

        let expiry = &kes.cache.expiry;
        let mut settings = json!({
            "version": "v1",
            "address": kes.address.get(),
            "admin": {"identity": root.map_or("disabled".into(), |root| root.to_string())},
            "tls": tls(&kes, facts, &mut notes)?,
            "api": api(&kes, &mut notes),
            "cache": {"expiry": {
                "any": expiry.any.get(),
                "unused": expiry.unused.get(),
                "offline": expiry.offline.get(),
            }},
            "log": {"error": kes.log.error.get(), "audit": kes.log.audit.get()},
            "state": "state",
            "hsm": {
                "module": "libsofthsm2.so",
                "key": "pkcs11:token=kesbox;object=wrap-1",
                "pin_file": "hsm.pin",
            },
            "keystore": {"sqlite": {"path": "keys.db"}},
        });
        drop_unset(&mut settings);

        if !kes.keys.declared.is_empty() {
            notes.push(
                "keys is left out: those keys move with the rest, and a kesbox started before the \
                 move would create different ones under their names"
                    .into(),
            );
        }
        kes.others.retain(|name, _| !matches!(name.as_str(), "version" | "keystore"));
        note_unknown("", &kes.others, &mut notes);
        Ok(Self { file: File { settings, policy }, root, notes })
    }
}

fn root(
    kes: &Settings,
    facts: &KesFacts,
    policies: &mut BTreeMap<String, PolicySource>,
    notes: &mut Vec<String>,
) -> Result<Option<Identity>> {
    let text = kes.admin.identity.get().or(kes.root.get()).context(
        "admin.identity is not set; copy KES's --root flag into it, or set it to `disabled`",
    )?;
    let mut root: Option<Identity> = text.parse().ok();
    if rules::is_respelt_hash(text) {
        notes.push(format!("root is disabled: {} matches no client in KES", Quoted(text)));
        root = None;
    }
    let Some(name) = &facts.root_as_policy else {
        notes.extend(root.map(|root| {
            format!(
                "root is {root}, which no policy limits. If an application such as MinIO runs as \
                 it, add --root-as-policy NAME to disable root and allow it only {}",
                MINIO_RULES.join(", ")
            )
        }));
        return Ok(root);
    };
    let root =
        root.context("--root-as-policy has no identity to work on: KES's admin is disabled")?;
    let policy = PolicySource {
        allow: MINIO_RULES.map(String::from).into(),
        identities: vec![root.to_string()],
        ..PolicySource::default()
    };
    ensure!(policies.insert(name.clone(), policy).is_none(), "policy {} exists", Quoted(name));
    notes.push(format!("root is disabled, and {root} now has the policy {}", Quoted(name)));
    Ok(None)
}

/// `auth` is always spelt out, because its default is off in KES and on here.
fn tls(kes: &Settings, facts: &KesFacts, notes: &mut Vec<String>) -> Result<Value> {
    let tls = &kes.tls;
    let in_file = tls.auth.get().map(str::parse::<Switch>).transpose();
    let in_file = in_file.map_err(|error| anyhow!("tls.auth: {error}"))?;
    let verifies = facts.auth.or(in_file).map_or(facts.old_kes, |Switch(on)| on);
    // KES starts from its working directory, and kesbox from the file's folder.
    let absolute = |path: &Text| path.path().map(std::path::absolute).transpose();

    let (ca, note) = match (verifies, absolute(&tls.ca)?) {
        (false, _) => {
            (None, "tls.auth is off, as in KES: a client's issuer and dates are not checked")
        }
        (true, Some(ca)) => (
            Some(ca),
            "tls.auth is on: only tls.ca is trusted, where KES also trusts the system's roots",
        ),
        (true, None) => (
            Some(SYSTEM_ROOTS.into()),
            "tls.auth is on: tls.ca is set to the system's roots, which KES trusts; narrow it to your clients' CA",
        ),
    };
    notes.push(note.into());
    if tls.proxy.identities.iter().any(|identity| identity.get().is_some()) {
        notes.push(
            "tls.proxy is left out: kesbox, like KES from 2023-10-24, takes no identity from a \
             header; have the proxy pass TCP through"
                .into(),
        );
    }
    note_unknown("tls.", &tls.others, notes);
    Ok(json!({
        "key": absolute(&tls.key)?.context("tls.key is not set; copy KES's --key flag into it")?,
        "cert": absolute(&tls.cert)?.context("tls.cert is not set; copy KES's --cert flag into it")?,
        "password": tls.password.as_ref().filter(|password| !password.is_empty()),
        "auth": if verifies { "on" } else { "off" },
        "ca": ca,
    }))
}

fn api(kes: &Settings, notes: &mut Vec<String>) -> Value {
    let mut routes = json!({});
    for (path, settings) in kes.api.iter() {
        let is_kes_route =
            |operation: &Operation| operation.path() == path && !operation.must_be_spelled_out();
        let Some(operation) = Operation::ALL.into_iter().find(is_kes_route) else {
            notes.push(format!("api {} is left out: it names no route of KES", Quoted(path)));
            continue;
        };
        let (wants_open, may_be_open) = (settings.skip_auth.0.0.0, route(operation).may_be_open);
        if wants_open && !may_be_open {
            notes.push(format!(
                "api {path}: skip_auth is left out, since only ready, status, metrics and api can \
                 be opened; its callers now need a certificate and a policy"
            ));
        }
        let skip_auth = (wants_open && may_be_open).then_some(true);
        routes[path] = json!({"skip_auth": skip_auth, "timeout": settings.timeout.get()});
    }
    routes
}

fn note_unknown(section: &str, others: &Others, notes: &mut Vec<String>) {
    let note =
        |name| format!("{} is left out: KES ignores it", Quoted(&format!("{section}{name}")));
    notes.extend(others.keys().map(note));
}

/// Removes nulls, and the sections that this leaves empty.
fn drop_unset(value: &mut Value) {
    if let Value::Object(section) = value {
        section.values_mut().for_each(drop_unset);
        section.retain(|_, value| !value.is_null() && *value != json!({}));
    }
}
