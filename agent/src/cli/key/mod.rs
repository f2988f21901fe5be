//! `kesbox key`: the life of master keys.

mod data;
mod several;
mod versions;

use anyhow::{Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use kesbox_policy::Operation;
use serde_json::json;

use self::several::SomeKeys;
use self::versions::{Restore, SomeVersions};
use super::input;
use super::ls::Listing;
use super::output::{self, Format};
use crate::client::{Client, ConnectionArgs, Method, route};
use crate::wire::{DETAILS_HEADER, KeyInfo};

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
    Ls {
        /// List the keys that are deleted and can be restored
        #[arg(long)]
        deleted: bool,
        #[command(flatten)]
        listing: Listing,
    },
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
    Rotate {
        /// Replace the HMAC key too. Every HMAC changes, for good
        #[arg(long)]
        hmac: bool,
        #[command(flatten)]
        key: OneKey,
    },
    /// List a key's versions, deleted ones included
    Versions(OneKey),
    /// Disable older versions of a key; `restore` brings them back
    Retire(SomeVersions),
    /// Bring back deleted or retired versions of a key
    Restore(Restore),
    /// Destroy deleted versions for good, and with them all that they encrypted
    Purge(SomeVersions),
}

impl KeyCommand {
    pub fn run(self) -> Result<()> {
        match self {
            Self::Create(keys) => keys.create(),
            Self::Import(command) => command.run(),
            Self::Info(key) => key.describe(),
            Self::Ls { deleted: false, listing } => listing.run(Operation::KeyList),
            Self::Ls { deleted: true, listing } => listing.run(Operation::KeyListDeleted),
            Self::Rm(keys) => keys.delete(),
            Self::Dek(command) => command.run(),
            Self::Encrypt(command) => command.run(),
            Self::Decrypt(command) => command.run(),
            Self::Rewrap(command) => command.run(),
            Self::Rotate { hmac: false, key } => key.rotate(Operation::KeyRotate),
            Self::Rotate { hmac: true, key } => key.rotate(Operation::KeyRotateHmac),
            Self::Versions(key) => versions::show(&key),
            Self::Retire(versions) => versions.retire(),
            Self::Restore(command) => command.run(),
            Self::Purge(versions) => versions.purge(),
        }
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
        let key = details_of(&self.connection.connect()?, &self.name)?;
        if self.format.json && key.version == Some(1) {
            // KES's fields say it all, so scripts get what KES would print.
            let (version, version_created_at, version_created_by) = Default::default();
            return self.print(&KeyInfo { version, version_created_at, version_created_by, ..key });
        }
        self.print(&key)
    }

    fn rotate(self, operation: Operation) -> Result<()> {
        let client = self.connection.connect()?;
        self.print(&client.post_bytes(&route(operation, &self.name), Vec::new())?)
    }

    fn print(&self, key: &KeyInfo) -> Result<()> {
        if self.format.json {
            return output::print_json(key);
        }
        let made = output::date(key.version_created_at.unwrap_or(key.created_at));
        let maker = key.version_created_by.as_ref().map(|by| format!(" by {by}"));
        let mut rows = vec![
            ("Name", key.name.clone()),
            ("Algorithm", key.algorithm.clone()),
            ("Date", output::date(key.created_at)),
            ("Owner", key.created_by.clone()),
        ];
        let made = format!("made {made}{}", maker.unwrap_or_default());
        rows.extend(key.version.map(|version| ("Version", format!("{version}, {made}"))));
        rows.extend(key.protected.then(|| ("Protected", "from delete and retire".into())));
        self.format.rows(&rows)
    }
}

/// KES, and kesbox's first release, give only what they know.
fn details_of(client: &Client, name: &str) -> Result<KeyInfo> {
    client.clone().with_header(DETAILS_HEADER, "yes")?.get(&route(Operation::KeyDescribe, name))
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
