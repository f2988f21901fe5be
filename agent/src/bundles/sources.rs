//! The folder that people edit: `manifest.yaml` and `policies/NAME.yaml`, or the same in JSON.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use jiff::Timestamp;
use jiff::civil::Date;
use jiff::tz::Offset;
use kesbox_policy::{
    BundleError, Candidate, Identity, MAX_POLICIES, MAX_UNPACKED_SIZE, Manifest, PolicySource,
    Quoted, Unblock,
};
use kesbox_policy::{DeletedVersion, KeyRule, Purge};
use serde::de::Error;
use serde::{Deserialize, Deserializer};

use crate::config::scalar::read_yaml;
use crate::files::{self, Access, is_leftover, place};
use crate::inert::Inert;

const EXTENSIONS: [&str; 3] = ["yaml", "yml", "json"];
/// Enough to place the first mistakes without searching a large file once for each of thousands.
const PLACED_WARNINGS: usize = 100;

pub struct Built {
    pub candidate: Candidate,
    /// What was accepted but does nothing, each with its file and line.
    pub warnings: Vec<String>,
}

/// Builds the candidate of a source folder. Nothing but the files' meaning enters its digest.
pub fn build(folder: &Path) -> Result<Built> {
    build_at_commit(folder, None)
}

/// As [`build`], naming the commit: a file cannot hold the hash of the commit that holds it.
pub fn build_at_commit(folder: &Path, source_commit: Option<&str>) -> Result<Built> {
    let manifest_path = find_manifest(folder)?;
    let manifest = read_yaml::<ManifestSource>(&manifest_path)?.into_manifest(source_commit);
    let paths = policy_files(&folder.join("policies"))?;
    let mut policies = BTreeMap::new();
    for (name, path) in &paths {
        let policy = read_yaml::<Option<PolicySource>>(path)?;
        let empty = || place(path, None, "the file is empty; write the policy or remove the file");
        policies.insert(name.clone(), policy.with_context(empty)?);
    }

    let build = || {
        let candidate = Candidate::build(&manifest, policies)?;
        let rules = candidate.preview()?;
        rules.check_denials()?;
        Ok((candidate, rules))
    };
    let (candidate, rules) = build().map_err(|error| match &error {
        BundleError::Policy(cause) => {
            anyhow!(place(&paths[&cause.policy], cause.fault.text().as_deref(), &cause.fault))
        }
        BundleError::Manifest { field, .. } => {
            anyhow!(place(&manifest_path, Some(&format!("{field}:")), &error))
        }
        _ => error.into(),
    })?;

    let mut warnings = Vec::new();
    if manifest.root_identity().is_none() && !matches!(&*manifest.root, "disabled" | "_") {
        let root = Quoted(&manifest.root);
        let warning = format!("root {root} is not 64 hexadecimal digits, so nobody is root");
        warnings.push(place(&manifest_path, Some("root:"), warning));
    }
    if manifest.purge.iter().any(|entry| matches!(entry, Purge::Bare(_))) {
        let warning = "an ID alone permits no purge; `kesbox key versions NAME` prints the entries";
        warnings.push(place(&manifest_path, Some("purge:"), warning));
    }
    for policy in rules.policies() {
        for warning in policy.warnings() {
            let text = (warnings.len() < PLACED_WARNINGS).then(|| warning.text());
            warnings.push(place(&paths[policy.name()], text, &warning));
        }
    }
    Ok(Built { candidate, warnings })
}

/// Writes a source folder that builds to this manifest and these policies.
pub fn write(
    folder: &Path,
    manifest: &Manifest,
    policies: &BTreeMap<String, PolicySource>,
) -> Result<()> {
    // This also makes sure that the names are fit for file names.
    Candidate::build(manifest, policies.clone())?;
    let policy_folder = folder.join("policies");
    fs::create_dir_all(&policy_folder)
        .with_context(|| format!("cannot create {}", policy_folder.display()))?;
    let write =
        |path: PathBuf, yaml: String| files::write(&path, yaml.as_bytes(), Access::Everyone);
    for (name, policy) in policies {
        write(policy_folder.join(format!("{name}.yaml")), serde_saphyr::to_string(policy)?)?;
    }
    write(folder.join("manifest.yaml"), serde_saphyr::to_string(manifest)?)
}

/// The manifest as people write it. `created_at` is theirs to give, since a clock would make
/// each build differ.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ManifestSource {
    format: Option<u32>,
    kind: Option<String>,
    fleet: String,
    #[serde(deserialize_with = "whole_number")]
    version: u64,
    #[serde(deserialize_with = "date_or_time")]
    created_at: Timestamp,
    author: String,
    ticket: String,
    root: String,
    source_commit: Option<String>,
    framework_refs: Option<Vec<String>>,
    keys: Option<Vec<KeyRule>>,
    purge: Option<Vec<Purge>>,
    unblock: Option<Vec<Unblock>>,
    resumes: Option<String>,
}

