//! What is on disk, shared by writers and readers.

pub mod batch;
pub mod checkpoint;
pub mod event;
pub mod folder;
pub mod frames;
pub mod pack;
pub mod remnant;
pub mod tail;

use std::fmt;
use std::ops::{Index, IndexMut};

use serde::{Deserialize, Serialize};

/// One of the log's hash chains. They are separate so that none can push out another's records.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Chain {
    Changes,
    /// Requests of identities that the rules know.
    Requests,
    /// Requests of everyone else.
    Strangers,
    Checkpoints,
}

impl Chain {
    /// In the order of their numbers in a batch's header.
    pub const ALL: [Self; 4] = [Self::Changes, Self::Requests, Self::Strangers, Self::Checkpoints];
    /// Those that tell what happened, as opposed to proving it.
    pub const OF_RECORDS: [Self; 3] = [Self::Changes, Self::Requests, Self::Strangers];
}

impl fmt::Display for Chain {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

/// One value for each chain.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PerChain<T> {
    changes: T,
    requests: T,
    strangers: T,
    checkpoints: T,
}

impl<T> PerChain<T> {
    /// Visits the checkpoints first, so that on a live log they name nothing beyond the others,
    /// and the changes last, so that they have the counts of all requests that are gone.
    pub fn try_from_fn<E>(mut value: impl FnMut(Chain) -> Result<T, E>) -> Result<Self, E> {
        Ok(Self {
            checkpoints: value(Chain::Checkpoints)?,
            requests: value(Chain::Requests)?,
            strangers: value(Chain::Strangers)?,
            changes: value(Chain::Changes)?,
        })
    }
}

impl<T> Index<Chain> for PerChain<T> {
    type Output = T;

    fn index(&self, chain: Chain) -> &T {
        [&self.changes, &self.requests, &self.strangers, &self.checkpoints][chain as usize]
    }
}

impl<T> IndexMut<Chain> for PerChain<T> {
    fn index_mut(&mut self, chain: Chain) -> &mut T {
        match chain {
            Chain::Changes => &mut self.changes,
            Chain::Requests => &mut self.requests,
            Chain::Strangers => &mut self.strangers,
            Chain::Checkpoints => &mut self.checkpoints,
        }
    }
}

/// Chosen at random when a log is created, to tell nodes' logs apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LogId(#[serde(with = "hex")] pub [u8; 16]);

impl fmt::Display for LogId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

/// A batch and its hash, which covers every batch before it. An empty chain's head is all zeros.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Head {
    pub batch: u64,
    #[serde(with = "hex")]
    pub hash: [u8; 32],
}

/// How far every chain of a log had come at some moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    pub log: LogId,
    pub heads: PerChain<Head>,
}

/// From the kernel, so that a machine restored from a snapshot repeats no ID.
pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("Linux gives random bytes once it has booted");
    bytes
}
