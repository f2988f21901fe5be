//! `kesbox status`.

use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::HumanBytes;
use kesbox_policy::Operation;
use serde_json::Value;

use super::output::{self, Format};
use crate::client::{self, Client, ConnectionArgs, Method};
use crate::wire::{self, ApiRoute};

#[derive(clap::Args)]
// In KES, this command alone gives -s another meaning.
#[command(mut_arg("server", |server| server.short(None)))]
pub struct Status {
    /// Print one line
    #[arg(short, long, conflicts_with_all = ["api", "node"])]
    short: bool,

    /// List the server's routes
    #[arg(long)]
    api: bool,

    /// Report on the node's bundle, HSM, key store and audit log
    #[arg(long, conflicts_with = "api")]
    node: bool,

    #[command(flatten)]
    format: Format,

    #[command(flatten)]
    connection: ConnectionArgs,
}

impl Status {
    pub fn run(self) -> Result<()> {
        let client = self.connection.connect()?;
        match self {
            Self { api: true, .. } => self.routes(&client),
            Self { node: true, .. } => self.node(&client),
            _ => self.summary(&client),
        }
    }

    fn summary(&self, client: &Client) -> Result<()> {
        let asked = Instant::now();
        let response = client.send(Method::GET, Operation::Status.path(), Vec::new())?;
        let (server, latency) = (response.url().authority().to_owned(), asked.elapsed());
        let status: wire::Status = client::parse_reply(&client::read_body(response)?)?;
        if self.format.json {
            return output::print_json(&status);
        }
        let uptime = humantime::format_duration(Duration::from_secs(status.uptime)).to_string();
        let store = match status.keystore_latency {
            _ if status.keystore_unreachable || status.keystore_unavailable => "down".to_owned(),
            Some(milliseconds) => format!("up ({milliseconds} ms)"),
            None => "up".to_owned(),
        };
        if self.short {
            let line =
                format!("{server}: version {}, up {uptime}, key store {store}", status.version);
            return output::print_line(output::Inert(line));
        }
        self.format.rows(&[
            ("Server", server),
            ("Version", status.version),
            ("Uptime", uptime),
            ("Latency", format!("{latency:.1?}")),
            ("System", format!("{}/{}", status.os, status.arch)),
            ("CPUs", format!("{} of {}", status.num_cpu_used, status.num_cpu)),
            (
                "Memory",
                HumanBytes(status.mem_heap_used.saturating_add(status.mem_stack_used)).to_string(),
            ),
            ("Key store", store),
        ])
    }

    fn routes(&self, client: &Client) -> Result<()> {
        let mut routes: Vec<ApiRoute> = client.get(Operation::Api.path())?;
        routes.sort_by(|a, b| a.path.cmp(&b.path));
        if self.format.json {
            return output::print_json(&routes);
        }
        let rows = routes.into_iter().map(|route| {
            let timeout =
                if route.timeout == 0 { "none".into() } else { format!("{}s", route.timeout) };
            [route.method, route.path, route.max_body.to_string(), timeout]
        });
        self.format.table(["Method", "Path", "Body limit", "Timeout"], &rows.collect::<Vec<_>>())
    }

    /// Prints whatever the node reports, so that a newer server's fields show too.
    fn node(&self, client: &Client) -> Result<()> {
        let status: Value = client.get(Operation::NodeStatus.path())?;
        if self.format.json {
            return output::print_json(&status);
        }
        let leaves = leaves("", &status);
        let rows: Vec<_> = leaves.iter().map(|(label, value)| (label.as_str(), value)).collect();
        self.format.rows(&rows)
    }
}

/// The values in nested objects, each under its dotted path.
fn leaves(path: &str, value: &Value) -> Vec<(String, String)> {
    match value {
        Value::Object(fields) => {
            let dot = if path.is_empty() { "" } else { "." };
            fields
                .iter()
                .flat_map(|(name, value)| leaves(&format!("{path}{dot}{name}"), value))
                .collect()
        }
        Value::Null => Vec::new(),
        Value::String(text) => vec![(path.into(), text.clone())],
        other => vec![(path.into(), other.to_string())],
    }
}
