//! Blocked identities: the one change that a single person may make, since it only takes away.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use jiff::{SignedDuration, Timestamp};
use kesbox_audit::{Action, Change};
use kesbox_policy::{Identity, Manifest, Unblock};
use serde::{Deserialize, Serialize};

use crate::status::Block;

const FORMAT: u32 = 1;

/// How many identities may ever be blocked, beyond those that the active bundle names.
pub(super) const MAX_BLOCKS: usize = 10_000;

/// The latest block of each identity. Lifted ones stay, so that a node that was away when a block
/// was lifted does not put it back.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Blocks(BTreeMap<Identity, Entry>);

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Entry {
    #[serde(flatten)]
    block: Block,
    /// The version of the bundle that lifted it. A node still on an earlier one keeps the block.
    lifted_by: Option<u64>,
}

#[derive(Serialize, Deserialize)]
struct Document<T> {
    format: u32,
    blocks: Vec<T>,
}

impl Blocks {
    pub(super) fn parse(json: &[u8]) -> Result<Self> {
        let Document::<Entry> { format, blocks } = serde_json::from_slice(json)?;
        ensure!(format == FORMAT, "it has format {format}; upgrade kesbox");
        Ok(Self(blocks.into_iter().map(|entry| (entry.block.identity, entry)).collect()))
    }

    pub(super) fn to_json(&self) -> Result<Vec<u8>> {
        Ok(serde_json::to_vec(&Document { format: FORMAT, blocks: self.0.values().collect() })?)
    }

    /// The blocks that hold under a bundle of this version.
    pub(super) fn in_force(&self, version: u64) -> impl Iterator<Item = &Block> {
        let holds =
            move |entry: &&Entry| entry.lifted_by.is_none_or(|lifted_by| version < lifted_by);
        self.0.values().filter(holds).map(|entry| &entry.block)
    }

    pub(super) fn has_room_for(&self, identity: &Identity) -> bool {
        self.0.len() < MAX_BLOCKS || self.0.contains_key(identity)
    }

    /// A block that would replace the identity's earlier one, whatever the clocks say. Its new ID
    /// puts it out of reach of every bundle signed so far.
    pub(super) fn next(&self, identity: Identity, by: Identity) -> Block {
        let earliest =
            self.0.get(&identity).map(|last| last.block.at + SignedDuration::from_nanos(1));
        let at = earliest.into_iter().fold(Timestamp::now(), Timestamp::max);
        Block { identity, block: hex::encode(kesbox_keystore::crypto::random::<8>()), at, by }
    }

    pub(super) fn add(&mut self, block: Block) {
        self.0.insert(block.identity, Entry { block, lifted_by: None });
    }

    /// Takes the key store's word, except for blocks later than any that it knows. Returns the
    /// changes that other nodes have thereby made here.
    pub(super) fn merge(&mut self, stored: &Self) -> Vec<Change> {
        let mut news = Vec::new();
        for (identity, entry) in &stored.0 {
            if self.0.get(identity).is_none_or(|own| own.block.at <= entry.block.at) {
                let own = self.0.insert(*identity, entry.clone());
                let own = own.filter(|own| own.block == entry.block);
                let change = match (own.map(|own| own.lifted_by), entry.lifted_by) {
                    (None, None) => Change::new(Action::Block).by(entry.block.by),
                    (Some(None), Some(by)) => Change::new(Action::Unblock).with("lifted_by", by),
                    _ => continue,
                };
                news.push(change.with("block", &entry.block).with("from_store", true));
            }
        }
        news
    }

    /// Lifts the blocks that a verified bundle names, and returns them.
    pub(super) fn lift(&mut self, manifest: &Manifest) -> Vec<Block> {
        let lift = |Unblock { identity, block }: &Unblock| {
            let entry = self.0.get_mut(identity)?;
            (entry.lifted_by.is_none() && entry.block.block == *block).then(|| {
                entry.lifted_by = Some(manifest.version);
                entry.block.clone()
            })
        };
        manifest.unblock.iter().filter_map(lift).collect()
    }

    pub(super) fn without_lifted(mut self) -> Self {
        self.0.retain(|_, entry| entry.lifted_by.is_none());
        self
    }
}
