//! Writing and reading a segment's files.
//!
//! Each file is in the backup format twice over. The outer one has the inner one, encrypted under
//! the store key and bound to the file's name. The last file also has what opens the store key.

use std::sync::Arc;

use jiff::Timestamp;

use super::Destination;
use super::listing::{Segment, part_name, short};
use crate::crypto::random;
use crate::keystore::backup_file;
use crate::keystore::error::{KeyError, Result};
use crate::keystore::format::{Authenticator, Header, Id, Position, path};
use crate::keystore::view::View;
use crate::store::{Entry, MOST_BYTES};

/// Goes before the path of an entry that had not been committed yet.
pub const DRAFT: &str = "draft/";
const SEALED: &str = "sealed";
const OPENER: &str = "opener";

pub struct Writer<'a> {
    destination: &'a dyn Destination,
    /// Its header is the one under which everything in the segment is read.
    pub view: Arc<View>,
    tag: String,
    parts: usize,
    entries: Vec<Entry>,
    size: usize,
}

/// One file, decrypted. An empty value is a removal, since the store has none.
pub struct Contents {
    pub written_at: Timestamp,
    pub entries: Vec<Entry>,
}

impl<'a> Writer<'a> {
    pub fn new(destination: &'a dyn Destination, view: Arc<View>) -> Self {
        let tag = hex::encode(random::<8>());
        Self { destination, view, tag, parts: 0, entries: Vec::new(), size: 0 }
    }

    pub async fn put(&mut self, path: String, value: Option<Vec<u8>>) -> Result<()> {
        if self.size >= MOST_BYTES {
            self.flush(&part_name(self.view.header.revision, &self.tag, self.parts), None).await?;
            self.parts += 1;
        }
        let value = value.unwrap_or_default();
        self.size += path.len() + value.len();
        self.entries.push((path, value));
        Ok(())
    }

    /// Gives the segment up, with [`KeyError::Conflict`], if a read has met another header.
    pub fn confirm(&self, now: &View) -> Result<()> {
        now.tip()?;
        (now.stored_header == self.view.stored_header).then_some(()).ok_or(KeyError::Conflict)
    }

    pub async fn finish(mut self, copy: Id, from: Option<u64>, to: Position) -> Result<()> {
        let header = self.view.header.clone();
        self.put(path::HEADER.into(), Some(self.view.stored_header.clone())).await?;
        let segment = Segment {
            revision: header.revision,
            to: to.number,
            digest: short(to.digest),
            from,
            epoch: header.epoch(),
            copy: copy.to_string(),
            tag: self.tag.clone(),
            parts: self.parts,
        };
        let opener = Header { documents: Default::default(), resumes: None, ..header };
        let opener = serde_json::to_vec(&opener).expect("stored types always serialise");
        self.flush(&segment.to_string(), Some(opener)).await
    }

    async fn flush(&mut self, name: &str, opener: Option<Vec<u8>>) -> Result<()> {
        self.size = 0;
        let sealed = self.view.auth.conceal(name, &pack(std::mem::take(&mut self.entries))?);
        let outer = opener.map(|opener| (OPENER.into(), opener)).into_iter();
        self.destination.put(name, pack(outer.chain([(SEALED.into(), sealed)]).collect())?).await
    }
}

/// The inner error says how the file is missing or damaged.
pub async fn read(
    destination: &dyn Destination,
    auth: &Authenticator,
    segment: &Segment,
    name: &str,
) -> Result<std::result::Result<Contents, String>> {
    let Some(file) = destination.get(name).await? else {
        return Ok(Err(format!("the copy's file {name} is missing")));
    };
    let sealed = field(&file, SEALED);
    let inner = sealed.and_then(|(_, sealed)| auth.disclose(segment.epoch, name, &sealed));
    let contents = inner.and_then(|inner| unpack(&inner));
    Ok(contents.ok_or_else(|| format!("the copy's file {name} is damaged or forged")))
}

/// A segment's date and its header without the documents, both unchecked.
pub async fn opener(
    destination: &dyn Destination,
    segment: &Segment,
) -> Result<Option<(Timestamp, Header)>> {
    let file = destination.get(&segment.to_string()).await?;
    let opener = file.and_then(|file| field(&file, OPENER));
    Ok(opener.and_then(|(date, json)| Some((date, serde_json::from_slice(&json).ok()?))))
}

fn pack(entries: Vec<Entry>) -> Result<Vec<u8>> {
    let (mut file, count) = (Vec::new(), entries.len());
    let packing =
        backup_file::write(&mut file, Timestamp::now(), count, entries.into_iter().map(Ok));
    packing
        .map(|()| file)
        .map_err(|error| KeyError::Copy(format!("cannot copy the store: {error}")))
}

fn unpack(file: &[u8]) -> Option<Contents> {
    let mut entries = Vec::new();
    let written_at = backup_file::read(file, |entry| {
        entries.push(entry);
        Ok(())
    });
    Some(Contents { written_at: written_at.ok()?, entries })
}

fn field(file: &[u8], wanted: &str) -> Option<(Timestamp, Vec<u8>)> {
    let Contents { written_at, entries } = unpack(file)?;
    entries.into_iter().find_map(|(name, value)| (name == wanted).then_some((written_at, value)))
}
