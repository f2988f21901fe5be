//! Copying a log's batches, unchanged, for safekeeping elsewhere.

use std::io::Write;
use std::path::Path;

use anyhow::{Result, ensure};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::source::Source;
use super::walk::{Extent, Walk};
use crate::format::batch::{Header, Kind};
use crate::format::{Chain, Head, Position, event};

const CURSOR_FORMAT: u32 = 1;

/// Where an export ended, for the next to go on from.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Cursor {
    format: u32,
    #[serde(flatten)]
    position: Position,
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
    if let Some(Cursor { format, position: Position { log, .. } }) = cursor {
        ensure!(*format == CURSOR_FORMAT, "the cursor's format {format} needs a newer kesbox");
        ensure!(*log == source.log, "the cursor is for log {log}, but this is log {}", source.log);
    }
    let after = cursor.map(|cursor| cursor.position.heads).unwrap_or_default();
    let extent = event::pack(Timestamp::now(), "export", &Extent { after, until: position.heads })?;
    let header = Header::new(source.log, Chain::Changes, Kind::Export, Head::default(), &extent);
    out.write_all(&header.encode())?;
    out.write_all(&extent.frames)?;

    let (mut records, mut gaps) = (0, Vec::new());
    for chain in Chain::ALL {
        let mut walk = Walk::new(&source, chain);
        records += copy_after(after[chain], &mut walk, out)?;
        let has_gap = walk.first.is_some_and(|first| first > after[chain].batch + 1);
        ensure!(!has_gap || chain != Chain::Changes, "the earliest changes have been removed");
        if has_gap && cursor.is_some() && chain != Chain::Checkpoints {
            gaps.push(chain);
        }
    }
    Ok(Exported { cursor: Cursor { format: CURSOR_FORMAT, position }, records, gaps })
}

fn copy_after(after: Head, walk: &mut Walk, out: &mut impl Write) -> Result<u64> {
    let chain = walk.chain;
    let mut records = 0;
    walk.skip_segments_before(after.batch);
    while let Some(header) = walk.next_batch()? {
        ensure!(
            header.agrees_with(after),
            "{chain} batch {} is not the one that was exported: the log has been rewritten",
            after.batch
        );
        if header.head.batch > after.batch {
            walk.load(&header)?;
            out.write_all(&header.encode())?;
            out.write_all(&walk.frames)?;
            records += header.span.records;
        }
    }
    ensure!(
        walk.head.batch >= after.batch,
        "the {chain} end at batch {}, but {} were exported: the log has been cut back",
        walk.head.batch,
        after.batch
    );
    Ok(records)
}
