//! The thread that packs and prunes, so that neither holds up a flush.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use parking_lot::Mutex;

use super::packing::Packing;
use super::pruning::Pruner;
use crate::format::{Chain, PerChain};
use crate::write::chains::Chains;
use crate::write::recorder::REQUEST_CHAINS;
use crate::write::retention::Usage;

const RETRY: Duration = Duration::from_secs(5);

pub struct Tidier {
    chains: Arc<Chains>,
    work: Mutex<Work>,
    fault: Mutex<Option<String>>,
}

#[derive(Default)]
struct Work {
    packing: PerChain<Packing>,
    pruner: Pruner,
}

impl Tidier {
    pub fn new(chains: Arc<Chains>) -> Self {
        Self { chains, work: Mutex::default(), fault: Mutex::default() }
    }

    /// Why the log cannot be pruned.
    pub fn fault(&self) -> Option<String> {
        self.fault.lock().clone()
    }

    /// Tidies after each pause, and once more when `pause` says that the last flush is done.
    pub fn run(&self, tick: Duration, pause: impl Fn(Duration) -> bool) {
        let mut wait = tick;
        loop {
            let goes_on = pause(wait);
            let fault =
                self.tidy().err().map(|error| format!("the audit log cannot be pruned: {error:#}"));
            wait = if fault.is_some() { RETRY } else { tick };
            if let (None, Some(fault)) =
                (std::mem::replace(&mut *self.fault.lock(), fault.clone()), fault)
            {
                tracing::error!("{fault}");
            }
            if !goes_on {
                return;
            }
        }
    }

    /// Has the caller wait for pruning, but only once requests have long come faster than that.
    /// `least` is the caller's memory of each chain's smallest size: a log whose budget has been
    /// lowered is far over it too, and must not stop the node while it shrinks.
    pub fn catch_up(&self, least: &mut PerChain<Option<u64>>) -> Result<()> {
        let mut is_far_over = |chain| {
            let Usage { bytes, limit, .. } = self.chains.bounded(chain).usage();
            let smallest = least[chain].unwrap_or(bytes).min(bytes);
            least[chain] = Some(smallest);
            bytes > limit.max(smallest) + limit / 2
        };
        while REQUEST_CHAINS.into_iter().any(&mut is_far_over) && self.step()? {}
        Ok(())
    }

    fn tidy(&self) -> Result<()> {
        while self.step()? {}
        Ok(())
    }

    /// Says whether it has pruned requests, after which there may be more to do.
    fn step(&self) -> Result<bool> {
        let mut work = self.work.lock();
        for chain in REQUEST_CHAINS {
            if let Err(error) = work.packing[chain].pack(self.chains.bounded(chain)) {
                tracing::warn!("some {chain} in the audit log stay unpacked: {error:#}");
            }
        }
        self.chains.bounded(Chain::Strangers).prune()?;
        let has_pruned = work.pruner.prune_requests(&self.chains);
        // So that a flusher that waits gets its turn.
        parking_lot::MutexGuard::unlock_fair(work);
        has_pruned
    }
}
