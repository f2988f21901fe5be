//! Records in order of time, from any number of logs, exports and files of JSON lines.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;

use super::entry::Entry;
use super::lines::{Batches, Lines};
use super::source::Source;
use super::survey::{Gap, Remnant, Survey, node_of, text};
use super::text_file::TextFile;
use super::walk::Walk;
use crate::format::batch::MAGIC;
use crate::format::event::format_time;
use crate::format::{Chain, PerChain};

/// What a reader may leave out, to save time. It reads every change all the same.
#[derive(Clone, Copy, Default)]
pub struct Scope {
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
    pub only_changes: bool,
    /// Strangers succeed only on open routes, so what is lost of theirs is then not told.
    pub only_successes: bool,
}

/// One of the logs that are read, and the times of its first and last full record.
#[derive(Clone, Debug, serde::Serialize)]
pub struct Node {
    pub node: String,
    pub from: String,
    pub until: String,
}

/// Checks the hashes of what it reads, but no signatures: that is `verify`.
#[derive(Default)]
pub struct Reader {
    pub(super) streams: Vec<(String, Lines)>,
    files: Vec<TextFile>,
    gaps: Vec<Gap>,
    nodes: Vec<Node>,
}

impl Reader {
    /// Opens state folders, audit folders, exports and files of JSON lines. Each log's exports come
    /// in the order they were made. A folder is read as it is now, also while a server writes to it.
    pub fn open(paths: &[PathBuf]) -> Result<Self> {
        Self::within(paths, Scope::default())
    }

    pub fn within(paths: &[PathBuf], scope: Scope) -> Result<Self> {
        ensure!(!paths.is_empty(), "no audit log was named");
        let (logs, texts): (Vec<_>, Vec<_>) =
            paths.iter().cloned().partition(|path| path.is_dir() || starts_with_a_batch(path));
        let files = texts.iter().map(|path| TextFile::open(path)).collect::<Result<_>>()?;
        let mut reader = Self { files, ..Self::default() };
        for source in Source::of_each_log(&logs)? {
            reader.add(&source, scope)?;
        }
        reader.gaps.sort_by(|a, b| a.time.cmp(&b.time));
        Ok(reader)
    }

    /// Reads the last two segments of a folder's changes, at a cost that does not grow with the log.
    pub(crate) fn latest_changes(folder: &Path) -> Result<Self> {
        let (mut source, _) = Source::snapshot(folder)?;
        let parts = &mut source.parts[Chain::Changes];
        parts.drain(..parts.len().saturating_sub(2));
        let lines = Lines::of_batches(Batches::all(Walk::new(&source, Chain::Changes)))?;
        Ok(Self { streams: vec![(String::new(), lines)], ..Self::default() })
    }

    /// Where the scope has only counts, or nothing. Changes that are missing before it count too,
    /// if they leave its rules unknown. Files of lines hold their gaps as records.
    pub fn gaps(&self) -> &[Gap] {
        &self.gaps
    }

    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    pub fn next_entry(&mut self) -> Result<Option<Entry<'_>>> {
        self.streams.iter_mut().try_for_each(|(_, lines)| lines.fill())?;
        self.files.iter_mut().try_for_each(TextFile::fill)?;
        let stream = (self.streams.iter_mut())
            .filter(|(_, lines)| lines.next_time().is_some())
            .min_by(|a, b| a.1.next_time().cmp(&b.1.next_time()));
        let file = (self.files.iter_mut())
            .filter(|file| file.next_time().is_some())
            .min_by(|a, b| a.next_time().cmp(&b.next_time()));
        match (stream, file) {
            (None, None) => Ok(None),
            (Some((_, lines)), Some(file)) if file.next_time() < lines.next_time() => {
                file.take().map(Some)
            }
            (None, Some(file)) => file.take().map(Some),
            (Some((node, lines)), _) => {
                let (line, supply) = lines.take().expect("it has a next time");
                let entry =
                    Entry::parse(line).with_context(|| format!("{}: bad record", supply.place()));
                Ok(Some(Entry { node: node.as_str().into(), lacks_node: true, ..entry? }))
            }
        }
    }

    fn add(&mut self, source: &Source, scope: Scope) -> Result<()> {
        let node = node_of(source);
        let chains = if scope.only_changes { &Chain::ALL[..1] } else { &Chain::ALL };
        let surveyed = if scope.only_changes { chains } else { &Chain::OF_RECORDS };
        let Survey { gaps, counts, carried, rules, span } =
            Survey::of(source, &node, surveyed, PerChain::default())?;

        let (since, until) = (scope.since.map(format_time), scope.until.map(format_time));
        // The rules that an archive leaves make up for the first gap in the changes, and no other.
        let mut has_rules = !rules.is_empty();
        self.gaps.extend(gaps.into_iter().filter(|gap| {
            ((gap.chain == Chain::Changes && !std::mem::take(&mut has_rules))
                || since.as_ref().is_none_or(|since| gap.until >= *since))
                && until.as_ref().is_none_or(|until| gap.time < *until)
                && !(gap.chain == Chain::Strangers && scope.only_successes)
        }));
        self.nodes.push(Node {
            node: node.clone(),
            from: text(span.earliest),
            until: text(span.latest),
        });

        let since = scope.since.map_or(i64::MIN, Timestamp::as_microsecond);
        let until = scope.until.map_or(i64::MAX, Timestamp::as_microsecond);
        self.streams.push((node.clone(), Lines::of_remnants(rules)?));
        for &chain in chains {
            let mut batches = Batches::all(Walk::new(source, chain));
            batches.walk.allows_gaps = true;
            if chain != Chain::Changes {
                batches.period = since..=until;
            }
            self.streams.push((node.clone(), Lines::of_batches(batches)?));
        }
        for mut remnants in [counts, carried] {
            remnants.retain(|Remnant { span, .. }| span.latest >= since && span.earliest <= until);
            if !remnants.is_empty() {
                self.streams.push((node.clone(), Lines::of_remnants(remnants)?));
            }
        }
        Ok(())
    }
}

/// False for a pipe too, which is left unread.
fn starts_with_a_batch(path: &Path) -> bool {
    let mut start = [0; MAGIC.len()];
    path.is_file()
        && File::open(path).and_then(|file| file.read_exact_at(&mut start, 0)).is_ok()
        && start == *MAGIC
}
