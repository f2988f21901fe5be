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
        flusher.intake.clone().backlog.supervise(|| flusher.write_all());
        Ok(flusher)
    }

    /// Flushes until the log is stopped, calling `make_room` after each flush. A `started` record
    /// with no `stopped` before it tells a reader that the previous run may lack its end.
    pub fn run(mut self, mut make_room: impl FnMut() -> Result<()>) -> Result<()> {
        let intake = self.intake.clone();
        while intake.backlog.wait(TICK) {
            intake.backlog.supervise(|| self.write_all().and_then(|()| make_room()));
        }
        self.write_all()?;
        self.chains.bounded(Chain::Requests).close_segment();
        self.note("stopped", json!({}))?;
        self.write_all()
    }

    fn note(&self, event: &str, body: Value) -> Result<()> {
        let note = event::pack(Timestamp::now(), event, &body)?;
        self.intake.backlog.push(Chain::Requests, &note.frames, note.span);
        Ok(())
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
        Ok(())
    }

    fn write_held(&mut self, chain: Chain) -> Result<()> {
        if !self.held[chain].frames.is_empty() {
            self.chains.bounded(chain).append(&self.held[chain])?;
            self.intake.backlog.written(std::mem::take(&mut self.held[chain]));
        }
        Ok(())
    }
}
