//! A copy of the whole store as it was at one moment, and the file that holds one.
//!
//! Taking, reading and restoring a copy need no HSM: it holds the stored bytes, and no secret.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::ops::Bound;

use jiff::Timestamp;
use sha2::{Digest as _, Sha256};

use super::error::{KeyError, Result};
use super::format::{Authenticator, Header, Record, StoredDocument, path, peek};
use super::setup::holds_anything;
use crate::recovery::RecoveryInfo;
use crate::store::{MOST_BYTES, MOST_WRITES, Store, StoreError, StoreSettings, Transaction};

const MAGIC: &[u8] = b"kesbox backup ";
const FORMAT: &[u8] = b"1\n";
/// Above any path or value that is written.
const LARGEST_FIELD: u32 = 4 << 20;

pub struct Backup {
    pub(super) entries: BTreeMap<String, Vec<u8>>,
    pub(super) taken_at: Timestamp,
}

impl Backup {
    /// Copies a store, which may be in use.
    pub async fn of_store(settings: &StoreSettings) -> Result<Self> {
        Self::of(&Store::open(settings).await?).await
    }

    /// Reads a backup file, and refuses one that is cut short or altered by accident.
    pub fn read(file: impl Read) -> io::Result<Self> {
        let mut file = Summed(BufReader::new(file), Sha256::new());
        Self::read_summed(&mut file).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => invalid("the backup is cut short"),
            _ => error,
        })
    }

    pub fn write(&self, file: impl Write) -> io::Result<()> {
        let mut file = Summed(BufWriter::new(file), Sha256::new());
        file.put(&[MAGIC, FORMAT].concat())?;
        file.put_field(self.taken_at.to_string().as_bytes())?;
        file.put(&(self.entries.len() as u64).to_be_bytes())?;
        for (path, value) in &self.entries {
            file.put_field(path.as_bytes())?;
            file.put_field(value)?;
        }
        let Summed(mut file, sum) = file;
        file.write_all(&sum.finalize())?;
        file.flush()
    }

    pub fn taken_at(&self) -> Timestamp {
        self.taken_at
    }

    /// Every name that has a record, deleted ones included, in byte order.
    pub fn names(&self) -> BTreeSet<&str> {
        self.under(path::RECORDS).filter_map(|(path, _)| path::name_in(path)).collect()
    }

    /// What the copy says of its recovery key. Combining the shares is what checks it.
    pub fn recovery(&self) -> Result<Option<RecoveryInfo>> {
        Ok(self.unchecked_header()?.recovery.map(|recovery| recovery.info))
    }

    /// Writes the copy into an empty store of either kind.
    ///
    /// The header goes last, so an interrupted restore is no store at all, and can be repeated.
    pub async fn restore(&self, settings: &StoreSettings) -> Result<()> {
        let store = Store::create(settings).await?;
        let header = self.stored_header()?.to_vec();
        let claim = Some([self.taken_at.to_string().as_bytes(), &header].concat());
        let occupied = || {
            KeyError::Setup(format!(
                "{settings} is not empty, and a restore overwrites nothing; move the file aside, \
                 or give `keystore` another path or prefix"
            ))
        };

        let [claimed] = store.get([path::RESTORING]).await?;
        if claimed != claim && holds_anything(&store).await? {
            return Err(occupied());
        }
        let expecting = |claim: &Option<Vec<u8>>| Transaction {
            expect: vec![(path::HEADER.into(), None), (path::RESTORING.into(), claim.clone())],
            write: Vec::new(),
        };
        let commit = async |batch| store.commit(batch).await?.then_some(()).ok_or_else(occupied);

        let (mut batch, mut size) = (expecting(&claimed), 0);
        batch.write.push((path::RESTORING.into(), claim.clone()));
        for (path, value) in self.entries.iter().filter(|(path, _)| *path != path::HEADER) {
            if batch.write.len() == MOST_WRITES || size + value.len() > MOST_BYTES {
                commit(std::mem::replace(&mut batch, expecting(&claim))).await?;
                size = 0;
            }
            size += value.len();
            batch.write.push((path.clone(), Some(value.clone())));
        }
        commit(batch).await?;
        let write = vec![(path::HEADER.into(), Some(header)), (path::RESTORING.into(), None)];
        commit(Transaction { write, ..expecting(&claim) }).await
    }

    pub(super) async fn of(store: &Store) -> Result<Self> {
        let taken_at = Timestamp::now();
        let entries: BTreeMap<_, _> = store.scan("").await?.into_iter().collect();
        if !entries.contains_key(path::HEADER) {
            return Err(StoreError::Missing(store.place().into()).into());
        }
        Ok(Self { entries, taken_at })
    }

    pub(super) fn stored_header(&self) -> Result<&[u8]> {
        let header = self.entries.get(path::HEADER).map(Vec::as_slice);
        header.ok_or_else(|| KeyError::Damaged("the backup has no header".into()))
    }

    pub(super) fn unchecked_header(&self) -> Result<Header> {
        peek(path::HEADER, self.stored_header()?)
    }

    pub(super) fn record(&self, auth: &Authenticator, name: &str) -> Result<Option<Record>> {
        let shelves = path::shelves(name).map(|path| self.entries.get(&path).map(Vec::as_slice));
        Record::decode(auth, name, shelves)
    }

    pub(super) fn document(&self, listed: &StoredDocument) -> Option<Vec<u8>> {
        listed.assemble(listed.paths().map(|path| self.entries.get(&path).cloned()))
    }

    pub(super) fn under(
        &self,
        prefix: &str,
    ) -> impl DoubleEndedIterator<Item = (&String, &Vec<u8>)> {
        let end = format!("{prefix}{}", char::MAX);
        self.entries.range::<str, _>((Bound::Included(prefix), Bound::Excluded(end.as_str())))
    }

    fn read_summed(file: &mut Summed<impl Read>) -> io::Result<Self> {
        if !file.take(MAGIC.len()).is_ok_and(|magic| magic == MAGIC) {
            return Err(invalid("this is not a file made by `kesbox backup`"));
        }
        if file.take(FORMAT.len())? != FORMAT {
            return Err(invalid("the backup is damaged, or needs a later release of kesbox"));
        }
        let taken_at = file.take_text()?.parse().map_err(|_| altered())?;
        let mut entries = BTreeMap::new();
        for _ in 0..u64::from_be_bytes(file.take_array()?) {
            entries.insert(file.take_text()?, file.take_field()?);
        }
        let sum: [u8; 32] = file.1.clone().finalize().into();
        if file.take_array()? != sum || file.0.read(&mut [0])? != 0 {
            return Err(altered());
        }
        Ok(Self { entries, taken_at })
    }
}

