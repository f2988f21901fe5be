//! Connections to one SQLite file. Opening one costs more than most calls do, so for a moment after
//! a commit they are used again. At other times nothing holds the file open.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use rusqlite::{Connection, OpenFlags};
use tokio::runtime::Handle;

const KEPT_FOR: Duration = Duration::from_millis(100);
/// SQLite's own back-off grows to 100 ms, which lets a busy writer starve everyone else.
const LOCK_POLL: Duration = Duration::from_millis(1);
const LOCK_POLLS: i32 = 10_000;

#[derive(Default)]
pub struct Connections(Mutex<Weak<Idle>>);

type Idle = Mutex<Vec<(Opened, Connection)>>;

/// Which file it is, and who may use it.
type Opened = (u64, u64, u32, u32, u32);

impl Connections {
    pub fn keep_for_a_moment(&self, runtime: &Handle) {
        let mut current = self.0.lock();
        if current.strong_count() == 0 {
            let idle = Arc::default();
            *current = Arc::downgrade(&idle);
            runtime.spawn(async {
                tokio::time::sleep(KEPT_FOR).await;
                // Closing may wait for the disk.
                tokio::task::spawn_blocking(|| drop(idle));
            });
        }
    }

    /// `file` is what lies at `path` now. A connection that has failed is not used again.
    pub fn with<T, E: From<rusqlite::Error>>(
        &self,
        path: &Path,
        file: &Metadata,
        work: impl FnOnce(&mut Connection) -> Result<T, E>,
    ) -> Result<T, E> {
        let now = (file.dev(), file.ino(), file.mode(), file.uid(), file.gid());
        // Weak, or calls that overlap would keep them for ever.
        let idle = self.0.lock().clone();
        let kept = idle.upgrade().and_then(|idle| idle.lock().pop());
        let mut db = match kept {
            Some((opened, db)) if opened == now => db,
            _ => open(path)?,
        };
        let result = work(&mut db)?;
        // Without its pages it sees the file as a new connection would, whoever has written to it.
        if let Some(idle) = idle.upgrade().filter(|_| db.release_memory().is_ok()) {
            idle.lock().push((now, db));
        }
        Ok(result)
    }
}

fn open(path: &Path) -> rusqlite::Result<Connection> {
    let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    let mut db = Connection::open_with_flags(path, flags)?;
    db.busy_handler(Some(|polls| {
        std::thread::sleep(LOCK_POLL);
        polls < LOCK_POLLS
    }))?;
    Ok(db)
}
