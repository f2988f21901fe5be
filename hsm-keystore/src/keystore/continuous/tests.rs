//! The moments around a commit, at which a real machine cannot be made to die.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::SystemTime;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all};
use parking_lot::Mutex;
use tempfile::TempDir;

use super::{ContinuousCopy, Destination, Stamp};
use crate::crypto::Cipher;
use crate::keystore::access::Write;
use crate::keystore::draft::new_key;
use crate::keystore::error::Result;
use crate::keystore::forgeries::keystore;
use crate::keystore::format::{Id, Record};
use crate::keystore::{Backup, Keystore};
use crate::simulation::Hardware;

#[derive(Default)]
struct Shelf {
    files: Mutex<BTreeMap<String, Vec<u8>>>,
    /// Whoever holds it makes writes hang.
    door: tokio::sync::Mutex<()>,
}

impl Destination for Shelf {
    fn place(&self) -> &str {
        "the shelf"
    }

    fn create(&self) -> BoxFuture<'_, Result<()>> {
        async { Ok(()) }.boxed()
    }

    fn list(&self) -> BoxFuture<'_, Result<BTreeMap<String, Stamp>>> {
        let stamp = Stamp { size: 0, modified: SystemTime::UNIX_EPOCH };
        async move { Ok(self.files.lock().keys().map(|it| (it.clone(), stamp)).collect()) }.boxed()
    }

    fn has<'a>(&'a self, name: &'a str) -> BoxFuture<'a, Result<bool>> {
        async { Ok(self.files.lock().contains_key(name)) }.boxed()
    }

    fn get<'a>(&'a self, name: &'a str) -> BoxFuture<'a, Result<Option<Vec<u8>>>> {
        async { Ok(self.files.lock().get(name).cloned()) }.boxed()
    }

    fn put<'a>(&'a self, name: &'a str, content: Vec<u8>) -> BoxFuture<'a, Result<()>> {
        let put = |_| self.files.lock().insert(name.into(), content);
        self.door.lock().map(put).map(|_| Ok(())).boxed()
    }

    fn remove<'a>(&'a self, name: &'a str) -> BoxFuture<'a, Result<()>> {
        async { self.files.lock().remove(name) }.map(|_| Ok(())).boxed()
    }

    fn master_key(&self) -> BoxFuture<'_, Result<Option<String>>> {
        async { Ok(None) }.boxed()
    }
}

/// Nothing follows by itself, so each write's outcome reaches the copy only with the next trip.
async fn with_a_copy(hardware: &Hardware, state: &TempDir) -> (Keystore, Arc<Shelf>) {
    let (keystore, shelf) = (keystore(hardware, state).await, Arc::new(Shelf::default()));
    keystore.set_copy(Some(shelf.clone()));
    keystore.create("last", None).await.unwrap();
    (keystore, shelf)
}

/// Takes a rotation as far as the copy, and returns the new version.
async fn draft_a_rotation(keystore: &Keystore) -> Id {
    let (view, found) = keystore.inner.find("key").await.unwrap();
    let version = new_key(Cipher::Aes256, None, None).into();
    let stored = keystore.protect(&view, "key", &version).await.unwrap();
    let (id, mut write) = (stored.info.id, Write::default());
    let record = Record::with_version(found.record.clone().unwrap().as_ref(), stored).unwrap();
    write.edit(&view, &found, &record);
    write.new_versions = 1;
    keystore.inner.secure(&view, &write).await.unwrap();
    id
}

/// Expects the copy to be sound.
async fn versions_in(shelf: &Arc<Shelf>, keystore: &Keystore, name: &str) -> Vec<Id> {
    let auth = keystore.inner.view().unwrap().auth.clone();
    let copy = ContinuousCopy::find(shelf.clone()).await.unwrap();
    let backup: Backup = copy.open(&auth).await.unwrap();
    let contents = backup.contents(&auth).unwrap();
    assert!(backup.gaps.is_empty() && contents.lost.is_empty() && contents.tip.is_some());
    let record = backup.record(&auth, name).unwrap().unwrap().unwrap();
    record.versions.iter().map(|version| version.info.id).collect()
}

#[tokio::test]
async fn drafts_count_until_the_copy_shows_what_came_of_them() {
    let (hardware, state) = (Hardware::default(), TempDir::new().unwrap());
    let (keystore, shelf) = with_a_copy(&hardware, &state).await;
    assert_eq!(versions_in(&shelf, &keystore, "last").await.len(), 1);

    let rivals = [draft_a_rotation(&keystore).await, draft_a_rotation(&keystore).await];
    let held = versions_in(&shelf, &keystore, "key").await;
    assert!(held.len() == 3 && rivals.iter().all(|rival| held.contains(rival)), "{held:?}");

    let winner = keystore.rotate("key", None).await.unwrap().current.id;
    keystore.follow_copy().await.unwrap();
    assert_eq!(versions_in(&shelf, &keystore, "key").await, [held[0], winner]);

    draft_a_rotation(&keystore).await;
    keystore.put_document("another header", None, b"text").await.unwrap();
    keystore.follow_copy().await.unwrap();
    assert_eq!(versions_in(&shelf, &keystore, "key").await, [held[0], winner]);
}

#[tokio::test(start_paused = true)]
async fn creates_share_a_trip_and_nothing_else_waits_for_one() {
    let (hardware, state) = (Hardware::default(), TempDir::new().unwrap());
    let (keystore, shelf) = with_a_copy(&hardware, &state).await;
    let before = shelf.files.lock().len();
    let closed = shelf.door.lock().await;
    let names = Vec::from_iter((0..32).map(|number| format!("key-{number}")));
    let creates = join_all(names.iter().map(|name| keystore.create(name, None)));
    let meanwhile = async {
        // With paused time, this ends only once every create is waiting.
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        assert_eq!(keystore.list("key-").await.unwrap(), [""; 0]);
        keystore.delete("last", None).await.unwrap();
        drop(closed);
    };
    let (created, ()) = tokio::join!(creates, meanwhile);
    assert!(created.iter().all(Result::is_ok));
    assert!(shelf.files.lock().len() - before <= 2);
    for name in &names {
        assert_eq!(versions_in(&shelf, &keystore, name).await.len(), 1);
    }
}
