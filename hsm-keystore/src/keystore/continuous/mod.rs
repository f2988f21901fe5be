//! The continuous copy: the store, encrypted, in a folder or a bucket.
//!
//! It is a full segment and the steps since. A step brings it from one place in the journal to a
//! later one. It also carries drafts: records with a new version that are about to be committed. So
//! a version is in the copy before any node can load it, and requests need no check.
//!
//! A commit is conditional on the header that its draft was made under. Once the copy has a later
//! header, it therefore shows what came of that draft, and the step that carried it can go.
//!
//! Files are never changed, and steps may overlap, so nodes write without a lock between them.

mod assemble;
mod listing;
mod locate;
mod packed;
mod rivals;
mod segment;
#[cfg(all(test, feature = "simulation"))]
mod tests;
mod trip;
mod upkeep;
mod write;

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use jiff::Timestamp;
use parking_lot::Mutex;

pub use self::assemble::ContinuousCopy;
use super::Keystore;
use super::error::{KeyError, Result};
use super::format::{Id, Position};
use crate::Moment;

/// A flat set of files. Nothing in it is trusted. Each call has a deadline, and fails with
/// [`KeyError::Copy`].
pub trait Destination: Send + Sync {
    /// Where it is, as the configuration has it.
    fn place(&self) -> &str;

    /// Only called when a copy begins. Later a missing folder is a lost mount.
    fn create(&self) -> BoxFuture<'_, Result<()>>;

    fn list(&self) -> BoxFuture<'_, Result<BTreeMap<String, Stamp>>>;

    fn has<'a>(&'a self, name: &'a str) -> BoxFuture<'a, Result<bool>>;

    fn get<'a>(&'a self, name: &'a str) -> BoxFuture<'a, Result<Option<Vec<u8>>>>;

    /// The file is new. It appears whole or not at all, and is durable when this returns.
    fn put<'a>(&'a self, name: &'a str, content: Vec<u8>) -> BoxFuture<'a, Result<()>>;

    /// Succeeds for a file that is gone already.
    fn remove<'a>(&'a self, name: &'a str) -> BoxFuture<'a, Result<()>>;

    /// The name of the key that the service there gets from a key server, if it has one. It fails
    /// if the service cannot say at the moment.
    fn master_key(&self) -> BoxFuture<'_, Result<Option<String>>>;
}

/// Changes when a file is written to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Stamp {
    pub size: u64,
    pub modified: std::time::SystemTime,
}

#[derive(Clone, Debug)]
pub struct CopyStatus {
    /// `None` on a node that lacks the setting, though its store keeps a copy.
    pub place: Option<String>,
    pub fault: Option<String>,
    /// The store's writes that have yet to follow. `None` while no sound copy is known.
    pub behind: Option<u64>,
    pub checked_at: Option<Timestamp>,
    /// How often this node has found files damaged or missing, and written them again.
    pub repairs: u64,
}

#[derive(Default)]
pub(super) struct Copier {
    state: Mutex<State>,
    waiting: super::queue::Queue<trip::Passenger>,
    /// Held while a full segment is written.
    renewing: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct State {
    destination: Option<Arc<dyn Destination>>,
    cursor: Option<Cursor>,
    write_fault: Option<String>,
    check_fault: Option<String>,
    checked_at: Option<Timestamp>,
    repairs: u64,
}

/// How far the copy is known to reach.
#[derive(Clone)]
struct Cursor {
    destination: Arc<dyn Destination>,
    copy: Id,
    /// The name of the full segment that it rests on.
    base: String,
    reach: Position,
    written: Moment,
}

impl Keystore {
    /// Takes up the configuration's `backup.to`.
    pub fn set_copy(&self, destination: Option<Arc<dyn Destination>>) {
        self.inner.copier.state.lock().destination = destination;
    }

    /// `None` if neither this node nor its store keeps a continuous copy.
    pub fn copy_status(&self) -> Option<CopyStatus> {
        let view = self.inner.view.load();
        let is_kept = view.as_ref().is_some_and(|view| view.header.continuous_copy.is_some());
        let tip = view.as_ref().and_then(|view| Some(view.tip().ok()?.position.number));
        let state = self.inner.copier.state.lock();
        let reach = state.cursor.as_ref().map(|cursor| cursor.reach.number);
        (is_kept || state.destination.is_some()).then(|| CopyStatus {
            place: state.destination.as_ref().map(|it| it.place().to_owned()),
            fault: state.write_fault.clone().or(state.check_fault.clone()),
            behind: tip.zip(reach).map(|(tip, reach)| tip.saturating_sub(reach)),
            checked_at: state.checked_at,
            repairs: state.repairs,
        })
    }
}

impl Copier {
    pub fn is_sound(&self) -> bool {
        self.state.lock().cursor.is_some()
    }

    fn destination(&self) -> Option<Arc<dyn Destination>> {
        self.state.lock().destination.clone()
    }

    /// Unless the configuration or the header has named another copy since.
    fn cursor(&self, copy: Option<Id>) -> Option<Cursor> {
        let state = self.state.lock();
        let (cursor, destination) = state.cursor.as_ref().zip(state.destination.as_ref())?;
        let is_same = Arc::ptr_eq(&cursor.destination, destination) && Some(cursor.copy) == copy;
        is_same.then(|| cursor.clone())
    }
}

/// Logs a fault of the copy when it begins or ends. The store's faults have their own checks.
fn note(fault: &mut Option<String>, outcome: &Result<()>) {
    match outcome {
        Ok(()) if fault.take().is_some() => tracing::info!("the continuous copy works again"),
        Err(KeyError::Copy(why)) if fault.replace(why.clone()).is_none() => {
            tracing::error!("{why}");
        }
        _ => {}
    }
}
