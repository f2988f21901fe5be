//! `key create` and `key rm`, which check all their names before they change any.

use std::collections::HashSet;

use anyhow::{Context, Result, bail, ensure};
use kesbox_policy::{Operation, is_valid_name};

use super::{details_of, versions};
use crate::cli::output::Inert;
use crate::client::{Client, ConnectionArgs, Method, Refused, route};
use crate::wire::{KeyInfo, KeyVersions};

#[derive(clap::Args)]
pub struct SomeKeys {
    /// All are checked before any is changed
    #[arg(value_name = "NAME", required = true)]
    names: Vec<String>,

    #[command(flatten)]
    connection: ConnectionArgs,
}

/// What the server says of a name beforehand.
enum Seen {
    Live(KeyInfo),
    Absent(anyhow::Error),
    /// The caller may not describe it.
    Hidden,
}

impl SomeKeys {
    pub fn create(self) -> Result<()> {
        let client = self.connection.connect()?;
        self.check(&client, "create", |_, seen| match seen {
            Seen::Live(_) => bail!("key already exists\nChoose another name, or leave it out."),
            Seen::Absent(_) | Seen::Hidden => Ok(()),
        })?;
        self.each("create", |name| {
            client.send(Method::POST, &route(Operation::KeyCreate, name), Vec::new()).map(drop)
        })
    }

    pub fn delete(self) -> Result<()> {
        let client = self.connection.connect()?;
        let key = Inert(&self.names[0]);
        self.check(&client, "delete", |name, seen| match seen {
            Seen::Live(found) if found.protected => {
                bail!("the active bundle protects it from delete and retire")
            }
            Seen::Absent(_) | Seen::Hidden if *name != self.names[0] && is_like_a_version(name) => {
                bail!(
                    "`key rm` deletes whole keys, and this looks like a version. Nothing has been \
                     changed. To disable one version, run `kesbox key retire {key} {name}`."
                )
            }
            Seen::Absent(refusal) => Err(refusal),
            Seen::Live(_) | Seen::Hidden => Ok(()),
        })?;
        let mut deleted = Vec::new();
        let outcome = self.each("delete", |name| {
            client.send(Method::DELETE, &route(Operation::KeyDelete, name), Vec::new())?;
            // The delete stands, also for a caller who may not list versions.
            deleted.extend(client.get::<KeyVersions>(&route(Operation::KeyVersions, name)).ok());
            Ok(())
        });
        versions::print_purge_entries(&deleted).and(outcome)
    }

    /// One name is left to the server, which changes it or does not.
    fn check(
        &self,
        client: &Client,
        verb: &str,
        judge: impl Fn(&str, Seen) -> Result<()>,
    ) -> Result<()> {
        if self.names.len() == 1 {
            return Ok(());
        }
        let mut earlier = HashSet::new();
        self.each(verb, |name| {
            ensure!(
                is_valid_name(name),
                "a name is 1 to 80 of A-Z a-z 0-9 _ -, and neither begins nor ends with -"
            );
            ensure!(earlier.insert(name.to_owned()), "it is named twice");
            let seen = match details_of(client, name) {
                Ok(key) => Seen::Live(key),
                Err(error) => match error.downcast_ref::<Refused>().map(|it| it.status) {
                    Some(404) => Seen::Absent(error),
                    Some(403) => Seen::Hidden,
                    _ => return Err(error),
                },
            };
            judge(name, seen)
        })
    }

    fn each(&self, verb: &str, mut step: impl FnMut(&str) -> Result<()>) -> Result<()> {
        self.names.iter().try_for_each(|name| {
            step(name).with_context(|| format!("cannot {verb} key '{}'", Inert(name)))
        })
    }
}

fn is_like_a_version(text: &str) -> bool {
    text.strip_prefix('v').unwrap_or(text).parse::<u32>().is_ok()
        || (text.len() == 32 && text.bytes().all(|byte| byte.is_ascii_hexdigit()))
}
