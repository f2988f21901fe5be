//! The thread that takes request records to the disk.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::chains::Chains;
use super::recorder::{Intake, REQUEST_CHAINS};
use crate::format::batch::Payload;
use crate::format::{Chain, PerChain, event};

pub const TICK: Duration = Duration::from_millis(200);

pub struct Flusher {
    intake: Arc<Intake>,
    chains: Arc<Chains>,
    /// What could not be written, to be tried again before anything newer.
    held: PerChain<Payload>,
}

impl Flusher {
    /// Writes a first record, so that a node that cannot write never serves.
    pub fn start(intake: Arc<Intake>, chains: Arc<Chains>) -> Result<Self> {
        let mut flusher = Self { intake, chains, held: PerChain::default() };
        let budget = flusher.chains.total_usage().limit;
        let version = env!("CARGO_PKG_VERSION");
        flusher.note("started", json!({ "version": version, "budget_bytes": budget }))?;
        flusher.flush();
        Ok(flusher)
    }

    /// Flushes until the log is stopped. A `started` record with no `stopped` before it tells a
    /// reader that the last moments of the previous run may be missing.
    pub fn run(mut self) -> Result<()> {
        while self.intake.backlog.wait(TICK) {
            self.flush();
        }
        self.write_all()?;
        self.note("stopped", json!({}))?;
        self.write_all()
    }

    fn note(&self, event: &str, body: Value) -> Result<()> {
        let note = event::pack(Timestamp::now(), event, &body)?;
        self.intake.backlog.push(Chain::Requests, &note.frames, note.span);
        Ok(())
    }

    fn flush(&mut self) {
        self.intake.clone().backlog.supervise(|| self.write_all());
    }

    fn write_all(&mut self) -> Result<()> {
        // While the disk fails, counts stay with the recorders, where they take no more room.
        for chain in REQUEST_CHAINS {
            self.write_held(chain)?;
        }
        self.intake.collect();
        for chain in REQUEST_CHAINS {
            self.held[chain] = self.intake.backlog.take(chain);
            self.write_held(chain)?;
        }
        REQUEST_CHAINS.into_iter().try_for_each(|chain| self.chains.bounded(chain).prune())
    }

    fn write_held(&mut self, chain: Chain) -> Result<()> {
        if !self.held[chain].frames.is_empty() {
            self.chains.bounded(chain).append(&self.held[chain])?;
            self.intake.backlog.written(std::mem::take(&mut self.held[chain]));
        }
        Ok(())
    }
}
