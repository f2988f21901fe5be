//! The first step: every file that a node and its policy sources need.

use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use jiff::Timestamp;
use kesbox_policy::Role;
use serde_json::json;
use zeroize::Zeroizing;

use super::client::{by_key, policy_file, policy_text, template_file};
use super::credentials::{ClientCertificate, make_pair};
use super::fresh::{self, Readers};
use super::package::{self, SAMPLE_CONFIG};
use super::{Folder, Plan, ROLES, templates};
use crate::client::CertificateSpec;
use crate::files::Access;

const OWN_PIN: &str = "secrets/pin";

/// The configuration is written last.
pub fn is_scaffolded(folder: &Folder) -> Result<bool> {
    Ok(!fresh::is_absent_or(&folder.file(Folder::CONFIG), SAMPLE_CONFIG)?)
}

/// Refuses a folder in which someone has set up a node in another way.
pub fn check_vacant(folder: &Folder) -> Result<()> {
    let names = [Folder::TRUST, Folder::SOURCES, Folder::CASES, Folder::BUNDLE, Folder::ARTIFACTS];
    let names = names.into_iter().chain([Folder::HANDOVER, Folder::SHARES, Folder::ONCE_PUBLIC]);
    let mut paths = Vec::from_iter(names.map(|name| folder.file(name)));
    paths.extend(ROLES.map(|role| folder.file(Folder::CLIENTS).join(format!("{role}.crt"))));
    paths.extend(is_scaffolded(folder)?.then(|| folder.file(Folder::CONFIG)));
    for path in paths {
        let remedy = "setup overwrites nothing; move it away, or name another folder with --dir";
        ensure!(!path.exists(), "{} exists, and {remedy}", path.display());
    }
    Ok(())
}

/// `given_pin` is from a flag. `ask_pin` is called if there is none, and none in place either.
pub fn scaffold(
    folder: &Folder,
    plan: &Plan,
    given_pin: Option<Zeroizing<String>>,
    ask_pin: impl FnOnce() -> Result<Zeroizing<String>>,
) -> Result<()> {
    if folder.is_packaged() && !folder.has(Folder::PLAN)? {
        package::check(plan)?;
    }
    let pin = match given_pin {
        None if !pin_file(folder).try_exists()? => Some(ask_pin()?),
        given => given,
    };
    pin.map(|pin| keep_pin(folder, &pin)).transpose()?;
    plan.save(folder)?;

    if let Some(server) = &folder.server_user {
        package::prepare(folder, plan, server)?;
    }
    server_certificate(folder, plan)?;
    fresh::create(&folder.file(Folder::TRUST), &plan.trust()?.to_json(), Readers::Everyone)?;
    fresh::create_folder(&folder.file(Folder::ARTIFACTS))?;
    sources(folder, plan)?;
    // Without the package it holds the HSM's variables, which may be credentials.
    let access = if folder.is_packaged() { Access::Everyone } else { Access::Owner };
    let text = config(folder, plan);
    fresh::create_over_sample(&folder.file(Folder::CONFIG), SAMPLE_CONFIG, &text, access)
}

/// Refuses if another PIN is in place.
pub fn keep_pin(folder: &Folder, pin: &str) -> Result<()> {
    fresh::create(&pin_file(folder), pin, Readers::Only(None))
}

pub(super) fn pin_file(folder: &Folder) -> PathBuf {
    if folder.is_packaged() { package::PIN.into() } else { folder.file(OWN_PIN) }
}

fn server_certificate(folder: &Folder, plan: &Plan) -> Result<()> {
    let mut spec = CertificateSpec {
        common_name: Some(format!("kesbox {}", plan.fleet)),
        addresses: vec![Ipv4Addr::LOCALHOST.into()],
        ..Default::default()
    };
    for host in &plan.hosts {
        match host.parse::<IpAddr>() {
            Ok(address) => spec.addresses.push(address),
            Err(_) => spec.host_names.push(host.clone()),
        }
    }
    let [key, cert] = [Folder::SERVER_KEY, Folder::SERVER_CERT].map(|name| folder.file(name));
    make_pair(&key, &cert, spec, Readers::Only(folder.server_user.as_ref().map(|user| user.gid)))
}

fn sources(folder: &Folder, plan: &Plan) -> Result<()> {
    let create = |path: PathBuf, text: &str| fresh::create(&path, text, Readers::Everyone);
    for (name, text) in templates::all() {
        create(template_file(folder, name), &text)?;
        if ROLES.contains(&name) {
            let certificate = ClientCertificate::make(folder, name)?;
            certificate.admit(folder, name)?;
            let holder = by_key(name, certificate.identity);
            create(policy_file(folder, name), &policy_text(&text, name, &holder))?;
        }
    }
    create(folder.file(Folder::CASES), templates::CASES)?;

    let manifest = folder.file(Folder::SOURCES).join("manifest.yaml");
    let (fleet, author) = (json!(plan.fleet), json!(plan.holder_of(Role::Primary)?));
    let text = format!(
        "fleet: {fleet}\nversion: 1\ncreated_at: {:.0}\nauthor: {author}\nticket: setup\n\
         root: disabled\n",
        Timestamp::now()
    );
    // An interrupted run's would differ in its date.
    if manifest.exists() { Ok(()) } else { create(manifest, &text) }
}

/// Every answer is written as JSON, which YAML reads as the same text.
fn config(folder: &Folder, plan: &Plan) -> String {
    let (state, worker) = match folder.is_packaged() {
        true => (package::STATE, format!("socket: {}", package::SOCKET)),
        false => {
            let module = json!(plan.module);
            let env = serde_json::Value::from_iter(plan.hsm_env.iter().cloned());
            ("state", format!("module: {module}\n  pin_file: {OWN_PIN}\n  env: {env}"))
        }
    };
    let separator = if plan.token.ends_with(':') { "" } else { ";" };
    let key = json!(format!("{}{separator}object=wrap-1", plan.token));
    let [address, fleet, copy] = [json!(plan.address), json!(plan.fleet), json!(plan.copy_to)];
    format!(
        "# Begun by `kesbox setup`. Relative paths start from this folder.\n\
         version: v1\n\
         address: {address}\n\
         admin: {{identity: disabled}}\n\
         tls: {{key: {}, cert: {}, ca: {}}}\n\
         state: {state}\n\
         hsm:\n  key: {key}\n  {worker}\n\
         keystore:\n  sqlite: {{path: {state}/keys.db}}\n\
         backup:\n  to: {copy}\n\
         bundles: {{fleet: {fleet}, trust: {}, store: {}, poll: 2s}}\n",
        Folder::SERVER_KEY,
        Folder::SERVER_CERT,
        Folder::CLIENTS,
        Folder::TRUST,
        Folder::ARTIFACTS,
    )
}
