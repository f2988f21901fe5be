//! `kesbox audit access`

use anyhow::{Result, ensure};
use kesbox_policy::{Identity, Quoted, is_valid_name};

use super::choice::{Choice, abbreviated};
use super::{LogArgs, bundle, tell_of};
use crate::audit::{self, Filter, Grant, Node, Permission, Question, Use, operation_name};
use crate::cli::output::{Format, print_json, print_line};

#[derive(clap::Args)]
pub struct Access {
    #[command(flatten)]
    log: LogArgs,

    /// The key's name. To use it is to generate, decrypt, encrypt or hmac, unless --operation says
    #[arg(long, value_name = "NAME")]
    key: String,

    #[command(flatten)]
    choice: Choice,

    #[command(flatten)]
    format: Format,
}

impl Access {
    pub fn run(self) -> Result<()> {
        let Self { key, format, .. } = self;
        ensure!(is_valid_name(&key), "{} is not a key's name", Quoted(&key));
        let Filter { since, until, identity, operations, .. } = self.choice.into_filter()?;
        for operation in &operations {
            let is_on_a_key = operation.path().starts_with("/v1/key/") && !operation.is_listing();
            ensure!(is_on_a_key, "{} is not done with a key", operation_name(*operation));
        }
        let access =
            Question { key, since, until, identity, operations }.answer(&self.log.paths()?)?;
        if format.json { print_json(&access) } else { print(&access, &format) }
    }
}

fn print(access: &audit::Access, format: &Format) -> Result<()> {
    let audit::Access { key, nodes, could, did, unnamed, bundles, gaps } = access;
    let heading = ["Identity", "Label", "Policy", "Operations", "From", "Until", "Bundle", "Nodes"];
    section(format, &format!("Could use {key}"), heading, could.iter().map(grant_row))?;
    let heading =
        ["Identity", "Label", "Operation", "Requests", "First", "Last", "Versions", "Nodes"];
    section(format, &format!("\nDid use {key}"), heading, did.iter().map(use_row))?;
    for (identity, count) in unnamed {
        let identity = short(identity);
        print_line(format_args!(
            "{identity} made {count} more requests, counted with no key's name."
        ))?;
    }
    for provenance in bundles {
        print_line("")?;
        bundle::print(provenance, format)?;
    }
    let row = |Node { node, from, until }: &Node| [node, from, until].map(String::clone);
    section(format, "\nLogs read", ["Node", "From", "Until"], nodes.iter().map(row))?;
    tell_of(gaps);
    Ok(())
}

fn section<const N: usize>(
    format: &Format,
    title: &str,
    heading: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> Result<()> {
    format.heading(title)?;
    match &Vec::from_iter(rows)[..] {
        [] => print_line("None."),
        rows => format.table(heading, rows),
    }
}

fn grant_row(grant: &Grant) -> [String; 8] {
    let Permission { identity, label, policy, operations, bundle, .. } = &grant.permission;
    let until = grant.until.iter().zip(&grant.ended_by).next();
    [
        short(identity),
        label.clone().unwrap_or("-".into()),
        policy.clone().unwrap_or("(root)".into()),
        operations.join(","),
        grant.from.clone(),
        until.map_or("still".into(), |(time, action)| format!("{time} ({action})")),
        bundle.map_or("inline".into(), |digest| abbreviated(&digest.to_string()).into()),
        listed(&grant.nodes),
    ]
}

fn use_row(used: &Use) -> [String; 8] {
    [
        short(&used.identity),
        used.label.clone().unwrap_or("-".into()),
        used.operation.into(),
        used.requests.to_string(),
        used.first.clone(),
        used.last.clone(),
        listed(&used.versions),
        listed(&used.nodes),
    ]
}

fn short(identity: &Identity) -> String {
    abbreviated(&identity.to_string()).into()
}

fn listed(items: impl IntoIterator<Item: ToString>) -> String {
    let text = Vec::from_iter(items.into_iter().map(|item| item.to_string())).join(",");
    if text.is_empty() { "-".into() } else { text }
}
