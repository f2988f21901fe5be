//! Copying a log's batches, unchanged, for safekeeping elsewhere.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::source::Source;
use super::walk::{Extent, Unpack, Walk};
use crate::format::batch::{Header, Kind};
use crate::format::{Chain, Head, LogId, PerChain, Position, event};
use kesbox_base::files::{self, Access, MIB};

const CURSOR_FORMAT: u32 = 1;

/// Where an export ended, for the next to go on from.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Cursor {
    format: u32,
    #[serde(flatten)]
    pub(crate) position: Position,
}

impl Cursor {
    pub(crate) fn at(position: Position) -> Self {
        Self { format: CURSOR_FORMAT, position }
    }

    /// Reads a cursor's file, if there is one.
    pub fn read(path: &Path) -> Result<Option<Self>> {
        if !path.try_exists().with_context(|| format!("cannot read {}", path.display()))? {
            return Ok(None);
        }
        serde_json::from_str(&files::read_text(path, MIB)?).map(Some).with_context(|| {
            format!(
                "{} is not a cursor; without it, the log is read from its start",
                path.display()
            )
        })
    }

    pub fn save(&self, path: &Path) -> Result<()> {
        files::write(path, (serde_json::to_string_pretty(self)? + "\n").as_bytes(), Access::Owner)
    }

    /// The batches that it has come to in `log`.
    pub(crate) fn heads_in(&self, log: LogId) -> Result<PerChain<Head>> {
        let Self { format, position: Position { log: own, heads } } = *self;
        ensure!(format == CURSOR_FORMAT, "the cursor's format {format} needs a newer kesbox");
        ensure!(own == log, "the cursor is for log {own}, but this is log {log}");
        Ok(heads)
    }
}

#[derive(Serialize, Deserialize)]
pub struct Exported {
    pub cursor: Cursor,
    pub records: u64,
    /// The chains that have lost records, to the budget, which no export holds.
    pub gaps: Vec<Chain>,
}

/// Writes everything after `cursor` in the log of a state folder. Exports may be concatenated.
pub fn export(state: &Path, cursor: Option<&Cursor>, out: &mut impl Write) -> Result<Exported> {
    let (source, position) = Source::snapshot(state)?;
    let after = cursor.map(|cursor| cursor.heads_in(source.log)).transpose()?.unwrap_or_default();
    let extent = event::pack(Timestamp::now(), "export", &Extent { after, until: position.heads })?;
    let header = Header::new(source.log, Chain::Changes, Kind::Export, Head::default(), &extent);
    out.write_all(&header.encode())?;
    out.write_all(&extent.frames)?;

    let (mut records, mut gaps) = (0, Vec::new());
    for chain in Chain::ALL {
        let mut walk = Walk::new(&source, chain);
        records += copy_after(after[chain], &mut walk, out)?;
        let has_gap = walk.first.is_some_and(|first| first > after[chain].batch + 1);
        ensure!(
            !has_gap || chain != Chain::Changes || was_archived(&source)?,
            "the earliest changes have been removed"
        );
        if has_gap && cursor.is_some() && chain != Chain::Checkpoints {
            gaps.push(chain);
        }
    }
    Ok(Exported { cursor: Cursor::at(position), records, gaps })
}

fn copy_after(after: Head, walk: &mut Walk, out: &mut impl Write) -> Result<u64> {
    let mut records = 0;
    walk.skip_segments_before(after.batch);
    while let Some(header) = next_after(after, walk)? {
        walk.copy(&header, out)?;
        records += header.span.records;
    }
    Ok(records)
}

/// The next batch past a cursor's, with which the chain must still agree.
pub(super) fn next_after(after: Head, walk: &mut Walk) -> Result<Option<Header>> {
    let chain = walk.chain;
    walk.unpack = Unpack::Across(after.batch);
    while let Some(header) = walk.next_batch()? {
        ensure!(
            header.agrees_with(after),
            "{chain} batch {} is not the one that the cursor names: the log has been rewritten",
            after.batch
        );
        if header.head.batch > after.batch {
            return Ok(Some(header));
        }
    }
    ensure!(
        walk.head.batch >= after.batch,
        "the {chain} end at batch {}, but the cursor is at {}: the log has been cut back",
        walk.head.batch,
        after.batch
    );
    Ok(None)
}

/// Whether a notice accounts for the changes before the first that is there.
fn was_archived(source: &Source) -> Result<bool> {
    let mut walk = Walk::new(source, Chain::Changes);
    while let Some(header) = walk.next_batch()? {
        if header.kind == Kind::Archived {
            walk.load(&header)?;
            if walk.first <= walk.parse::<event::Archived>()?.last.batch.checked_add(1) {
                return Ok(true);
            }
        }
    }
    Ok(false)
}
