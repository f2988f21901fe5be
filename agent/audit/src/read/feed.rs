//! A node's records as they reach its disk, from a cursor on.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::entry::Entry;
use super::export::Cursor;
use super::labels::Labels;
use super::lines::{Batches, Lines, Supply};
use super::reader::{Reader, Scope};
use super::source::Source;
use super::survey::{Survey, node_name, node_of};
use super::walk::Walk;
use crate::format::event::write_json;
use crate::format::{Chain, PerChain, Position};

/// How much of each chain one round takes from the disk, so that the cursor moves often.
const ROUND: usize = 64 << 10;

pub struct Feed {
    folder: PathBuf,
    node: String,
    labels: Labels,
    position: Position,
    /// Where the batches of `position` were in their files.
    offsets: PerChain<u64>,
}

impl Feed {
    /// Without a cursor it starts with the oldest record. Without `host`, checkpoints name the node.
    pub fn open(folder: &Path, cursor: Option<&Cursor>, host: Option<&str>) -> Result<Self> {
        let (source, _) = Source::snapshot(folder)?;
        let heads = cursor.map(|cursor| cursor.heads_in(source.log)).transpose()?;
        let mut labels = Labels::default();
        if heads.is_some() {
            let scope = Scope { only_changes: true, ..Scope::default() };
            let mut changes = Reader::within(&[folder.to_owned()], scope)?;
            while let Some(entry) = changes.next_entry()? {
                labels.observe(&entry);
            }
        }
        let node = host.map_or_else(|| node_of(&source), |host| node_name(host, source.log));
        let position = Position { log: source.log, heads: heads.unwrap_or_default() };
        Ok(Self { folder: folder.to_owned(), node, labels, position, offsets: PerChain::default() })
    }

    /// Just past the last round that succeeded.
    pub fn cursor(&self) -> Cursor {
        Cursor::at(self.position)
    }

    /// Goes back to one of its own earlier cursors.
    pub fn rewind(&mut self, cursor: Cursor) {
        self.position = cursor.position;
    }

    /// Hands `send` some of the next records, each with its JSON, and says whether the cursor has
    /// moved. What was pruned before its turn comes as a gap and whatever is left of it.
    pub fn round(&mut self, mut send: impl FnMut(&Entry, &[u8]) -> Result<()>) -> Result<bool> {
        let (source, now) = Source::snapshot(&self.folder)?;
        let after = self.cursor().heads_in(source.log)?;
        let (mut reader, mut json) = (Reader::default(), Vec::new());
        for chain in
            Chain::OF_RECORDS.into_iter().filter(|chain| now.heads[*chain] != after[*chain])
        {
            let mut walk = Walk::new(&source, chain);
            walk.skip_segments_before(
                after[chain].batch.saturating_add(1).min(now.heads[chain].batch),
            );
            walk.resume_at(after[chain], self.offsets[chain]);
            let batches = Batches { after: after[chain], allowance: ROUND, ..Batches::all(walk) };
            reader.streams.push((self.node.clone(), Lines::of_batches(batches)?));
        }

        let has_gap = |chain| {
            source.parts[chain]
                .first()
                .is_some_and(|part| part.first_batch.saturating_sub(1) > after[chain].batch)
        };
        if Chain::OF_RECORDS.into_iter().any(has_gap) {
            let mut survey = Survey::of(&source, &self.node, &Chain::OF_RECORDS, after)?;
            survey.rules.retain(|_| has_gap(Chain::Changes));
            for gap in survey.gaps {
                json.clear();
                write_json(&mut json, &gap);
                send(&Entry::parse(&json)?, &json)?;
            }
            for remnants in [survey.rules, survey.counts, survey.carried] {
                reader.streams.push((self.node.clone(), Lines::of_remnants(remnants)?));
            }
        }

        while let Some(entry) = reader.next_entry()? {
            self.labels.observe(&entry);
            self.labels.write_json(&entry, &mut json);
            send(&entry, &json)?;
        }
        for (_, lines) in reader.streams {
            if let Supply::Batches(batches) = lines.supply {
                let chain = batches.walk.chain;
                (self.position.heads[chain], self.offsets[chain]) = (batches.after, batches.offset);
            }
        }
        Ok(self.position.heads != after)
    }
}
