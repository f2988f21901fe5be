//! Control's side of [remote operations](crate::appliance::remote).

mod orders;

use std::process::{Command, Stdio};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use kesbox_policy::Digest;
use parking_lot::Mutex;
use serde_json::Value;

use super::Control;
use super::callers::Caller;
use super::running::{Record, Running};
use crate::appliance::channel::Channel;
use crate::appliance::remote::task::Task;
use crate::appliance::remote::{MOST_LOG_LINES, Operation, Reply, Report};
use crate::appliance::settings::SealingKey;
use crate::appliance::system::{self, AGENT};
use crate::audit::{Action, Change};

#[derive(Default)]
pub(super) struct Remote {
    /// With the digest of the settings that it was made under, and dies with.
    one_time_key: Mutex<Option<(Digest, Arc<SealingKey>)>>,
    /// The audit record of the settings on trial, which awaits its outcome.
    settings_record: Mutex<Option<Record>>,
}

impl Control {
    pub(super) fn operate(
        &self,
        caller: &Caller,
        operation: Operation,
        client: &mut Channel,
    ) -> Result<()> {
        // The journal of a locked appliance is of this boot alone, and says why it is locked.
        if !(self.state.is_err() && matches!(operation, Operation::Logs { .. })) {
            self.enrolled()?;
        }
        let task = match operation {
            Operation::Logs { unit, since, lines } => return logs(client, unit, since, lines),
            Operation::Backup => return backup(caller, client),
            Operation::Stop => return self.stop_agent(caller, client),
            Operation::Order => return self.carry_out_order(caller, client),
            Operation::Offer => {
                let (offer, _) = self.offer(client)?;
                let signed = offer.sign(&self.enrolled()?.trust, &self.state()?.gateway_key()?)?;
                return client.send(&Reply::Done(signed));
            }
            Operation::AuditExport(cursor) => Task::AuditExport(cursor),
            Operation::AuditFiles => Task::AuditFiles,
            Operation::AuditKey => Task::AuditKey,
            Operation::StoreCheck => Task::StoreCheck,
            Operation::Loss => Task::Loss,
        };
        let value: Value = Running::start(&task)?.relay(client)?;
        client.send(&Reply::Done(value))
    }

    /// Logs settings that are about to go on trial.
    pub(super) fn record_settings(&self, change: Change) -> Result<()> {
        *self.remote.settings_record.lock() = Some(Record::begin(change)?);
        Ok(())
    }

    /// Logs how their trial ended.
    pub(super) fn record_settings_outcome(&self, outcome: Result<(), String>) {
        if let Some(record) = self.remote.settings_record.lock().take() {
            record.finish(outcome);
        }
    }

    /// Settings that name an empty store or a blank token pass their trial only after this.
    fn stop_agent(&self, caller: &Caller, client: &mut Channel) -> Result<()> {
        let _turn = self.begin_change(caller)?;
        system::systemctl(&["stop", AGENT])?;
        client.send(&Reply::Done(()))
    }
}

fn logs(
    client: &mut Channel,
    unit: Option<String>,
    since: Option<Timestamp>,
    lines: u32,
) -> Result<()> {
    ensure!(lines <= MOST_LOG_LINES, "ask for at most {MOST_LOG_LINES} lines");
    system::run(Command::new("journalctl").arg("--sync"))?;
    let mut journal = Command::new("journalctl")
        .args(["--quiet", "--no-pager", "--no-hostname", "--utc", "--output=short-iso"])
        .arg(format!("--lines={lines}"))
        .args(unit.map(|unit| format!("--unit={unit}")))
        .args(since.map(|since| format!("--since=@{}", since.as_second().max(0))))
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .context("cannot run journalctl")?;
    let text = journal.stdout.take().expect("it is piped");
    let sent = client.send(&Reply::<()>::Data).and_then(move |()| {
        client.send_stream(text)?;
        Ok(client)
    });
    let ended = journal.wait()?;
    let client = sent?;
    ensure!(ended.success(), "cannot read the journal; check the name given with --unit");
    client.send(&Reply::Done(()))
}

fn backup(caller: &Caller, client: &mut Channel) -> Result<()> {
    // A full disk is no time to refuse a backup, which holds no secret.
    let record = Record::begin(Change::new(Action::Download).by(caller.identity))
        .inspect_err(|error| tracing::error!("a backup's download is not audited: {error:#}"));
    let report = Running::start(&Task::Backup).and_then(|task| task.relay::<Report>(client));
    if let Ok(record) = record {
        record.finish(outcome_of(&report));
    }
    client.send(&Reply::Done(report?))
}

fn outcome_of(report: &Result<Report>) -> Result<(), String> {
    match report {
        Ok(report) => report.error.clone().map_or(Ok(()), Err),
        Err(error) => Err(format!("{error:#}")),
    }
}
