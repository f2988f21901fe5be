//! `kesbox setup add`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use kesbox_policy::Role;

use super::{PUBLISH, artifacts_of, build_bundle, say_how_to_sign};
use crate::bundles::read_bundle;
use crate::cli::output::{print_line, print_rows};
use crate::config::Config;
use crate::setup::{Credential, Folder, NewClient, is_scaffolded};

#[derive(clap::Args)]
pub struct Add {
    /// The name of the new policy. An application's keys are those that begin with NAME-
    name: String,

    /// A file in sources/templates: app, minio, kubernetes, vault, sops, opentofu, seaweedfs or
    /// ceph, or for a person admin, on-call or auditor
    #[arg(long = "as", value_name = "TEMPLATE")]
    template: String,

    /// The client's own certificate [default: make a key and a certificate]
    #[arg(long, value_name = "FILE")]
    cert: Option<PathBuf>,

    /// Instead of one key, trust this CA to certify the client's keys
    #[arg(long, value_name = "FILE", requires = "san", conflicts_with = "cert")]
    issuer: Option<PathBuf>,

    /// The URI or DNS name that the CA puts in the client's certificates
    #[arg(long, value_name = "NAME", requires = "issuer", conflicts_with = "cert")]
    san: Option<String>,

    /// The primary signer who will sign this change [default: as for the last]
    #[arg(long)]
    author: Option<String>,

    /// What the change answers to [default: add NAME]
    #[arg(long)]
    ticket: Option<String>,
}

impl Add {
    pub fn run(self, folder: &Folder) -> Result<()> {
        let path = folder.path().display();
        ensure!(is_scaffolded(folder)?, "{path} has no node; run `kesbox setup` first");
        refuse_to_lose_signatures(folder)?;
        let client = NewClient {
            name: &self.name,
            template: &self.template,
            credential: match (&self.cert, &self.issuer, &self.san) {
                (Some(path), ..) => Credential::Certificate(path),
                (None, Some(issuer), Some(name)) => Credential::Issued { issuer, name },
                _ => Credential::New,
            },
            author: self.author.as_deref(),
            ticket: &self.ticket.unwrap_or_else(|| format!("add {}", self.name)),
        };
        let added = client.add(folder)?;
        let digest = build_bundle(folder)?;

        let mut rows = vec![("Identity", added.identity.to_string())];
        rows.extend(added.key.map(|key| ("Master key", key)));
        let files =
            ["Private key", "Certificate"].into_iter().zip(added.made.into_iter().flatten());
        let files = files.chain([("Server's CA", folder.file(Folder::SERVER_CERT))]);
        rows.extend(files.map(|(label, path)| (label, path.display().to_string())));
        print_rows(&rows)?;
        say_how_to_sign(folder, &digest)?;
        print_line(format_args!("\nThen put the signed bundle back, and run there:\n  {PUBLISH}"))
    }
}

/// The new bundle takes the file's place, and a signed change would wait for it unnoticed.
fn refuse_to_lose_signatures(folder: &Folder) -> Result<()> {
    let path = folder.file(Folder::BUNDLE);
    let Some(bundle) = path.try_exists()?.then(|| read_bundle(&path)).transpose()? else {
        return Ok(());
    };
    if Role::BOTH.iter().all(|&role| bundle.signature(role).is_none()) {
        return Ok(());
    }
    let (manifest, config) = (bundle.manifest(), Config::load(&folder.file(Folder::CONFIG))?);
    let published = artifacts_of(&config)?.published(&manifest.fleet)?;
    ensure!(
        published.is_some_and(|it| it.manifest().version >= manifest.version),
        "{} has been signed and is not published; publish it or delete it first",
        path.display()
    );
    Ok(())
}
