//! The `key` commands that show and name single versions.

use std::slice;

use anyhow::Result;
use kesbox_base::inert::inert_json;
use kesbox_policy::Operation;
use serde::de::DeserializeOwned;
use serde_json::json;

use super::OneKey;
use crate::cli::output::{self, print_line};
use crate::client::route;
use crate::wire::{KeyVersions, VersionChoice, VersionState};

#[derive(clap::Args)]
pub struct SomeVersions {
    #[command(flatten)]
    key: OneKey,

    /// Numbers or IDs, as `key versions` lists them
    #[arg(value_name = "VERSION", required = true, help_heading = None)]
    versions: Vec<String>,
}

#[derive(clap::Args)]
pub struct Restore {
    #[command(flatten)]
    key: OneKey,

    /// Numbers or IDs, as `key versions` lists them [default: those of the latest deletion]
    #[arg(value_name = "VERSION", help_heading = None)]
    versions: Vec<String>,
}

impl SomeVersions {
    pub fn retire(self) -> Result<()> {
        print_with_entries(&self.key, &post(&self.key, Operation::KeyRetire, self.versions)?)
    }

    pub fn purge(self) -> Result<()> {
        let destroyed = post(&self.key, Operation::KeyPurge, self.versions)?;
        if self.key.format.json {
            return output::print_json(&destroyed);
        }
        print_line("Destroyed:")?;
        print_table(&self.key, &destroyed)
    }
}

impl Restore {
    pub fn run(self) -> Result<()> {
        self.key.print(&post(&self.key, Operation::KeyRestore, self.versions)?)
    }
}

pub fn show(key: &OneKey) -> Result<()> {
    print_with_entries(
        key,
        &key.connection.connect()?.get(&route(Operation::KeyVersions, &key.name))?,
    )
}

/// Prints what a manifest needs in order to have the deleted ones among these destroyed. Each entry
/// is JSON, so that YAML takes no name or ID for a number.
pub fn print_purge_entries(keys: &[KeyVersions]) -> Result<()> {
    let entries = Vec::from_iter(keys.iter().flat_map(|key| {
        key.versions.iter().filter_map(|version| {
            let (name, deletion) = (json!(key.name), json!(version.deletion.as_ref()?));
            Some(format!(
                r#"{{"key": {name}, "version": {}, "deletion": {deletion}}}"#,
                version.number
            ))
        })
    }));
    if entries.is_empty() {
        return Ok(());
    }
    print_line(
        "# `kesbox key restore` brings these back. To let them be destroyed, sign a manifest with:",
    )?;
    print_line("purge:")?;
    entries.iter().try_for_each(|entry| print_line(format_args!("  - {}", inert_json(entry))))
}

fn post<T: DeserializeOwned>(
    key: &OneKey,
    operation: Operation,
    versions: Vec<String>,
) -> Result<T> {
    key.connection.connect()?.post(&route(operation, &key.name), &VersionChoice { versions })
}

fn print_with_entries(key: &OneKey, versions: &KeyVersions) -> Result<()> {
    if key.format.json {
        return output::print_json(versions);
    }
    print_table(key, versions)?;
    print_purge_entries(slice::from_ref(versions))
}

fn print_table(key: &OneKey, KeyVersions { versions, .. }: &KeyVersions) -> Result<()> {
    let rows = versions.iter().map(|version| {
        let state = match version.state {
            VersionState::Current => "current",
            VersionState::Previous => "previous",
            VersionState::Deleted => "deleted",
        };
        [
            version.number.to_string(),
            version.id.clone(),
            state.into(),
            version.algorithm.clone(),
            output::date(version.created_at),
            version.last_used_at.map_or("no use on record".into(), output::date),
            version.deleted_at.map(output::date).unwrap_or_default(),
        ]
    });
    let heading = ["Version", "ID", "State", "Algorithm", "Created", "Last used", "Deleted"];
    key.format.table(heading, &rows.collect::<Vec<_>>())
}
