//! The backup format: a date and a run of entries, under a checksum. Both directions stream.

use std::io::{self, BufReader, BufWriter, Read, Write};

use jiff::Timestamp;
use sha2::{Digest as _, Sha256};

use crate::store::Entry;

const MAGIC: &[u8] = b"kesbox backup ";
const FORMAT: &[u8] = b"1\n";
/// Above any path or value that is written.
const LARGEST_FIELD: u32 = 4 << 20;

pub fn write(
    file: impl Write,
    taken_at: Timestamp,
    count: usize,
    entries: impl Iterator<Item = io::Result<Entry>>,
) -> io::Result<()> {
    let mut file = Summed(BufWriter::new(file), Sha256::new());
    file.put(&[MAGIC, FORMAT].concat())?;
    file.put_field(taken_at.to_string().as_bytes())?;
    file.put(&(count as u64).to_be_bytes())?;
    for entry in entries {
        let (path, value) = entry?;
        file.put_field(path.as_bytes())?;
        file.put_field(&value)?;
    }
    let Summed(mut file, sum) = file;
    file.write_all(&sum.finalize())?;
    file.flush()
}

/// Refuses a file that is cut short or altered by accident, perhaps after `take` has had all of it.
pub fn read(file: impl Read, take: impl FnMut(Entry) -> io::Result<()>) -> io::Result<Timestamp> {
    let mut file = Summed(BufReader::new(file), Sha256::new());
    read_summed(&mut file, take).map_err(|error| match error.kind() {
        io::ErrorKind::UnexpectedEof => invalid("the backup is cut short"),
        _ => error,
    })
}

fn read_summed(
    file: &mut Summed<impl Read>,
    mut take: impl FnMut(Entry) -> io::Result<()>,
) -> io::Result<Timestamp> {
    if !file.take(MAGIC.len()).is_ok_and(|magic| magic == MAGIC) {
        return Err(invalid("this is not a file made by `kesbox backup`"));
    }
    if file.take(FORMAT.len())? != FORMAT {
        return Err(invalid("the backup is damaged, or needs a later release of kesbox"));
    }
    let taken_at = file.take_text()?.parse().map_err(|_| altered())?;
    for _ in 0..u64::from_be_bytes(file.take_array()?) {
        take((file.take_text()?, file.take_field()?))?;
    }
    let sum: [u8; 32] = file.1.clone().finalize().into();
    if file.take_array()? != sum || file.0.read(&mut [0])? != 0 {
        return Err(altered());
    }
    Ok(taken_at)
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
        let (now, mut file) = (Timestamp::now(), Vec::new());
        write(&mut file, now, 2, entries.iter().cloned().map(Ok)).unwrap();
        let read = |file: &[u8]| {
            let mut all = Vec::new();
            let push = |entry| {
                all.push(entry);
                Ok(())
            };
            read(file, push).map(|taken_at| (all, taken_at))
        };
        assert_eq!(read(&file).unwrap(), (entries.into(), now));

        for bit in 0..file.len() * 8 {
            let mut flipped = file.clone();
            flipped[bit / 8] ^= 1 << (bit % 8);
            assert!(read(&flipped).is_err(), "bit {bit}");
            assert!(read(&file[..bit / 8]).is_err(), "length {}", bit / 8);
        }
        assert!(read(&[&file[..], b"\n"].concat()).is_err());
    }
}
