//! Giving an application or a person a policy of their own, from a template in the sources.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;
use kesbox_policy::{
    Candidate, Identity, IssuedClient, IssuedSource, PolicySource, Quoted, is_valid_name,
};
use serde_json::json;

use super::Folder;
use super::credentials::ClientCertificate;
use super::edit::Edit;
use super::fresh::{self, Readers};
use super::templates::OWN_KEYS;
use crate::bundles::sources;
use crate::config::scalar::parse_yaml;
use crate::files::{self, MIB};

pub struct NewClient<'a> {
    pub name: &'a str,
    pub template: &'a str,
    pub credential: Credential<'a>,
    pub author: Option<&'a str>,
    pub ticket: &'a str,
}

#[derive(Clone, Copy)]
pub enum Credential<'a> {
    /// A key pair that is made here.
    New,
    Certificate(&'a Path),
    /// Any certificate that this CA issues for this name.
    Issued {
        issuer: &'a Path,
        name: &'a str,
    },
}

pub struct Added {
    pub identity: Identity,
    /// The key that the node creates for an application.
    pub key: Option<String>,
    /// The private key and the certificate, if they were made here.
    pub made: Option<[PathBuf; 2]>,
}

impl NewClient<'_> {
    /// Changes the sources. The client gains nothing until their bundle is signed.
    pub fn add(&self, folder: &Folder) -> Result<Added> {
        let Self { name, .. } = *self;
        ensure!(is_valid_name(name), "{} must be 1 to 80 of A-Z a-z 0-9 _ -", Quoted(name));
        let present = sources::build(&folder.file(Folder::SOURCES))?.candidate;
        let (rules, template) = (present.preview()?, read_template(folder, self.template)?);
        let allows = parse_yaml::<Option<PolicySource>>(&template).context("the template")?;
        ensure!(allows.is_some_and(|it| !it.allow.is_empty()), "the template allows nothing");
        let key = template.contains(OWN_KEYS).then(|| format!("{name}-default"));
        // Or the rules of `shop`, which end in `shop-*`, would reach the keys of `shop-eu`.
        ensure!(
            key.as_ref().is_none_or(|key| is_valid_name(key) && !name.contains('-')),
            "an application's name has at most 72 characters and no hyphen; use _ instead"
        );
        let (config, manifest) = self.edits(folder, &present, key.as_deref())?;

        let is_new = matches!(self.credential, Credential::New);
        let made = is_new.then(|| ClientCertificate::waiting(folder, name));
        let taken = || format!("there is a policy {name} already; choose another name");
        let certificate = match self.credential {
            Credential::Certificate(path) => ClientCertificate::read(path)?,
            Credential::Issued { issuer, .. } => ClientCertificate::read_issuer(issuer)?,
            Credential::New => {
                let is_repeat = made.iter().flatten().any(|file| file.exists());
                ensure!(is_repeat || rules.policy(name).is_none(), taken());
                ClientCertificate::make(folder, name)?
            }
        };
        let (identity, holder) = match self.credential {
            Credential::Issued { name: listed, .. } => by_issuer(name, listed, &certificate.pem)?,
            _ => (certificate.identity, by_key(name, certificate.identity)),
        };
        let (path, text) = (policy_file(folder, name), policy_text(&template, name, &holder));
        if rules.policy(name).is_some() {
            ensure!(path.exists() && fresh::is_absent_or(&path, &text)?, taken());
            return Ok(Added { identity, key, made });
        }
        let policy: PolicySource = parse_yaml(&text).context("the template")?;
        let policies = rules.policies().map(|it| (it.name().to_owned(), it.source().clone()));
        let policies = policies.chain([(name.to_owned(), policy)]).collect();
        let mut next = present.manifest().clone();
        next.ticket = self.ticket.into();
        next.author = self.author.map_or(next.author, str::to_owned);
        Candidate::build(&next, policies)?.preview()?.check_denials()?;

        certificate.admit(folder, name)?;
        manifest.save()?;
        config.map(Edit::save).transpose()?;
        fresh::create(&path, &text, Readers::Everyone)?;
        Ok(Added { identity, key, made })
    }

    /// The key is protected, since an application's data is lost with it.
    fn edits(
        &self,
        folder: &Folder,
        present: &Candidate,
        key: Option<&str>,
    ) -> Result<(Option<Edit>, Edit)> {
        let mut manifest = Edit::of(&folder.file(Folder::SOURCES).join("manifest.yaml"))?;
        manifest.set("version", present.manifest().version.saturating_add(1))?;
        manifest.set("created_at", format!("{:.0}", Timestamp::now()))?;
        manifest.set("ticket", self.ticket)?;
        self.author.map(|author| manifest.set("author", author)).transpose()?;
        let Some(key) = key else { return Ok((None, manifest)) };
        manifest.include("keys", &format!("{{match: {key}, protect: true}}"))?;
        let mut config = Edit::of(&folder.file(Folder::CONFIG))?;
        config.include("keys", &format!("name: {key}"))?;
        Ok((Some(config), manifest))
    }
}

pub(super) fn template_file(folder: &Folder, name: &str) -> PathBuf {
    folder.file(Folder::SOURCES).join(format!("templates/{name}.yaml"))
}

pub(super) fn policy_file(folder: &Folder, name: &str) -> PathBuf {
    folder.file(Folder::SOURCES).join(format!("policies/{name}.yaml"))
}

pub(super) fn policy_text(template: &str, name: &str, holder: &str) -> String {
    let rules = template.trim_end().replace(OWN_KEYS, &format!("{name}-"));
    format!("{rules}\n{holder}")
}

pub(super) fn by_key(label: &str, identity: Identity) -> String {
    format!("identities:\n  - \"{identity}\"\nlabels:\n  \"{identity}\": \"{label}\"\n")
}

fn by_issuer(label: &str, name: &str, issuer: &str) -> Result<(Identity, String)> {
    let entry = IssuedSource { name: name.into(), issuer: issuer.into(), label: None };
    let (identity, name) = (IssuedClient::new(&entry)?.identity, json!(name));
    let issuer = issuer.trim_end().replace('\n', "\n      ");
    let fields = format!("name: {name}\n    label: \"{label}\"\n    issuer: |\n      {issuer}");
    Ok((identity, format!("issued:\n  - {fields}\n")))
}

fn read_template(folder: &Folder, name: &str) -> Result<String> {
    let path = template_file(folder, name);
    if is_valid_name(name) && path.exists() {
        return files::read_text(&path, MIB);
    }
    let templates = folder.file(Folder::SOURCES).join("templates");
    let entries = templates.read_dir().into_iter().flatten().flatten();
    let name_of = |file: std::fs::DirEntry| {
        Some(file.file_name().to_str()?.strip_suffix(".yaml")?.to_owned())
    };
    let mut known = Vec::from_iter(entries.filter_map(name_of));
    known.sort();
    bail!("{} has no template {}; it has {}", templates.display(), Quoted(name), known.join(", "))
}
