//! `kesbox log`.

use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use kesbox_policy::Operation;
use serde::Deserialize;
use serde_json::Value;

use super::output::{self, Format, Inert};
use crate::client::{ConnectionArgs, parse_reply};
use crate::wire::Message;

#[derive(clap::Args)]
pub struct Log {
    /// Follow the requests (the default)
    #[arg(long, conflicts_with = "error")]
    audit: bool,

    /// Follow the error log
    #[arg(long)]
    error: bool,

    #[command(flatten)]
    format: Format,

    #[command(flatten)]
    connection: ConnectionArgs,
}

impl Log {
    pub fn run(self) -> Result<()> {
        let client = self.connection.connect()?;
        let stream = if self.error { Operation::ErrorLog } else { Operation::AuditLog };
        let mut heading = Some(columns(["Time", "Status", "Identity", "IP", "Path", "Latency"]));
        client.follow(stream.path(), |line| {
            if self.format.json {
                output::print_json(&parse_reply::<Value>(line)?)
            } else if self.error {
                output::print_line(Inert(parse_reply::<Message>(line)?.message.trim_end()))
            } else {
                heading.take().map_or(Ok(()), |heading| self.format.heading(&heading))?;
                output::print_line(parse_reply::<AuditEvent>(line)?.into_columns())
            }
        })
    }
}

#[derive(Deserialize)]
struct AuditEvent {
    time: Timestamp,
    request: Request,
    response: Response,
}

#[derive(Deserialize)]
struct Request {
    #[serde(default)]
    ip: String,
    path: String,
    #[serde(default)]
    identity: String,
}

#[derive(Deserialize)]
struct Response {
    code: u16,
    /// In nanoseconds.
    time: u64,
}

impl AuditEvent {
    fn into_columns(self) -> String {
        let Self { time, request, response } = self;
        columns([
            &time.strftime("%H:%M:%S").to_string(),
            &response.code.to_string(),
            &request.identity,
            &request.ip,
            &request.path,
            &format!("{:.1?}", Duration::from_nanos(response.time)),
        ])
    }
}

fn columns(cells: [&str; 6]) -> String {
    let [time, status, identity, ip, path, latency] = cells.map(Inert);
    format!("{time:8}  {status:6}  {identity:16.16}  {ip:15}  {path:40}  {latency}")
}