impl ManifestSource {
    fn into_manifest(self, source_commit: Option<&str>) -> Manifest {
        let text = |text: &str| text.trim().to_owned();
        let id = |id: &str| id.trim().to_ascii_lowercase();
        let each = |list: Option<Vec<String>>, spell: &dyn Fn(&str) -> String| -> BTreeSet<_> {
            list.iter().flatten().map(|item| spell(item)).collect()
        };
        let purge = self.purge.into_iter().flatten().map(|entry| match entry {
            Purge::Version(it) => {
                Purge::Version(DeletedVersion { deletion: id(&it.deletion), ..it })
            }
            Purge::Bare(bare) => Purge::Bare(id(&bare)),
        });
        let unblock = self.unblock.into_iter().flatten();
        Manifest {
            format: self.format.unwrap_or(Manifest::FORMAT),
            kind: text(self.kind.as_deref().unwrap_or(Manifest::POLICY)),
            fleet: text(&self.fleet),
            version: self.version,
            created_at: self.created_at,
            author: text(&self.author),
            ticket: text(&self.ticket),
            root: self.root.parse().map_or(text(&self.root), |root: Identity| root.to_string()),
            source_commit: source_commit.or(self.source_commit.as_deref()).map(text),
            framework_refs: each(self.framework_refs, &text),
            keys: self.keys.into_iter().flatten().collect(),
            purge: purge.collect(),
            unblock: unblock.map(|entry| Unblock { block: id(&entry.block), ..entry }).collect(),
            resumes: self.resumes.as_deref().map(id),
        }
    }
}

/// A time without an offset would mean something else on each machine, so it is refused.
/// Templates and JSON writers often put it in quotes.
fn whole_number<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u64, D::Error> {
    let text = String::deserialize(deserializer)?;
    let refuse = |_| D::Error::custom(format!("version {} is not a whole number", Quoted(&text)));
    text.trim().parse().map_err(refuse)
}

fn date_or_time<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Timestamp, D::Error> {
    let text = String::deserialize(deserializer)?;
    let midnight = || Offset::UTC.to_timestamp(Date::strptime("%Y-%m-%d", text.trim())?.into());
    text.trim().parse().or_else(|_| midnight()).map_err(|_| {
        let expected = "a date such as 2027-01-31 or a time such as 2027-01-31T09:30:00Z";
        D::Error::custom(format!("created_at {} is not {expected}", Quoted(&text)))
    })
}

fn find_manifest(folder: &Path) -> Result<PathBuf> {
    let paths = EXTENSIONS.map(|extension| folder.join("manifest").with_extension(extension));
    let mut found = paths.into_iter().filter(|path| path.is_file());
    match (found.next(), found.next()) {
        (Some(only), None) => Ok(only),
        (Some(one), Some(two)) => bail!("keep one of {} and {}", one.display(), two.display()),
        (None, _) => bail!("{} is not a source folder: it has no manifest.yaml", folder.display()),
    }
}

/// Each policy's file. Whatever is neither a policy nor a known leftover is an error, so that no
/// policy is dropped in silence.
fn policy_files(folder: &Path) -> Result<BTreeMap<String, PathBuf>> {
    let unreadable = |path: &Path| format!("cannot read {}", Inert(path.display()));
    let (mut paths, mut total_size) = (BTreeMap::new(), 0);
    for entry in fs::read_dir(folder).with_context(|| unreadable(folder))? {
        let entry = entry.with_context(|| unreadable(folder))?;
        let (path, file_name) = (entry.path(), entry.file_name().to_string_lossy().into_owned());
        if is_leftover(&file_name) {
            continue;
        }
        let shown = Inert(path.display()).to_string();
        let metadata = fs::metadata(&path).with_context(|| unreadable(&path))?;
        let (name, extension) = file_name.rsplit_once('.').unwrap_or_default();
        ensure!(
            metadata.is_file() && EXTENSIONS.contains(&&*extension.to_ascii_lowercase()),
            "{shown} is not a policy file; name it NAME.yaml or NAME.json, or move it away"
        );
        if let Some(other) = paths.insert(name.to_owned(), path) {
            bail!("{shown} and {} define the same policy; keep one", Inert(other.display()));
        }
        total_size += metadata.len();
        ensure!(
            paths.len() <= MAX_POLICIES && total_size <= MAX_UNPACKED_SIZE,
            "{} is past the limit of {MAX_POLICIES} policies or {MAX_UNPACKED_SIZE} bytes",
            folder.display()
        );
    }
    Ok(paths)
}
