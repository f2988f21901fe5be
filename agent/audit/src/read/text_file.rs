//! A file of JSON lines, such as `audit show --json` and `audit follow` print.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::entry::Entry;
use crate::format::batch::SIZE_LIMIT;

pub struct TextFile {
    path: PathBuf,
    input: BufReader<File>,
    line: Vec<u8>,
    number: u64,
    /// Whether `line` waits to be taken.
    is_filled: bool,
}

impl TextFile {
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
        let (path, input) = (path.to_owned(), BufReader::new(file));
        Ok(Self { path, input, line: Vec::new(), number: 0, is_filled: false })
    }

    /// Reads on until there is a line to take, or none is left.
    pub fn fill(&mut self) -> Result<()> {
        while !self.is_filled {
            self.line.clear();
            self.number += 1;
            let read = (&mut self.input).take(SIZE_LIMIT as u64).read_until(b'\n', &mut self.line);
            if read.with_context(|| format!("cannot read {}", self.path.display()))? == 0 {
                break;
            }
            ensure!(
                self.line.len() < SIZE_LIMIT,
                "{} is over {SIZE_LIMIT} bytes long",
                self.place()
            );
            self.is_filled = !self.trimmed().is_empty();
        }
        Ok(())
    }

    /// Text that sorts as the next line's time does. Another tool may have moved that field.
    pub fn next_time(&self) -> Option<&[u8]> {
        const FIELD: &[u8] = br#""time":""#;
        let start = || memchr::memmem::find(&self.line, FIELD).map_or(0, |at| at + FIELD.len());
        self.is_filled.then(|| &self.line[start()..])
    }

    pub fn take(&mut self) -> Result<Entry<'_>> {
        self.is_filled = false;
        Entry::parse(self.trimmed())
            .with_context(|| format!("{} is not an audit record", self.place()))
    }

    fn trimmed(&self) -> &[u8] {
        self.line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&self.line).trim_ascii()
    }

    fn place(&self) -> String {
        format!("{}, line {}", self.path.display(), self.number)
    }
}
