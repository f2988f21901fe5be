//! `kesbox identity block`.

use std::path::Path;

use anyhow::Result;
use kesbox_policy::{Identity, Operation};

use super::Source;
use crate::cli::output::{Format, Inert, print_json, print_line};
use crate::client::{ConnectionArgs, route};
use crate::files::{self, MIB};
use crate::wire::{BY_NAME, BlockRequest, Blocked};

#[derive(clap::Args)]
pub struct Block {
    /// The identity, its first 12 or more digits, its label or name, its certificate file or its API key
    #[arg(value_name = "WHO")]
    who: String,

    /// Block an identity even if it is not root and has no policy
    #[arg(long)]
    force: bool,

    #[command(flatten)]
    format: Format,

    #[command(flatten)]
    connection: ConnectionArgs,
}

impl Block {
    pub fn run(self) -> Result<()> {
        let (argument, name) = match self.identity()? {
            Some(identity) => (identity.to_string(), None),
            None => (BY_NAME.to_owned(), Some(self.who)),
        };
        let (path, request) =
            (route(Operation::IdentityBlock, &argument), BlockRequest { name, force: self.force });
        let blocked: Blocked = self.connection.connect()?.post(&path, &request)?;
        if self.format.json {
            return print_json(&blocked);
        }
        let (identity, id) = (blocked.block.identity, Inert(&blocked.block.block));
        let whose = match (&blocked.policy, &blocked.label) {
            _ if blocked.admin => "This ends the access of root.".to_owned(),
            (Some(policy), Some(label)) => {
                format!("This ends the access of {label}, under policy {policy}.")
            }
            (Some(policy), None) => format!("This ends its access under policy {policy}."),
            (None, _) => match &blocked.key_of {
                Some(name) => format!(
                    "It is a key of {name}, which is still served with any other. To end that, \
                     block the name."
                ),
                None => "It is not root and has no policy, so this ends nobody's access, unless a \
                    client under `issued` has this key."
                    .to_owned(),
            },
        };
        print_line(format_args!(
            "{identity} is blocked on every node of the fleet.\n{}\n\
             Only a signed bundle lifts the block, with this in its manifest:\n\n\
             unblock:\n  - identity: \"{identity}\"\n    block: \"{id}\"",
            Inert(whose)
        ))
    }

    /// `None` for a label or a short ID, which the server looks up. An API key is never sent.
    fn identity(&self) -> Result<Option<Identity>> {
        if let Ok(identity) = self.who.parse() {
            return Ok(Some(identity));
        }
        // A label such as `minio` may well be the name of some other file too.
        let is_pem = |text: String| text.contains("-----BEGIN");
        let path = Path::new(&self.who);
        let is_credential = !Source::is_file_name(&self.who)
            || (path.is_file() && files::read_text(path, MIB).is_ok_and(is_pem));
        is_credential.then(|| Ok(Source::read(Some(self.who.clone()))?.identity())).transpose()
    }
}