/// A reader or writer, and the SHA-256 of what has passed through it.
struct Summed<T>(T, Sha256);

impl<T: Write> Summed<T> {
    fn put(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.1.update(bytes);
        self.0.write_all(bytes)
    }

    fn put_field(&mut self, bytes: &[u8]) -> io::Result<()> {
        let length = u32::try_from(bytes.len()).ok().filter(|length| *length <= LARGEST_FIELD);
        let length = length.ok_or_else(|| invalid("the store has an entry of over 4 MiB"))?;
        self.put(&length.to_be_bytes())?;
        self.put(bytes)
    }
}

impl<T: Read> Summed<T> {
    fn take(&mut self, length: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        self.0.read_exact(&mut bytes)?;
        self.1.update(&bytes);
        Ok(bytes)
    }

    fn take_array<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        self.take(N)?.try_into().map_err(|_| altered())
    }

    fn take_field(&mut self) -> io::Result<Vec<u8>> {
        match u32::from_be_bytes(self.take_array()?) {
            length @ ..=LARGEST_FIELD => self.take(length as usize),
            _ => Err(altered()),
        }
    }

    fn take_text(&mut self) -> io::Result<String> {
        String::from_utf8(self.take_field()?).map_err(|_| altered())
    }
}

fn altered() -> io::Error {
    invalid("the backup is damaged")
}

fn invalid(why: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, why)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_backup_file_is_read_only_whole_and_unchanged() {
        let entries = [("header".into(), b"one".to_vec()), ("key/live/a".into(), Vec::new())];
        let backup = Backup { entries: entries.into(), taken_at: Timestamp::now() };
        let mut file = Vec::new();
        backup.write(&mut file).unwrap();
        let read = Backup::read(&file[..]).unwrap();
        assert_eq!((read.entries, read.taken_at), (backup.entries, backup.taken_at));

        for bit in 0..file.len() * 8 {
            let mut flipped = file.clone();
            flipped[bit / 8] ^= 1 << (bit % 8);
            assert!(Backup::read(&flipped[..]).is_err(), "bit {bit}");
            assert!(Backup::read(&file[..bit / 8]).is_err(), "length {}", bit / 8);
        }
        assert!(Backup::read(&[&file[..], b"\n"].concat()[..]).is_err());
    }
}
