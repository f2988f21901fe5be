//! `kesbox ls`, and the `ls` of `key`, `policy` and `identity`.

use std::io::{BufWriter, Write};

use anyhow::{Result, ensure};
use kesbox_policy::Operation;

use super::output::{self, Format, Inert, Stdout};
use crate::client::{ConnectionArgs, route};
use crate::wire::{Identities, Names};

#[derive(clap::Args)]
pub struct Ls {
    /// List policies instead of keys
    #[arg(short, long, conflicts_with = "identity")]
    policy: bool,

    /// List identities instead of keys
    #[arg(short, long)]
    identity: bool,

    #[command(flatten)]
    listing: Listing,
}

#[derive(clap::Args)]
pub struct Listing {
    /// Only names that begin with this; a final * is allowed
    prefix: Option<String>,

    #[command(flatten)]
    format: Format,

    #[command(flatten)]
    connection: ConnectionArgs,
}

impl Ls {
    pub fn run(self) -> Result<()> {
        self.listing.run(match self {
            Self { policy: true, .. } => Operation::PolicyList,
            Self { identity: true, .. } => Operation::IdentityList,
            _ => Operation::KeyList,
        })
    }
}

impl Listing {
    pub fn run(&self, operation: Operation) -> Result<()> {
        let client = self.connection.connect()?;
        let path = route(operation, self.prefix.as_deref().unwrap_or_default());
        let (names, continue_at) = if operation == Operation::IdentityList {
            let Identities { identities, continue_at } = client.get(&path)?;
            (identities, continue_at)
        } else {
            let Names { names, continue_at } = client.get(&path)?;
            (names, continue_at.unwrap_or_default())
        };
        self.print(operation, &names)?;
        // KES stops at 1,024 names and has no working way to go on.
        ensure!(
            continue_at.is_empty(),
            "the server cut the list short before {}; list by longer prefixes",
            Inert(&continue_at)
        );
        Ok(())
    }

    fn print(&self, operation: Operation, names: &[String]) -> Result<()> {
        if self.format.json {
            return output::print_json(&names);
        }
        // In a pipe, a heading would pass for a name.
        if output::is_terminal() {
            self.format.heading(match operation {
                Operation::PolicyList => "Policy",
                Operation::IdentityList => "Identity",
                _ => "Key",
            })?;
        }
        let mut out = BufWriter::new(Stdout);
        names.iter().try_for_each(|name| writeln!(out, "{}", Inert(name)))?;
        Ok(out.flush()?)
    }
}
