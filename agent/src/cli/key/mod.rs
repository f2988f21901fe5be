//! `kesbox key`: the life of master keys.

mod data;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use kesbox_policy::Operation;
use serde::de::DeserializeOwned;
use serde_json::json;

use super::input;
use super::ls::Listing;
use super::output::{self, Format, Inert};
use crate::client::{ConnectionArgs, Method, route};
use crate::wire::{KeyInfo, KeyVersions, VersionChoice, VersionState};

#[derive(clap::Subcommand)]
pub enum KeyCommand {
    /// Create master keys
    Create(SomeKeys),
    /// Create an AES256 master key from 32 bytes of your own
    Import(Import),
    /// Describe a key
    Info(OneKey),
    /// List keys
    #[command(alias = "list")]
    Ls(Listing),
    /// Delete keys; `restore` brings them back
    #[command(alias = "delete")]
    Rm(SomeKeys),
    /// Generate a data key
    Dek(data::Generate),
    /// Encrypt a short message
    Encrypt(data::Encrypt),
    /// Decrypt a message or a data key
    Decrypt(data::Decrypt),
    /// Encrypt a ciphertext again under the newest version, without revealing it
    Rewrap(data::Rewrap),
    /// Give a key a new version; the earlier ones still decrypt
    Rotate(OneKey),
    /// List a key's versions, deleted ones included
    Versions(OneKey),
    /// Bring back the deleted versions of a key
    Restore(Restore),
    /// Destroy deleted versions for good, and with them all that they encrypted
    Purge(Purge),
}

impl KeyCommand {
    pub fn run(self) -> Result<()> {
        match self {
            Self::Create(keys) => keys.each(Method::POST, Operation::KeyCreate, "create"),
            Self::Import(command) => command.run(),
            Self::Info(key) => key.describe(),
            Self::Ls(listing) => listing.run(Operation::KeyList),
            Self::Rm(keys) => keys.each(Method::DELETE, Operation::KeyDelete, "delete"),
            Self::Dek(command) => command.run(),
            Self::Encrypt(command) => command.run(),
            Self::Decrypt(command) => command.run(),
            Self::Rewrap(command) => command.run(),
            Self::Rotate(key) => key.rotate(),
            Self::Versions(key) => key.versions(),
            Self::Restore(command) => command.run(),
            Self::Purge(command) => command.run(),
        }
    }
}

#[derive(clap::Args)]
pub struct SomeKeys {
    /// Taken in order, up to the first failure
    #[arg(value_name = "NAME", required = true)]
    names: Vec<String>,

    #[command(flatten)]
    connection: ConnectionArgs,
}

impl SomeKeys {
    fn each(self, method: Method, operation: Operation, verb: &str) -> Result<()> {
        let client = self.connection.connect()?;
        for name in &self.names {
            client
                .send(method.clone(), &route(operation, name), Vec::new())
                .with_context(|| format!("cannot {verb} key '{}'", Inert(name)))?;
        }
        Ok(())
    }
}

#[derive(clap::Args)]
pub struct OneKey {
    /// The master key
    name: String,

    #[command(flatten)]
    format: Format,

    #[command(flatten)]
    connection: ConnectionArgs,
}

impl OneKey {
    fn describe(self) -> Result<()> {
        self.print(&self.connection.connect()?.get(&route(Operation::KeyDescribe, &self.name))?)
    }

    fn rotate(self) -> Result<()> {
        let client = self.connection.connect()?;
        self.print(&client.post_bytes(&route(Operation::KeyRotate, &self.name), Vec::new())?)
    }

    fn print(&self, key: &KeyInfo) -> Result<()> {
        if self.format.json {
            return output::print_json(key);
        }
        self.format.rows(&[
            ("Name", &key.name),
            ("Algorithm", &key.algorithm),
            ("Date", &output::date(key.created_at)),
            ("Owner", &key.created_by),
        ])
    }

    fn versions(self) -> Result<()> {
        let path = route(Operation::KeyVersions, &self.name);
        self.print_versions(self.connection.connect()?.get(&path)?)
    }

    fn post_versions<T: DeserializeOwned>(
        &self,
        operation: Operation,
        versions: Vec<String>,
    ) -> Result<T> {
        self.connection.connect()?.post(&route(operation, &self.name), &VersionChoice { versions })
    }

    fn print_versions(&self, key: KeyVersions) -> Result<()> {
        if self.format.json {
            return output::print_json(&key);
        }
        let rows = key.versions.into_iter().map(|version| {
            let state = match version.state {
                VersionState::Current => "current",
                VersionState::Previous => "previous",
                VersionState::Deleted => "deleted",
            };
            let deleted = version.deleted_at.map(output::date).unwrap_or_default();
            [version.id, state.into(), version.algorithm, output::date(version.created_at), deleted]
        });
        let heading = ["Version", "State", "Algorithm", "Created", "Deleted"];
        self.format.table(heading, &rows.collect::<Vec<_>>())
    }
}

#[derive(clap::Args)]
pub struct Import {
    /// The new master key
    name: String,

    /// 32 bytes in base64 [default: standard input]
    key: Option<String>,

    #[command(flatten)]
    connection: ConnectionArgs,
}

impl Import {
    fn run(self) -> Result<()> {
        let client = self.connection.connect()?;
        let key = input::decode_base64(&input::text_or_stdin(self.key, "key")?, "key")?;
        ensure!(key.len() == 32, "the key is {} bytes; it must be 32, in base64", key.len());
        let body = json!({"key": BASE64_STANDARD.encode(&*key), "cipher": "AES256"});
        let path = route(Operation::KeyImport, &self.name);
        client.send(Method::POST, &path, serde_json::to_vec(&body)?).map(drop)
    }
}

#[derive(clap::Args)]
pub struct Restore {
    #[command(flatten)]
    key: OneKey,

    /// IDs of deleted versions, as `key versions` lists them [default: all]
    #[arg(value_name = "VERSION", help_heading = None)]
    versions: Vec<String>,
}

impl Restore {
    fn run(self) -> Result<()> {
        self.key.print(&self.key.post_versions(Operation::KeyRestore, self.versions)?)
    }
}

#[derive(clap::Args)]
pub struct Purge {
    #[command(flatten)]
    key: OneKey,

    /// IDs of deleted versions, as `key versions` lists them
    #[arg(value_name = "VERSION", required = true, help_heading = None)]
    versions: Vec<String>,
}

impl Purge {
    fn run(self) -> Result<()> {
        let destroyed = self.key.post_versions(Operation::KeyPurge, self.versions)?;
        if !self.key.format.json {
            output::print_line("Destroyed:")?;
        }
        self.key.print_versions(destroyed)
    }
}
