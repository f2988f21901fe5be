//! Starting a task, and hearing it out.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use zeroize::Zeroizing;

use crate::appliance::AGENT_CONFIG;
use crate::appliance::channel::Channel;
use crate::appliance::remote::order;
use crate::appliance::remote::task::Task;
use crate::appliance::remote::{Reply, receive_reply};
use crate::audit::Change;
use crate::files;

pub(super) struct Running {
    /// Dropped first, which ends a task that waits for us.
    pub channel: Channel,
    _process: Awaited,
}

struct Awaited(Child);

/// A change that is durably in the audit log, and has no outcome yet.
pub(super) struct Record(Running);

impl Running {
    pub fn start(task: &Task) -> Result<Self> {
        let (near, far) = UnixStream::pair()?;
        let process = unit_for(task).stdin(OwnedFd::from(far)).spawn();
        let process = Awaited(process.context("cannot run systemd-run")?);
        let mut running = Self { channel: Channel::new(near), _process: process };
        running.channel.send_stream(&Zeroizing::new(serde_json::to_vec(task)?)[..])?;
        Ok(running)
    }

    /// Passes the task's heartbeat and data on, and returns its answer. A client that has gone
    /// does not stop an order, whose outcome must still be logged.
    pub fn relay<T: DeserializeOwned>(mut self, client: &mut Channel) -> Result<T> {
        loop {
            match self.channel.receive()? {
                Reply::Working => drop(client.send(&Reply::<()>::Working)),
                Reply::Data => {
                    client.send(&Reply::<()>::Data)?;
                    self.channel.forward_stream(client)?;
                }
                Reply::Done(value) => return Ok(value),
            }
        }
    }

    /// Waits for a task whose answer is nothing.
    pub fn end(mut self) -> Result<()> {
        self.acknowledgement()
    }

    fn acknowledgement(&mut self) -> Result<()> {
        receive_reply(&mut self.channel, io::sink(), 0)
    }
}

/// A process with the agent's user, sandbox and variables, which reads the task from its input.
fn unit_for(task: &Task) -> Command {
    let settings = match task {
        Task::CheckConfig(folder) => folder,
        _ => files::folder_of(AGENT_CONFIG.as_ref()),
    };
    let issues_shares = match task {
        Task::Order { order, .. } => order.action == order::Action::Custodians,
        task => matches!(task, Task::SetUp { .. }),
    };
    let mut command = Command::new("systemd-run");
    command
        .args(["--quiet", "--pipe", "--wait", "--collect", "--expand-environment=no"])
        // The image gives the agent's sandbox to every unit with this prefix.
        .arg(format!("--unit=kesbox-task-{}", hex::encode(kesbox_keystore::crypto::random::<8>())))
        .args(["--uid=kesbox", "--property=StateDirectory=kesbox/agent"])
        .args(issues_shares.then_some("--property=StateDirectory=kesbox/shares"))
        .arg("--property=StateDirectoryMode=0700")
        .arg(format!("--property=EnvironmentFile=-{}/secrets/environment", settings.display()))
        .args(["/usr/bin/kesbox", "appliance", "task"]);
    command
}

impl Drop for Awaited {
    fn drop(&mut self) {
        let _ = self.0.wait();
    }
}

impl Record {
    pub fn begin(change: Change) -> Result<Self> {
        let mut task = Running::start(&Task::Record(change))?;
        task.acknowledgement().context(
            "the change cannot be audited; if the log is damaged, the order `new-audit-log` \
             begins another",
        )?;
        Ok(Self(task))
    }

    /// Logs a result as the outcome, and hands it back.
    pub fn finish_as<T>(self, result: Result<T>) -> Result<T> {
        self.finish(result.as_ref().map(drop).map_err(|error| format!("{error:#}")));
        result
    }

    /// The change stands even if this cannot be written.
    pub fn finish(mut self, outcome: Result<(), String>) {
        if let Err(error) = self.0.channel.send(&outcome).and_then(|()| self.0.acknowledgement()) {
            tracing::error!("the outcome of a change is not in the audit log: {error:#}");
        }
    }
}
