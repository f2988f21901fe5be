//! The store in one SQLite file, which several processes may use at once.
//!
//! Each call looks for the file anew, so a file that vanishes or is replaced is noticed at once, and
//! one that comes back is used again. It keeps a rollback journal instead of a write-ahead log:
//! at rest the one file is the whole store, it can be read on a full disk, and purged values
//! linger nowhere.

use std::fs::{File, OpenOptions};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{self, BoxStream, StreamExt};
use nix::unistd::{AccessFlags, eaccess};
use rusqlite::backup::{Backup, StepResult};
use rusqlite::{Connection, ErrorCode, OptionalExtension, TransactionBehavior, params};
use tokio::runtime::Handle;
use tokio::sync::Semaphore;

use super::sqlite_connections::Connections;
use super::{Entry, Range, Result, Scratch, StoreError, Transaction, scratch};

/// "KesB", in the header of the file.
const APPLICATION_ID: i32 = 0x4b65_7342;
const FORMAT: i32 = 1;
const READERS: u32 = 4;
const ROOM_FOR_A_COMMIT: usize = 64 << 10;
const CHANGE_POLL: Duration = Duration::from_millis(250);
/// A commit empties the journal, which FULL makes durable. Removing it takes half as long again.
const FOR_WRITING: &str =
    "PRAGMA journal_mode = TRUNCATE; PRAGMA synchronous = FULL; PRAGMA secure_delete = ON;";

pub struct Sqlite {
    database: Arc<Database>,
    runtime: Handle,
    /// A reader takes one turn and a writer all, so that this process queues fairly, off SQLite.
    turns: Arc<Semaphore>,
}

struct Database {
    path: PathBuf,
    connections: Connections,
}

enum Fault {
    Sqlite(rusqlite::Error),
    Io(std::io::Error),
    Missing,
    Foreign,
    Format(i32),
}

impl Sqlite {
    pub fn new(path: &Path) -> Self {
        let turns = Semaphore::new(READERS as usize).into();
        let database = Database { path: path.into(), connections: Connections::default() }.into();
        Self { database, runtime: Handle::current(), turns }
    }

    pub async fn create(&self) -> Result<()> {
        self.run(READERS, |database @ Database { path, .. }| {
            match OpenOptions::new().write(true).create_new(true).mode(0o600).open(path) {
                Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error.into()),
                _ => File::open(path.parent().map_or(PathBuf::new(), Path::to_owned).join("."))?
                    .sync_all()?,
            }
            database.in_transaction(TransactionBehavior::Immediate, |db| match check_format(db) {
                Err(Fault::Missing) => Ok(db.execute_batch(&format!(
                    "CREATE TABLE entries (path TEXT NOT NULL PRIMARY KEY, value BLOB NOT NULL);
                     PRAGMA application_id = {APPLICATION_ID};
                     PRAGMA user_version = {FORMAT};"
                ))?),
                other => other,
            })
        })
        .await
    }

    pub async fn read(&self, paths: Vec<String>) -> Result<Vec<Option<Vec<u8>>>> {
        self.reading(move |db| paths.iter().map(|path| value_of(db, path)).collect()).await
    }

    pub async fn range(&self, range: Range) -> Result<Vec<Entry>> {
        self.reading(move |db| {
            let mut query = db.prepare(if range.with_values {
                "SELECT path, CAST(value AS BLOB) FROM entries WHERE path >= ? AND path < ?
                 ORDER BY path LIMIT ?"
            } else {
                "SELECT path, x'' FROM entries WHERE path >= ? AND path < ? ORDER BY path LIMIT ?"
            })?;
            let limit = range.limit.map_or(-1, |limit| limit as i64);
            let bounds = params![range.start, range.end(), limit];
            query.query_map(bounds, |row| Ok((row.get(0)?, row.get(1)?)))?.collect()
        })
        .await
    }

    /// Writers wait for readers, so the file is held only while its pages are copied.
    pub async fn snapshot(&self, range: Range) -> Result<Scratch> {
        let pages = self.reading(|db| {
            let mut pages = Connection::open("")?;
            let copied = Backup::new(db, &mut pages)?.step(-1);
            Ok(match copied {
                Ok(StepResult::Done) => Ok(pages),
                Ok(_) => Err(StoreError::Failed("it is locked".into())),
                Err(error) => match error.sqlite_error_code() {
                    Some(ErrorCode::DiskFull | ErrorCode::CannotOpen) => {
                        Err(scratch::failed(error))
                    }
                    _ => return Err(error),
                },
            })
        });
        let (pages, copy) = (pages.await??, Scratch::new()?);
        self.run(0, move |_| {
            let mut query = pages.prepare(
                "SELECT path, CAST(value AS BLOB) FROM entries WHERE path >= ? AND path < ?
                 ORDER BY path",
            )?;
            let bounds = params![range.start, range.end()];
            for entry in query.query_map(bounds, |row| Ok((row.get(0)?, row.get(1)?)))? {
                let (path, value): Entry = entry?;
                if let Err(error) = copy.put(&path, &value) {
                    return Ok(Err(error));
                }
            }
            Ok(Ok(copy))
        })
        .await?
    }

    pub async fn commit(&self, transaction: Transaction) -> Result<bool> {
        let apply = move |db: &Connection| {
            check_format(db)?;
            for (path, expected) in &transaction.expect {
                if value_of(db, path)? != *expected {
                    return Ok(false);
                }
            }
            let mut put = db.prepare_cached("INSERT OR REPLACE INTO entries VALUES (?, ?)")?;
            let mut remove = db.prepare_cached("DELETE FROM entries WHERE path = ?")?;
            for (path, value) in &transaction.write {
                match value {
                    Some(value) => put.execute(params![path, value])?,
                    None => remove.execute([path])?,
                };
            }
            Ok(true)
        };
        self.database.connections.keep_for_a_moment(&self.runtime);
        self.run(READERS, |it| it.in_transaction(TransactionBehavior::Immediate, apply)).await
    }

    /// Writes a nameless file where a commit would write its journal.
    pub async fn check_room(&self, _: &str) -> Result<()> {
        self.run(0, |Database { path, .. }| {
            if !path.exists() {
                return Err(Fault::Missing);
            }
            // Opening the file here would cancel SQLite's locks on it when it was closed.
            eaccess(path, AccessFlags::W_OK).map_err(std::io::Error::from)?;
            let folder = path.canonicalize()?.with_file_name("");
            Ok(tempfile::tempfile_in(folder)?.write_all(&[0; ROOM_FOR_A_COMMIT])?)
        })
        .await
    }

    /// Other processes cannot tell us what they write, so we look at short intervals.
    pub fn changes(&self, _: &str) -> BoxStream<'static, ()> {
        stream::repeat(()).then(|()| tokio::time::sleep(CHANGE_POLL)).boxed()
    }

    async fn reading<T: Send + 'static>(
        &self,
        query: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T> {
        let checked = |db: &Connection| check_format(db).and_then(|()| Ok(query(db)?));
        self.run(1, |it| it.in_transaction(TransactionBehavior::Deferred, checked)).await
    }

    async fn run<T: Send + 'static>(
        &self,
        turns: u32,
        work: impl FnOnce(&Database) -> std::result::Result<T, Fault> + Send + 'static,
    ) -> Result<T> {
        let turn = self.turns.clone().acquire_many_owned(turns).await;
        let database = self.database.clone();
        let task = self.runtime.spawn_blocking(move || {
            let _turn = turn;
            work(&database).map_err(|fault| fault.at(&database.path))
        });
        task.await.map_err(|error| StoreError::Failed(error.to_string()))?
    }
}

