//! Records in order of time, from a node's log, from exports, or from `audit show --json`.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;

use super::entry::Entry;
use super::lines::Lines;
use super::source::Source;
use super::walk::Walk;
use crate::format::Chain;
use crate::format::batch::{MAGIC, SIZE_LIMIT};

/// Checks the hashes of what it reads, but no signatures: that is `verify`.
pub struct Reader(Input);

enum Input {
    Chains(Vec<Lines>),
    Text(TextFiles),
}

impl Reader {
    /// Opens a state folder, its audit folder, exports of one log, or files of JSON lines.
    /// A folder is read as it is at this moment, also while a server writes to it.
    pub fn open(paths: &[PathBuf]) -> Result<Self> {
        if paths.first().is_some_and(|path| !path.is_dir() && !starts_with_a_batch(path)) {
            let paths = paths.iter().cloned().collect();
            return Ok(Self(Input::Text(TextFiles { paths, ..TextFiles::default() })));
        }
        let source = Source::open(paths)?;
        let chains = Chain::ALL.into_iter().map(|chain| Lines::new(Walk::new(&source, chain)));
        Ok(Self(Input::Chains(chains.collect::<Result<_>>()?)))
    }

    /// Reads the last two segments of a folder's changes, at a cost that does not grow with the log.
    pub(crate) fn latest_changes(folder: &Path) -> Result<Self> {
        let (mut source, _) = Source::snapshot(folder)?;
        let parts = &mut source.parts[Chain::Changes];
        parts.drain(..parts.len().saturating_sub(2));
        Ok(Self(Input::Chains(vec![Lines::new(Walk::new(&source, Chain::Changes))?])))
    }

    /// Saves time by passing over most records outside a period. Every change is still read.
    pub fn narrow(&mut self, since: Option<Timestamp>, until: Option<Timestamp>) {
        let Input::Chains(chains) = &mut self.0 else { return };
        let since = since.map_or(i64::MIN, Timestamp::as_microsecond);
        let until = until.map_or(i64::MAX, Timestamp::as_microsecond);
        for lines in chains.iter_mut().filter(|lines| lines.walk.chain != Chain::Changes) {
            lines.period = since..=until;
        }
    }

    /// Saves time by passing over most records that are not changes.
    pub fn narrow_to_changes(&mut self) {
        if let Input::Chains(chains) = &mut self.0 {
            chains.retain(|lines| lines.walk.chain == Chain::Changes);
        }
    }

    pub fn next_entry(&mut self) -> Result<Option<Entry<'_>>> {
        let chains = match &mut self.0 {
            Input::Chains(chains) => chains,
            Input::Text(files) => return files.next_entry(),
        };
        chains.iter_mut().try_for_each(Lines::fill)?;
        let earliest = (chains.iter_mut())
            .filter(|lines| lines.next_time().is_some())
            .min_by(|a, b| a.next_time().cmp(&b.next_time()));
        let Some((line, walk)) = earliest.and_then(Lines::take) else { return Ok(None) };
        Entry::parse(line).map(Some).with_context(|| format!("{}: bad record", walk.place()))
    }
}

/// False for a pipe too, which is left unread.
fn starts_with_a_batch(path: &Path) -> bool {
    let mut start = [0; MAGIC.len()];
    path.is_file()
        && File::open(path).and_then(|file| file.read_exact_at(&mut start, 0)).is_ok()
        && start == *MAGIC
}

#[derive(Default)]
struct TextFiles {
    paths: VecDeque<PathBuf>,
    input: Option<BufReader<File>>,
    line: Vec<u8>,
    number: u64,
}

impl TextFiles {
    fn next_entry(&mut self) -> Result<Option<Entry<'_>>> {
        loop {
            let Some(path) = self.paths.front() else { return Ok(None) };
            let failure = || format!("cannot read {}", path.display());
            let input = match &mut self.input {
                Some(input) => input,
                None => self.input.insert(BufReader::new(File::open(path).with_context(failure)?)),
            };
            self.line.clear();
            self.number += 1;
            input
                .take(SIZE_LIMIT as u64)
                .read_until(b'\n', &mut self.line)
                .with_context(failure)?;
            if self.line.is_empty() {
                self.paths.pop_front();
                (self.input, self.number) = (None, 0);
            } else if !trimmed(&self.line).is_empty() {
                break;
            }
        }
        let place = || format!("{}, line {}", self.paths[0].display(), self.number);
        ensure!(self.line.len() < SIZE_LIMIT, "{} is over {SIZE_LIMIT} bytes long", place());
        let entry = Entry::parse(trimmed(&self.line));
        entry.map(Some).with_context(|| format!("{} is not an audit record", place()))
    }
}

fn trimmed(line: &[u8]) -> &[u8] {
    line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line).trim_ascii()
}
