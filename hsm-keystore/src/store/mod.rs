//! A small ordered key-value interface over SQLite and etcd. It knows nothing about keys.
//!
//! Every read sees one moment of the store and every commit that was acknowledged before it began.
//! Every future may be awaited on any runtime and dropped at any point.

mod etcd;
mod etcd_channel;
mod place;
mod scratch;
#[cfg(feature = "simulation")]
pub(crate) mod simulated;
mod sqlite;
mod sqlite_connections;

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use futures_util::stream::BoxStream;

pub use etcd::EtcdSettings;
pub use etcd_channel::EtcdTls;
pub(crate) use place::Place;
pub(crate) use scratch::Scratch;

/// The most writes in a transaction. etcd takes 128 by default.
pub const MOST_WRITES: usize = 120;
/// The most bytes in a transaction. etcd takes 1.5 MiB by default.
pub const MOST_BYTES: usize = 1 << 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum StoreSettings {
    Sqlite { path: PathBuf },
    Etcd(EtcdSettings),
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum StoreError {
    /// No answer came. A commit may have taken effect all the same.
    #[error("the key store is not reachable: {0}")]
    Unreachable(String),
    #[error(
        "there is no key store at {0}; check `keystore` in the configuration, put a backup there \
         with `kesbox store restore`, or create a new store with `kesbox init`"
    )]
    Missing(String),
    #[error(
        "a restore or a recovery into {0} has not finished, so it is no key store yet; unless it \
         is still running, run it again"
    )]
    Unfinished(String),
    #[error("the key store has hung: no answer in {0:?}")]
    Hung(Duration),
    #[error("the key store is full: {0}")]
    Full(String),
    #[error("the key store is read-only: {0}")]
    ReadOnly(String),
    #[error(
        "the key store is damaged, or is another file: {0}; keep it, and see `kesbox store --help` \
         for mending it or restoring a backup"
    )]
    Damaged(String),
    #[error("the key store failed: {0}")]
    Failed(String),
    #[error("{0}")]
    Misconfigured(String),
}

type Result<T> = std::result::Result<T, StoreError>;

/// A path and its value.
pub type Entry = (String, Vec<u8>);

/// Writes that take effect together, and only if every expectation holds. `None` is "absent".
///
/// The first write must be one that nobody else makes, or that is the same whoever makes it: when
/// a reply is lost, finding that value in place is how a commit learns that it took effect.
#[derive(Clone, Default)]
pub struct Transaction {
    pub expect: Vec<(String, Option<Vec<u8>>)>,
    pub write: Vec<(String, Option<Vec<u8>>)>,
}

#[derive(Clone)]
pub struct Store(Arc<Shared>);

struct Shared {
    backend: Backend,
    place: String,
    reads: AtomicU64,
    writes: AtomicU64,
    has_write_failed: AtomicBool,
}

enum Backend {
    Sqlite(sqlite::Sqlite),
    Etcd(etcd::Etcd),
    #[cfg(feature = "simulation")]
    Simulated(simulated::FakeStore),
}

/// The backends have the same methods. A trait would box each of their futures.
macro_rules! on_backend {
    ($store:expr, $backend:ident => $call:expr) => {
        match &$store.0.backend {
            Backend::Sqlite($backend) => $call,
            Backend::Etcd($backend) => $call,
            #[cfg(feature = "simulation")]
            Backend::Simulated($backend) => $call,
        }
    };
}

/// The paths that begin with `prefix` and are not below `start`.
#[derive(Clone)]
pub(crate) struct Range {
    prefix: String,
    pub start: String,
    pub limit: Option<usize>,
    with_values: bool,
}

impl Store {
    /// Checks the settings without contacting the store. Background work runs on this runtime.
    pub async fn open(settings: &StoreSettings) -> Result<Self> {
        let backend = match settings {
            #[cfg(feature = "simulation")]
            _ if let Some(fake) = simulated::plugged_in(settings) => Backend::Simulated(fake),
            StoreSettings::Sqlite { path } => Backend::Sqlite(sqlite::Sqlite::new(path)),
            StoreSettings::Etcd(settings) => Backend::Etcd(etcd::Etcd::new(settings).await?),
        };
        let place = settings.to_string();
        let (reads, writes, has_write_failed) = Default::default();
        Ok(Self(Arc::new(Shared { backend, place, reads, writes, has_write_failed })))
    }

    /// Like [`Store::open`], but first makes an empty store if there is none.
    pub async fn create(settings: &StoreSettings) -> Result<Self> {
        let store = Self::open(settings).await?;
        if let Backend::Sqlite(sqlite) = &store.0.backend {
            sqlite.create().await?;
        }
        Ok(store)
    }

