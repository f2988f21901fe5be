//! The chains that a server writes, and its claim on their folder.

use std::fs::{File, TryLockError};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use kesbox_base::files;

use super::appender::Appender;
use super::change_log::{ChangeLog, SEGMENT_SIZE};
use super::retention::{BoundedChain, Usage};
use crate::format::batch::{Kind, Payload};
use crate::format::folder::Folder;
use crate::format::{Chain, PerChain, Position};

/// The open chains. The state folder stays claimed for as long as anything can write to them.
pub struct Chains {
    pub changes: Arc<Appender>,
    requests: BoundedChain,
    strangers: BoundedChain,
    checkpoints: BoundedChain,
    claim: File,
}

impl Chains {
    pub fn open(state: &Path, changes: &ChangeLog, budget: u64, claim: File) -> Result<Self> {
        let folder = Folder::of_state(state);
        let open = |chain, percent| BoundedChain::open(&folder, chain, budget, percent);
        let requests = open(Chain::Requests, 90)?;
        let strangers = open(Chain::Strangers, 9)?;
        let checkpoints = open(Chain::Checkpoints, 1)?;
        let changes = changes.appender.clone();
        let appenders = [&*changes, &requests.appender, &strangers.appender, &checkpoints.appender];
        folder.one_log(appenders.map(|appender| appender.log).to_vec())?;
        Ok(Self { changes, requests, strangers, checkpoints, claim })
    }

    pub fn bounded(&self, chain: Chain) -> &BoundedChain {
        match chain {
            Chain::Requests => &self.requests,
            Chain::Strangers => &self.strangers,
            Chain::Checkpoints => &self.checkpoints,
            Chain::Changes => unreachable!("changes are never pruned"),
        }
    }

    /// Counts go among the changes, which no request can push out.
    pub fn append_counts(&self, counts: &Payload) -> Result<()> {
        self.changes.append(Kind::Pruned, counts, SEGMENT_SIZE).map(drop)
    }

    pub fn position(&self) -> Result<Position> {
        let heads = PerChain::try_from_fn(|chain| match chain {
            Chain::Changes => self.changes.head(),
            _ => self.bounded(chain).appender.head(),
        })?;
        Ok(Position { log: self.changes.log, heads })
    }

    pub fn total_usage(&self) -> Usage {
        let mut total = self.requests.usage();
        for usage in [self.strangers.usage(), self.checkpoints.usage()] {
            total.bytes += usage.bytes;
            total.limit += usage.limit;
            total.pruned_bytes += usage.pruned_bytes;
        }
        total
    }
}

impl Drop for Chains {
    fn drop(&mut self) {
        // Closing is not enough while a child process that is just starting shares the file.
        let _ = self.claim.unlock();
    }
}

/// Locks the folder itself: a lock file could be deleted, or need space on a full disk.
pub fn claim(state: &Path) -> Result<File> {
    files::create_private_folder(state)?;
    let failure = || format!("cannot lock {}", state.display());
    let folder = File::open(state).with_context(failure)?;
    match folder.try_lock() {
        Ok(()) => Ok(folder),
        Err(TryLockError::WouldBlock) => bail!(
            "another kesbox server is using the state folder {}; give each server its own",
            state.display()
        ),
        Err(TryLockError::Error(error)) => Err(error).with_context(failure),
    }
}
