//! The `key` commands that use a master key on data.

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use kesbox_policy::Operation;
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use crate::cli::input;
use crate::cli::output::{self, Format};
use crate::client::{ConnectionArgs, route};

/// The most that, with its context, still fits in a request to decrypt it.
const MESSAGE_LIMIT: usize = 749_000;

#[derive(clap::Args)]
pub struct Generate {
    /// The master key
    name: String,

    #[command(flatten)]
    call: Call,
}

impl Generate {
    pub fn run(self) -> Result<()> {
        let reply = self.call.send(Operation::KeyGenerate, &self.name, Fields::default())?;
        ensure!(reply.plaintext.is_some() && reply.ciphertext.is_some(), INCOMPLETE);
        self.call.print(&reply)
    }
}

#[derive(clap::Args)]
pub struct Encrypt {
    /// The master key
    name: String,

    /// The message, as it is [default: standard input]
    message: Option<String>,

    #[command(flatten)]
    call: Call,
}

impl Encrypt {
    pub fn run(self) -> Result<()> {
        let message = input::argument_or_stdin(self.message, "message")?;
        ensure!(
            message.len() + self.call.context()?.len() <= MESSAGE_LIMIT,
            "the message and its context are over the limit of {MESSAGE_LIMIT} bytes; \
             encrypt larger data yourself, with a key from `kesbox key dek`"
        );
        let request = Fields { plaintext: encode(&message), ..Fields::default() };
        let reply = self.call.send(Operation::KeyEncrypt, &self.name, request)?;
        ensure!(reply.ciphertext.is_some(), INCOMPLETE);
        self.call.print(&reply)
    }
}

#[derive(clap::Args)]
pub struct Decrypt {
    /// Write the plaintext's own bytes, not base64
    #[arg(long, conflicts_with = "json")]
    raw: bool,

    #[command(flatten)]
    sealed: Rewrap,
}

impl Decrypt {
    pub fn run(self) -> Result<()> {
        ensure!(
            !(self.raw && output::is_terminal()),
            "--raw does not write to a terminal; redirect it to a file or a pipe"
        );
        let reply = self.sealed.send(Operation::KeyDecrypt)?;
        let plaintext = reply.plaintext.as_ref().context(INCOMPLETE)?;
        match self.raw {
            true => output::print_raw(&input::decode_base64(plaintext, "reply")?),
            false => self.sealed.call.print(&reply),
        }
    }
}

#[derive(clap::Args)]
pub struct Rewrap {
    /// The master key
    name: String,

    /// In base64, or the JSON that `dek` or `encrypt` printed [default: standard input]
    ciphertext: Option<String>,

    #[command(flatten)]
    call: Call,
}

impl Rewrap {
    pub fn run(self) -> Result<()> {
        let reply = self.send(Operation::KeyRewrap)?;
        ensure!(reply.ciphertext.is_some(), INCOMPLETE);
        self.call.print(&reply)
    }

    fn send(&self, operation: Operation) -> Result<Fields> {
        let mut text = input::text_or_stdin(self.ciphertext.clone(), "ciphertext")?;
        if let Ok(Fields { ciphertext: Some(field), .. }) = serde_json::from_str(&text) {
            text = field;
        }
        let ciphertext = encode(&input::decode_base64(&text, "ciphertext")?);
        self.call.send(operation, &self.name, Fields { ciphertext, ..Fields::default() })
    }
}

#[derive(clap::Args)]
struct Call {
    /// Associated data in base64, which decrypting must repeat
    context: Option<String>,

    #[command(flatten)]
    format: Format,

    #[command(flatten)]
    connection: ConnectionArgs,
}

const INCOMPLETE: &str = "the reply lacks its result; is this a KES server?";

/// The base64 fields of any of these requests and replies.
#[derive(Default, Serialize, Deserialize)]
struct Fields {
    #[serde(skip_serializing_if = "Option::is_none")]
    plaintext: Option<Zeroizing<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    ciphertext: Option<Zeroizing<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    context: Option<Zeroizing<String>>,
}

impl Call {
    fn context(&self) -> Result<Zeroizing<Vec<u8>>> {
        input::decode_base64(self.context.as_deref().unwrap_or_default(), "context")
    }

    fn send(&self, operation: Operation, name: &str, request: Fields) -> Result<Fields> {
        let request = Fields { context: encode(&self.context()?), ..request };
        self.connection.connect()?.post(&route(operation, name), &request)
    }

    fn print(&self, reply: &Fields) -> Result<()> {
        if self.format.json_or_piped() {
            return output::print_json(reply);
        }
        let rows = [("plaintext:", &reply.plaintext), ("ciphertext:", &reply.ciphertext)];
        let rows = rows.into_iter().filter_map(|(label, value)| Some((label, value.as_deref()?)));
        self.format.rows(&rows.collect::<Vec<_>>())
    }
}

fn encode(bytes: &[u8]) -> Option<Zeroizing<String>> {
    Some(BASE64_STANDARD.encode(bytes).into())
}
