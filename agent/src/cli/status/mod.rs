//! `kesbox status`.

mod node;

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use indicatif::HumanBytes;
use kesbox_policy::Operation;
use serde::de::IgnoredAny;

use super::output::{self, Format, Inert};
use crate::client::{Client, ConnectionArgs, Refused};
use crate::wire::{self, ApiRoute, NodeStatus};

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

    /// Print all that the node reports of its parts, as JSON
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
            Self { node: true, .. } => {
                let report: serde_json::Value = client.get(Operation::NodeStatus.path())?;
                output::print_json(&report)?;
                expect_well(node::trouble(&serde_json::from_value(report)?))
            }
            _ if self.format.json => {
                let status = client.get(Operation::Status.path())?;
                output::print_json(&status)?;
                expect_well(trouble(&client, &status, report_of(&client)?.as_ref()))
            }
            _ => self.fleet(&client),
        }
    }

    /// Shows each server in turn. Fails if one is unwell or does not answer, or if they disagree.
    fn fleet(&self, client: &Client) -> Result<()> {
        let (mut nodes, mut problems) = (Vec::new(), Vec::new());
        for (server, client) in client.each_server() {
            match self.summary(&server, &client) {
                Ok((trouble, node)) => {
                    problems.extend(trouble.map(|why| format!("{server}: {}", Inert(why))));
                    nodes.extend(node.filter(|_| !self.short).map(|node| (server, node)));
                }
                Err(error) if error.is::<Refused>() => problems.push(format!("{server}: {error}")),
                Err(error) => problems.push(format!("{error:#}")),
            }
        }
        problems.extend(node::disagreements(&nodes));
        ensure!(problems.is_empty(), "{}", problems.join("\n"));
        Ok(())
    }

    /// Returns what is wrong with the node, and its own report.
    fn summary(
        &self,
        server: &str,
        client: &Client,
    ) -> Result<(Option<String>, Option<NodeStatus>)> {
        let asked = Instant::now();
        let status: wire::Status = client
            .get(Operation::Status.path())
            .or_else(|error| self.explain(server, client, error))?;
        let latency = asked.elapsed();
        let node = report_of(client)?;
        let trouble = trouble(client, &status, node.as_ref());
        let uptime = humantime::format_duration(Duration::from_secs(status.uptime)).to_string();
        let store = match status.keystore_latency {
            _ if status.keystore_unreachable || status.keystore_unavailable => "down".to_owned(),
            Some(milliseconds) => format!("up ({milliseconds} ms)"),
            None => "up".to_owned(),
        };
        if self.short {
            let version = status.version;
            let line = format!("{server}: version {version}, up {uptime}, key store {store}");
            return output::print_line(Inert(line)).map(|()| (trouble, node));
        }
        let memory = HumanBytes(status.mem_heap_used.saturating_add(status.mem_stack_used));
        let (os, arch, cpus) = (status.os, status.arch, status.num_cpu_used);
        let mut rows = vec![
            ("Server", server.to_owned()),
            ("Version", status.version),
            ("Uptime", uptime),
            ("Latency", format!("{latency:.1?}")),
            ("System", format!("{os}/{arch}, {cpus} of {} CPUs, {memory}", status.num_cpu)),
            ("Key store", store),
        ];
        let hint = || vec![("More", format!("needs a rule for {}", Operation::NodeStatus.path()))];
        rows.extend(node.as_ref().map_or_else(hint, node::rows));
        self.format.rows(&rows)?;
        output::print_line("").map(|()| (trouble, node))
    }

    /// A node that cannot write its audit log refuses `/v1/status`, but still gives its report.
    fn explain<T>(&self, server: &str, client: &Client, error: anyhow::Error) -> Result<T> {
        if !self.short
            && error.downcast_ref().is_some_and(|refused: &Refused| refused.status == 503)
            && let Ok(node) = client.get(Operation::NodeStatus.path())
        {
            self.format.rows(&[vec![("Server", server.to_owned())], node::rows(&node)].concat())?;
            output::print_line("")?;
        }
        Err(error)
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
}

/// The node's own report, unless the server is KES or the caller may not see it.
fn report_of(client: &Client) -> Result<Option<NodeStatus>> {
    match client.get(Operation::NodeStatus.path()) {
        Err(error) if error.is::<Refused>() => Ok(None),
        node => node.map(Some),
    }
}

/// Without the node's report, it goes by what else the caller may see.
fn trouble(client: &Client, status: &wire::Status, node: Option<&NodeStatus>) -> Option<String> {
    if let Some(node) = node {
        return node::trouble(node);
    }
    if status.keystore_unreachable || status.keystore_unavailable {
        return Some("not ready: its key store is down".into());
    }
    let refused =
        client.get::<IgnoredAny>(Operation::Ready.path()).err()?.downcast::<Refused>().ok()?;
    (refused.status >= 500).then(|| format!("not ready: {refused}"))
}

fn expect_well(trouble: Option<String>) -> Result<()> {
    trouble.map_or(Ok(()), |why| Err(anyhow!("{}", Inert(why))))
}
