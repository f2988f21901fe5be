//! An ordered map that may be larger than the memory.
//!
//! It is a temporary SQLite database. Past its cache it spills into a file that has no name, so a
//! process that is killed leaves nothing. Calls block, and it is not for secrets in the clear.

use std::sync::Arc;

use parking_lot::Mutex;
use rusqlite::{Connection, OptionalExtension, params};

use super::{Entry, MOST_BYTES, Range, Result, StoreError};

const PAGE: usize = 256;

/// Clones share the entries.
#[derive(Clone)]
pub(crate) struct Scratch(Arc<Mutex<Connection>>);

impl Scratch {
    pub fn new() -> Result<Self> {
        let scratch = Self(Mutex::new(Connection::open("").map_err(failed)?).into());
        // One transaction that never ends, since nothing here has to be durable.
        let set_up = "PRAGMA journal_mode = OFF; PRAGMA cache_size = -2048; BEGIN;
                      CREATE TABLE entries (path TEXT NOT NULL PRIMARY KEY, value BLOB NOT NULL);";
        scratch.with(|db| db.execute_batch(set_up)).map(|()| scratch)
    }

    pub fn get(&self, path: &str) -> Result<Option<Vec<u8>>> {
        let query = "SELECT value FROM entries WHERE path = ?";
        self.with(|db| db.prepare_cached(query)?.query_row([path], |row| row.get(0)).optional())
    }

    pub fn put(&self, path: &str, value: &[u8]) -> Result<()> {
        let change = "INSERT OR REPLACE INTO entries VALUES (?, ?)";
        self.with(|db| db.prepare_cached(change)?.execute(params![path, value]).map(drop))
    }

    pub fn remove(&self, path: &str) -> Result<()> {
        let change = "DELETE FROM entries WHERE path = ?";
        self.with(|db| db.prepare_cached(change)?.execute([path]).map(drop))
    }

    pub fn count(&self, prefix: &str) -> Result<usize> {
        let query = "SELECT count(*) FROM entries WHERE path >= ? AND path < ?";
        let bounds = [prefix, &Range::all(prefix).end()];
        self.with(|db| {
            db.query_row(query, bounds, |row| row.get(0).map(|count: i64| count as usize))
        })
    }

    /// In byte order. It reads a page at a time, so entries may be changed meanwhile.
    pub fn under(&self, prefix: &str) -> impl Iterator<Item = Result<Entry>> + use<> {
        self.pages(prefix, false)
    }

    pub fn backwards_under(&self, prefix: &str) -> impl Iterator<Item = Result<Entry>> + use<> {
        self.pages(prefix, true)
    }

    fn pages(&self, prefix: &str, backwards: bool) -> impl Iterator<Item = Result<Entry>> + use<> {
        let (scratch, mut rest) = (self.clone(), Some([prefix.into(), Range::all(prefix).end()]));
        let pages = std::iter::from_fn(move || {
            let [start, end] = rest.take()?;
            let page = match scratch.page([&start, &end], backwards) {
                Ok(page) => page,
                Err(error) => return Some(vec![Err(error)]),
            };
            let (last, _) = page.last()?;
            rest = Some(if backwards { [start, last.clone()] } else { [format!("{last}\0"), end] });
            Some(page.into_iter().map(Ok).collect())
        });
        pages.flatten()
    }

    fn page(&self, bounds: [&str; 2], backwards: bool) -> Result<Vec<Entry>> {
        let order = if backwards { "DESC" } else { "ASC" };
        let query = format!(
            "SELECT path, value FROM entries WHERE path >= ? AND path < ? ORDER BY path {order}"
        );
        self.with(|db| {
            let (mut query, mut page, mut size) = (db.prepare_cached(&query)?, Vec::new(), 0);
            for entry in query.query_map(bounds, |row| Ok((row.get(0)?, row.get(1)?)))? {
                let entry: Entry = entry?;
                size += entry.1.len();
                page.push(entry);
                if page.len() == PAGE || size >= MOST_BYTES {
                    break;
                }
            }
            Ok(page)
        })
    }

    fn with<T>(&self, work: impl FnOnce(&Connection) -> rusqlite::Result<T>) -> Result<T> {
        work(&self.0.lock()).map_err(failed)
    }
}

pub(super) fn failed(error: rusqlite::Error) -> StoreError {
    StoreError::Misconfigured(format!(
        "cannot keep a working copy of the store: {error}; point TMPDIR at a folder with room for one"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prefix_is_read_whole_in_either_direction() {
        let scratch = Scratch::new().unwrap();
        let mut paths = Vec::from_iter((0..PAGE * 2 + 1).map(|number| format!("b/{number}")));
        for path in paths.iter().map(String::as_str).chain(["a", "b", "b0"]) {
            scratch.put(path, &[0; 9000]).unwrap();
        }
        paths.sort();
        let path = |entry: Result<Entry>| entry.unwrap().0;
        assert!(scratch.under("b/").map(path).eq(paths.iter().cloned()));
        assert!(scratch.backwards_under("b/").map(path).eq(paths.into_iter().rev()));
        assert_eq!(scratch.count("b/"), Ok(PAGE * 2 + 1));
    }
}
