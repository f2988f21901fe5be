//! Removing the changes that verified exports hold.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use zstd::bulk::Decompressor;

use crate::format::batch::{Kind, Payload, Span};
use crate::format::event::{self, Archived, Folded};
use crate::format::folder::Folder;
use crate::format::remnant::Text;
use crate::format::tail::HeadFile;
use crate::format::{Chain, Head, frames};
use crate::read::details::block_in;
use crate::read::entry::Entry;
use crate::read::source::Source;
use crate::read::survey::Survey;
use crate::read::verify::verify;
use crate::read::walk::Walk;
use crate::write::appender::Appender;

/// The changes that some exports hold, and that a checkpoint in them covers.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Archive {
    log: String,
    first_batch: u64,
    last: Head,
}

impl Archive {
    /// Verifies `exports` under `public_keys`.
    pub fn of(exports: &[PathBuf], public_keys: &[Vec<u8>]) -> Result<Self> {
        for path in exports {
            ensure!(!path.is_dir(), "{} is a folder; only exports make an archive", path.display());
        }
        let verified = verify(exports, public_keys, &[])?;
        let changes = &verified.chains[0];
        let first_batch = changes.first.filter(|first| *first <= changes.signed.batch);
        let first_batch =
            first_batch.context("these exports hold no change that a checkpoint covers")?;
        Ok(Self { log: verified.log, first_batch, last: changes.signed })
    }

    /// Removes them from the log in `state`, also beside a running server, and returns their size.
    /// The first release takes that for damage. It may be interrupted and repeated.
    pub fn remove_from(&self, state: &Path) -> Result<u64> {
        let (folder, chain) = (Folder::find(state)?, Chain::Changes);
        let (source, _) = Source::snapshot(state)?;
        let log = source.log.to_string();
        ensure!(log == self.log, "the exports are of log {}, but this is log {log}", self.log);
        let first = source.parts[chain].first().map_or(1, |part| part.first_batch);
        if first > self.last.batch {
            return Ok(0);
        }
        ensure!(
            self.first_batch <= first,
            "the log has changes from before these exports; give the earlier ones too"
        );
        self.walk_to_last(&source)?;
        let appender = Appender::open(&folder, chain)?;
        let rules = rules_in_force(&source, self.last.batch)?;

        // In a segment of its own, so that no other is still growing.
        let archived = Archived { last: self.last, uid: nix::unistd::getuid().as_raw() };
        let notice = event::pack(Timestamp::now(), "archived", &archived)?;
        appender.append(Kind::Archived, &notice, 1)?;
        appender.append(Kind::Carried, &rules, u64::MAX)?;
        let (source, _) = Source::snapshot(state)?;
        let mut walk = self.walk_to_last(&source)?;

        let head_file = HeadFile::for_writing(&folder, chain)?;
        head_file.settle()?;
        let (size, first_kept) = (folder.size(chain), self.last.batch + 1);
        let segments = folder.segments(chain)?;
        let next =
            segments.iter().find(|first| **first >= first_kept).context("the notice is gone")?;
        if *next > first_kept {
            folder.replace_segment(chain, first_kept, |out| {
                while walk.head.batch + 1 < *next {
                    let header = walk.next_batch()?.context("some changes are missing")?;
                    walk.copy(&header, out)?;
                }
                Ok(())
            })?;
        }
        for first in segments.iter().filter(|first| **first < first_kept) {
            let path = folder.segment_path(chain, *first);
            fs::remove_file(&path).with_context(|| format!("cannot remove {}", path.display()))?;
        }
        File::open(folder.path())?.sync_all()?;
        Ok(size.saturating_sub(folder.size(chain)))
    }

    fn walk_to_last(&self, source: &Source) -> Result<Walk> {
        let mut walk = Walk::new(source, Chain::Changes);
        walk.skip_segments_before(self.last.batch);
        while walk.head.batch < self.last.batch && walk.next_batch()?.is_some() {}
        ensure!(
            walk.head == self.last,
            "the log's changes differ from the exports': it has been cut back or rewritten"
        );
        Ok(walk)
    }
}

/// The changes that made the rules as of batch `last`. They stay, so that the log can still say
/// whose an identity is and what it could do.
fn rules_in_force(source: &Source, last: u64) -> Result<Payload> {
    // The lines of the latest change to each part of the rules, and of a configuration to come.
    let mut parts = BTreeMap::<String, (String, Vec<String>)>::new();
    let mut observe = |line: &[u8]| {
        let entry = Entry::parse(line)?;
        let (Some(id), Some(action)) = (entry.id, entry.action) else { return Ok(()) };
        let change = (id.to_owned(), vec![entry.line.to_owned()]);
        match (action, entry.outcome, block_in(&entry)?) {
            ("bundle" | "configuration", None, _) => parts.extend([(action.into(), change)]),
            ("block", None, Some(block)) => parts.extend([(block.identity.to_string(), change)]),
            ("unblock", None, Some(block)) => drop(parts.remove(&block.identity.to_string())),
            ("bundle" | "configuration" | "block", Some(outcome), _) => {
                let ended = parts.values_mut().filter(|(own, _)| own == id);
                ended.for_each(|(_, lines)| lines.push(entry.line.to_owned()));
                if (action, outcome) == ("configuration", "done") {
                    let done = parts.remove(action);
                    parts.extend(done.map(|done| ("configured".into(), done)));
                }
            }
            _ => {}
        }
        Ok(())
    };

    let (mut zstd, mut earlier) = (Decompressor::new()?, Vec::new());
    let survey = Survey::of(source, "", &[Chain::Changes], Default::default())?;
    survey.rules.iter().try_for_each(|rules| rules.place.load(&mut earlier))?;
    frames::for_each_line(&mut zstd, &earlier, &mut observe)?;
    let mut walk = Walk::new(source, Chain::Changes);
    while let Some(header) = walk.next_batch()?.filter(|header| header.head.batch <= last) {
        if !header.is_remnant() {
            walk.load(&header)?;
            frames::for_each_line(&mut zstd, &walk.frames, &mut observe)?;
        }
    }

    let (mut lines, mut text) =
        (Vec::from_iter(parts.into_values().flat_map(|it| it.1)), Text::default());
    lines.sort_unstable();
    lines.iter().try_for_each(|line| text.push(line.as_bytes()))?;
    text.into_payload(Folded { first_batch: 1, last_batch: last }, Span::default())
}