impl Database {
    fn in_transaction<T>(
        &self,
        behavior: TransactionBehavior,
        work: impl FnOnce(&Connection) -> std::result::Result<T, Fault>,
    ) -> std::result::Result<T, Fault> {
        let file = self.path.metadata().map_err(|error| match error.kind() {
            ErrorKind::NotFound => Fault::Missing,
            _ => std::io::Error::other(error).into(),
        })?;
        self.connections.with(&self.path, &file, |db| {
            if matches!(behavior, TransactionBehavior::Immediate) {
                db.execute_batch(FOR_WRITING)?;
            }
            let transaction = db.transaction_with_behavior(behavior)?;
            let result = work(&transaction)?;
            transaction.commit()?;
            Ok(result)
        })
    }
}

fn check_format(db: &Connection) -> std::result::Result<(), Fault> {
    let number = |query| db.prepare_cached(query)?.query_row([], |row| row.get::<_, i32>(0));
    match (number("PRAGMA application_id")?, number("PRAGMA user_version")?) {
        (APPLICATION_ID, FORMAT) => Ok(()),
        (APPLICATION_ID, other) => Err(Fault::Format(other)),
        (0, 0) if number("SELECT count(*) FROM sqlite_schema")? == 0 => Err(Fault::Missing),
        _ => Err(Fault::Foreign),
    }
}

fn value_of(db: &Connection, path: &str) -> rusqlite::Result<Option<Vec<u8>>> {
    let mut query = db.prepare_cached("SELECT CAST(value AS BLOB) FROM entries WHERE path = ?")?;
    query.query_row([path], |row| row.get(0)).optional()
}

impl Fault {
    fn at(self, path: &Path) -> StoreError {
        let path = path.display();
        match self {
            Self::Sqlite(error) => {
                let why = format!("{path}: {error}");
                match error.sqlite_error_code() {
                    Some(ErrorCode::DiskFull) => StoreError::Full(why),
                    Some(ErrorCode::ReadOnly) => StoreError::ReadOnly(why),
                    Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) => {
                        StoreError::Damaged(why)
                    }
                    Some(ErrorCode::CannotOpen) => StoreError::Failed(format!(
                        "cannot open {path}; it must be a file, in a folder that this user may write to"
                    )),
                    Some(ErrorCode::DatabaseBusy) => {
                        StoreError::Failed(format!("{why} by another process"))
                    }
                    _ => StoreError::Failed(why),
                }
            }
            Self::Io(error) => {
                let why = format!("{path}: {error}");
                match error.kind() {
                    ErrorKind::StorageFull | ErrorKind::QuotaExceeded => StoreError::Full(why),
                    ErrorKind::ReadOnlyFilesystem | ErrorKind::PermissionDenied => {
                        StoreError::ReadOnly(why)
                    }
                    _ => StoreError::Failed(why),
                }
            }
            Self::Missing => StoreError::Missing(path.to_string()),
            Self::Foreign => StoreError::Damaged(format!("{path} is another program's database")),
            Self::Format(format) => StoreError::Failed(format!(
                "{path} has format {format}, which needs a later release of kesbox"
            )),
        }
    }
}

impl From<rusqlite::Error> for Fault {
    fn from(error: rusqlite::Error) -> Self {
        Self::Sqlite(error)
    }
}

impl From<std::io::Error> for Fault {
    fn from(error: std::io::Error) -> Self {
        Self::Io(error)
    }
}
