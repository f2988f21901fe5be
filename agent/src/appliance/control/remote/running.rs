//! Starting a task, and hearing it out.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Child;

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use zeroize::Zeroizing;

use crate::appliance::channel::Channel;
use crate::appliance::remote::order;
use crate::appliance::remote::task::Task;
use crate::appliance::remote::{Reply, receive_reply};
use crate::appliance::system;
use crate::audit::Change;

pub(in crate::appliance::control) struct Running {
    /// Dropped first, which ends a task that waits for us.
    pub channel: Channel,
    _process: Awaited,
}

struct Awaited(Child);

/// A change that is durably in the audit log, and has no outcome yet.
pub(in crate::appliance::control) struct Record(Running);

impl Running {
    pub fn start(task: &Task) -> Result<Self> {
        let issues_shares = match task {
            Task::Order { order, .. } => order.action == order::Action::Custodians,
            task => matches!(task, Task::SetUp { .. }),
        };
        let properties: &[&str] =
            if issues_shares { &["StateDirectory=kesbox/shares"] } else { &[] };
        let (near, far) = UnixStream::pair()?;
        let process =
            system::as_agent(properties, ["appliance", "task"]).stdin(OwnedFd::from(far)).spawn();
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
