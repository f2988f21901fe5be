//! `kesbox policy`: the rules that a server enforces.

use anyhow::Result;
use kesbox_policy::Operation;

use super::ls::Listing;
use super::output::{self, Format};
use crate::client::{ConnectionArgs, route};
use crate::wire::{PolicyInfo, RuleSet};

#[derive(clap::Subcommand)]
pub enum PolicyCommand {
    /// List policies
    Ls(Listing),
    /// Describe a policy
    Info(OnePolicy),
    /// Print a policy's rules
    Show(OnePolicy),
    /// Say which rule of a bundle or its sources decides a request
    Explain(super::explain::Explain),
}

impl PolicyCommand {
    pub fn run(self) -> Result<()> {
        match self {
            Self::Ls(listing) => listing.run(Operation::PolicyList),
            Self::Explain(explain) => explain.run(),
            Self::Info(policy) => policy.print(Operation::PolicyDescribe, policy.format.json),
            Self::Show(policy) => {
                policy.print(Operation::PolicyRead, policy.format.json_or_piped())
            }
        }
    }
}

#[derive(clap::Args)]
pub struct OnePolicy {
    /// The policy
    name: String,

    #[command(flatten)]
    format: Format,

    #[command(flatten)]
    connection: ConnectionArgs,
}

impl OnePolicy {
    fn print(&self, operation: Operation, json: bool) -> Result<()> {
        let policy: PolicyInfo = self.connection.connect()?.get(&route(operation, &self.name))?;
        if json {
            return output::print_json(&policy);
        }
        let date = output::date(policy.created_at);
        let mut rows =
            vec![("Name", policy.name), ("Date", date), ("Created by", policy.created_by)];
        rows.extend(rule_rows(policy.allow, policy.deny));
        self.format.rows(&rows)
    }
}

pub(super) fn rule_rows(
    allow: RuleSet,
    deny: RuleSet,
) -> impl Iterator<Item = (&'static str, String)> {
    let labelled = |label, rules: RuleSet| rules.into_keys().map(move |rule| (label, rule));
    labelled("Allow", allow).chain(labelled("Deny", deny))
}