    /// Takes up the certificates in `settings`, if those name this store. After an error the old
    /// ones stay.
    pub async fn renew_tls(&self, settings: &StoreSettings) -> Result<()> {
        match (&self.0.backend, settings) {
            (Backend::Etcd(etcd), StoreSettings::Etcd(settings)) => etcd.renew_tls(settings).await,
            _ => Ok(()),
        }
    }

    /// The values of up to [`MOST_WRITES`] paths, in their order.
    pub async fn read(&self, paths: Vec<String>) -> Result<Vec<Option<Vec<u8>>>> {
        self.0.reads.fetch_add(1, Relaxed);
        on_backend!(self, backend => backend.read(paths).await)
    }

    /// [`Store::read`] for a fixed number of paths.
    pub async fn get<const N: usize>(&self, paths: [&str; N]) -> Result<[Option<Vec<u8>>; N]> {
        let mut values = self.read(paths.map(str::to_owned).into()).await?.into_iter();
        Ok(std::array::from_fn(|_| values.next().flatten()))
    }

    /// Every path that begins with `prefix`, in byte order.
    pub async fn paths(&self, prefix: &str) -> Result<Vec<String>> {
        let entries = self.range(Range { with_values: false, ..Range::all(prefix) }).await?;
        Ok(entries.into_iter().map(|(path, _)| path).collect())
    }

    /// Every entry whose path begins with `prefix`, in byte order.
    pub async fn scan(&self, prefix: &str) -> Result<Vec<Entry>> {
        self.range(Range::all(prefix)).await
    }

    /// A [`Store::scan`] of any size.
    pub(crate) async fn snapshot(&self, prefix: &str) -> Result<Scratch> {
        self.0.reads.fetch_add(1, Relaxed);
        on_backend!(self, backend => backend.snapshot(Range::all(prefix)).await)
    }

    /// Up to `limit` entries of a [`Store::scan`], beginning at the path `start`.
    pub async fn page(&self, prefix: &str, start: &str, limit: usize) -> Result<Vec<Entry>> {
        let start = start.max(prefix).to_owned();
        self.range(Range { start, limit: Some(limit), ..Range::all(prefix) }).await
    }

    /// Returns true once the writes are durable, and false if an expectation did not hold.
    pub async fn commit(&self, transaction: Transaction) -> Result<bool> {
        self.0.writes.fetch_add(1, Relaxed);
        let result = on_backend!(self, backend => backend.commit(transaction).await);
        self.0.has_write_failed.store(result.is_err(), Relaxed);
        result
    }

    /// Finds out whether a commit would fail, and changes nothing. Only a real one shows that a
    /// failure is over, so after a failure this writes `value` over itself at `path`.
    pub async fn try_writing(&self, path: &str, value: &[u8]) -> Result<()> {
        on_backend!(self, backend => backend.check_room(path).await)?;
        if self.0.has_write_failed.load(Relaxed) {
            let entry = vec![(path.to_owned(), Some(value.to_vec()))];
            self.commit(Transaction { expect: entry.clone(), write: entry }).await?;
        }
        Ok(())
    }

    /// Yields, without end, soon after anything under `prefix` may have changed.
    pub fn changes(&self, prefix: &str) -> BoxStream<'static, ()> {
        on_backend!(self, backend => backend.changes(prefix))
    }

    /// Where the store is, for messages.
    pub fn place(&self) -> &str {
        &self.0.place
    }

    /// How many reads and how many commits have been asked for.
    pub fn calls(&self) -> (u64, u64) {
        (self.0.reads.load(Relaxed), self.0.writes.load(Relaxed))
    }

    async fn range(&self, range: Range) -> Result<Vec<Entry>> {
        self.0.reads.fetch_add(1, Relaxed);
        on_backend!(self, backend => backend.range(range).await)
    }
}

impl Range {
    fn all(prefix: &str) -> Self {
        Self { prefix: prefix.into(), start: prefix.into(), limit: None, with_values: true }
    }

    /// A path above the whole range. Paths never hold the last Unicode character.
    pub fn end(&self) -> String {
        format!("{}{}", self.prefix, char::MAX)
    }
}

impl fmt::Display for StoreSettings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Sqlite { path } => path.display().fmt(f),
            Self::Etcd(etcd) => write!(f, "{} in etcd {}", etcd.prefix, etcd.endpoints.join(", ")),
        }
    }
}
