//! Packing the loose batches of a closed segment, and merging it into the one before.
//!
//! Each step leaves a whole chain: packing replaces a file, and merging counts only once the merged
//! file is gone, since a segment ends where the next begins.

use std::fs::{self, File};
use std::io::{self, BufWriter, Seek, SeekFrom, Write};

use anyhow::{Context, Result, ensure};

use crate::format::batch::Header;
use crate::format::pack::{Packer, loose_text};
use crate::format::tail::HeadFile;
use crate::read::source::Source;
use crate::read::walk::Walk;
use crate::write::retention::BoundedChain;

/// How many segments before the open one a server looks at when it starts.
const LOOKED_BACK: usize = 3;

/// How far one chain has been packed.
#[derive(Default)]
pub struct Packing {
    /// The first segment that has not been looked at.
    next: Option<u64>,
    /// The batch that follows the segment last merged into, and that segment's length.
    merged: Option<(u64, u64)>,
}

impl Packing {
    pub fn pack(&mut self, chain: &BoundedChain) -> Result<()> {
        if !chain.is_upgraded() || !chain.take_has_rolled() {
            return Ok(());
        }
        let (folder, name) = (&chain.appender.folder, chain.appender.chain);
        let open = HeadFile::for_writing(folder, name)?.settle()?;
        let mut segments = folder.segments(name)?;
        segments.retain(|first| *first <= open);
        let recent = segments.iter().rev().take(LOOKED_BACK + 1).next_back();
        let from = self.next.or(recent.copied()).unwrap_or(0);
        // A segment that fails is not tried again: it is whole as it is, and only larger.
        self.next = Some(open);

        let mut before = None;
        for pair in segments.windows(2) {
            let (first, next) = (pair[0], pair[1]);
            if first >= from {
                pack_segment(chain, first, next)?;
                if before.map(|before| self.merge(chain, before, first, next)).transpose()?
                    == Some(true)
                {
                    continue;
                }
            }
            before = Some(first);
        }
        chain.measure().map(drop)
    }

    /// Moves the segment `first`, which `next` follows, to the end of `before` if there is room.
    fn merge(&mut self, chain: &BoundedChain, before: u64, first: u64, next: u64) -> Result<bool> {
        let (folder, name) = (&chain.appender.folder, chain.appender.chain);
        let [to, from] = [before, first].map(|segment| folder.segment_path(name, segment));
        if to.metadata()?.len() + from.metadata()?.len() > chain.segment_size() {
            return Ok(false);
        }
        let end = match self.merged.take() {
            Some((following, end)) if following == first => end,
            _ => end_of(chain, before, first)?,
        };
        let length = end_of(chain, first, next)?;
        let mut file = File::options().write(true).open(&to)?;
        file.set_len(end)?;
        file.seek(SeekFrom::End(0))?;
        io::copy(&mut io::Read::take(File::open(&from)?, length), &mut file)?;
        file.sync_data()?;
        // Readers open their segments under this lock.
        let _lock = HeadFile::for_writing(folder, name)?;
        fs::remove_file(&from)?;
        File::open(folder.path())?.sync_all()?;
        self.merged = Some((next, end + length));
        Ok(true)
    }
}

fn pack_segment(chain: &BoundedChain, first: u64, next: u64) -> Result<()> {
    let mut has_loose = false;
    visit(chain, first, next, |walk, header| {
        walk.load(header)?;
        has_loose |= loose_text(header, &walk.frames).is_some();
        Ok(())
    })?;
    if !has_loose {
        return Ok(());
    }
    let (folder, name) = (&chain.appender.folder, chain.appender.chain);
    folder.replace_segment(name, first, |out: &mut BufWriter<&File>| {
        let mut packer = Packer::default();
        visit(chain, first, next, |walk, header| {
            walk.load(header)?;
            let text = loose_text(header, &walk.frames);
            if text.is_none() || packer.is_full() {
                out.write_all(&packer.finish()?)?;
            }
            match text {
                Some(text) => packer.add(header, text),
                None => walk.copy(header, out)?,
            }
            Ok(())
        })?;
        Ok(out.write_all(&packer.finish()?)?)
    })
}

/// Where the batches of the segment `first` end in its file.
fn end_of(chain: &BoundedChain, first: u64, next: u64) -> Result<u64> {
    let mut end = 0;
    visit(chain, first, next, |walk, _| {
        end = walk.offsets().unwrap_or_default().end;
        Ok(())
    })?;
    Ok(end)
}

fn visit(
    chain: &BoundedChain,
    first: u64,
    next: u64,
    mut visit: impl FnMut(&mut Walk, &Header) -> Result<()>,
) -> Result<()> {
    let (source, _) = Source::snapshot(chain.appender.folder.path())?;
    let name = chain.appender.chain;
    let mut walk = Walk::new(&source.only(name, first..next), name);
    while walk.head.batch + 1 < next {
        let header =
            walk.next_batch()?.with_context(|| format!("{name} before {next} are missing"))?;
        visit(&mut walk, &header)?;
    }
    ensure!(walk.head.batch + 1 == next, "{}: it overlaps the next segment", walk.place());
    Ok(())
}
