//! The moments around a commit, at which a real machine cannot be made to die.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::SystemTime;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all};
use parking_lot::Mutex;
use tempfile::TempDir;

use super::listing::Listing;
use super::segment::Writer;
use super::{ContinuousCopy, Destination, Stamp};
use crate::crypto::{Cipher, Dialect};
use crate::keystore::draft::new_key;
use crate::keystore::error::{KeyError, Result};
use crate::keystore::format::{Header, Id, Record};
use crate::keystore::rig::{keystore, replace_store_key, restored};
use crate::keystore::view::View;
use crate::keystore::write::Write;
use crate::keystore::{Backup, Keystore, Version};
use crate::simulation::{Condition, Hardware};
use crate::store::StoreError;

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
async fn draft_a_rotation(keystore: &Keystore) -> Version {
    let (view, found) = keystore.inner.find("key").await.unwrap();
    let hmac = keystore.key("key").await.unwrap().labelled_hmac_key(0).unwrap().1.clone();
    let version = new_key(Cipher::Aes256, Some(hmac), None).into();
    let stored = keystore.protect(&view, "key", &version).await.unwrap();
    let mut write = Write::default();
    let record = Record::with_version(found.record.clone().unwrap().as_ref(), stored).unwrap();
    write.edit(&view, &found, &record);
    write.new_versions = 1;
    keystore.inner.secure(&view, &write).await.unwrap();
    version
}

async fn opened(shelf: &Arc<Shelf>, keystore: &Keystore) -> Result<Backup> {
    let hsm = keystore.inner.keyring.paths()[0].hsm.clone();
    ContinuousCopy::find(shelf.clone()).await?.open_with_hsms(vec![hsm]).await
}

/// Returns the copy's ID and its files as they were before.
async fn compact(shelf: &Shelf, keystore: &Keystore) -> (Id, Listing) {
    let copy = keystore.inner.view().unwrap().header.continuous_copy.unwrap();
    let before = Listing::of(shelf).await.unwrap();
    keystore.inner.renew(shelf, copy, Some(&before.base().unwrap().to_string())).await.unwrap();
    let after = Listing::of(shelf).await.unwrap();
    let replaced = after.replaced_by(after.base().unwrap());
    shelf.files.lock().retain(|name, _| !replaced.contains(name));
    (copy, before)
}

/// Expects the copy to be sound.
async fn versions_in(shelf: &Arc<Shelf>, keystore: &Keystore, name: &str) -> Vec<Id> {
    let auth = keystore.inner.view().unwrap().auth.clone();
    let backup = opened(shelf, keystore).await.unwrap();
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
    assert!(
        held.len() == 3 && rivals.iter().all(|rival| held.contains(&rival.info.id)),
        "{held:?}"
    );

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

#[tokio::test]
async fn a_draft_from_before_an_accepted_loss_replaces_no_newer_key() {
    let (hardware, state) = (Hardware::default(), TempDir::new().unwrap());
    let (keystore, shelf) = with_a_copy(&hardware, &state).await;
    keystore.rotate("last", None).await.unwrap();
    hardware.store.tamper(|entries| drop(entries.remove("key/live/last")));
    keystore.accept(&keystore.survey().await.unwrap()).await.unwrap();
    let newer = keystore.create("last", None).await.unwrap().current.id;
    assert_eq!(versions_in(&shelf, &keystore, "last").await, [newer]);
}

#[tokio::test]
async fn the_slower_of_two_compactions_drops_no_record_that_the_store_has_lost() {
    let (hardware, state) = (Hardware::default(), TempDir::new().unwrap());
    let (keystore, shelf) = with_a_copy(&hardware, &state).await;
    let held = versions_in(&shelf, &keystore, "key").await;
    hardware.store.tamper(|entries| entries.get_mut("key/live/key").unwrap()[1] ^= 1);
    let (copy, outdated) = compact(&shelf, &keystore).await;
    keystore.delete("last", None).await.unwrap();
    let slower = keystore.inner.write_full(&*shelf, copy, &outdated).await;
    assert_eq!(versions_in(&shelf, &keystore, "key").await, held);
    assert!(matches!(slower, Err(KeyError::Conflict)));
}

#[tokio::test]
async fn a_place_is_taken_over_only_by_a_store_that_has_its_drafts() {
    let (hardware, state) = (Hardware::default(), TempDir::new().unwrap());
    let (keystore, shelf) = with_a_copy(&hardware, &state).await;
    let older = Backup::of(&keystore.inner.store).await.unwrap();
    keystore.create("only-a-draft", None).await.unwrap();
    let (whole, files) = (opened(&shelf, &keystore).await.unwrap(), shelf.files.lock().clone());
    for (backup, may_take_over) in [(older, false), (whole, true)] {
        let state = TempDir::new().unwrap();
        let heir = restored(&backup, &state).await;
        heir.set_copy(Some(shelf.clone()));
        assert_eq!(heir.inspect_copy().await.is_ok(), may_take_over);
        assert_eq!(heir.create("new", None).await.is_ok(), may_take_over);
        assert_eq!(*shelf.files.lock() != files, may_take_over);
    }
}

#[tokio::test]
async fn rival_drafts_keep_the_label_of_their_ciphertexts_and_neither_encrypts_again() {
    let (hardware, state) = (Hardware::default(), TempDir::new().unwrap());
    let (keystore, shelf) = with_a_copy(&hardware, &state).await;
    let rivals = [draft_a_rotation(&keystore).await, draft_a_rotation(&keystore).await];
    let heirs_state = TempDir::new().unwrap();
    let heir = restored(&opened(&shelf, &keystore).await.unwrap(), &heirs_state).await;
    for rival in &rivals {
        let (mut sealed, out) = (Vec::new(), &mut Vec::new());
        rival.master.seal(b"data", b"", &mut sealed);
        assert_eq!(
            heir.decrypt("key", &sealed, b"", Dialect::Transit, out).await.unwrap().label,
            2
        );
    }
    let current = heir.describe("key").await.unwrap().current;
    assert_eq!(current.number, 4);
    assert!(heir.key("key").await.unwrap().version(current.id).unwrap().hmac == rivals[0].hmac);
    assert!(heir.survey().await.unwrap().findings.is_empty());
}

#[tokio::test]
async fn a_mend_does_not_choose_between_rival_drafts() {
    let (hardware, state) = (Hardware::default(), TempDir::new().unwrap());
    let (keystore, shelf) = with_a_copy(&hardware, &state).await;
    draft_a_rotation(&keystore).await;
    draft_a_rotation(&keystore).await;
    let copy = opened(&shelf, &keystore).await.unwrap();
    hardware.store.tamper(|entries| drop(entries.insert("key/live/key".into(), vec![1])));
    let finding = keystore.survey().await.unwrap().findings.remove(0);
    assert!(!keystore.mend(&finding, Some(&copy), &[]).await.unwrap());
}

#[tokio::test]
async fn a_rebuilt_store_leaves_the_copy_alone_until_it_is_resumed_or_has_a_version_to_add() {
    for rivals in [0, 2] {
        let (hardware, state) = (Hardware::default(), TempDir::new().unwrap());
        let (keystore, shelf) = with_a_copy(&hardware, &state).await;
        for _ in 0..rivals {
            draft_a_rotation(&keystore).await;
        }
        let (backup, files) =
            (opened(&shelf, &keystore).await.unwrap(), shelf.files.lock().clone());
        let hsm = keystore.inner.keyring.paths()[0].hsm.clone();
        let in_doubt = backup.start_afresh(vec![hsm], true).await.unwrap();
        assert_eq!(in_doubt, ["key"][..rivals / 2]);
        let heirs_state = TempDir::new().unwrap();
        let heir = restored(&backup, &heirs_state).await;
        heir.set_copy(Some(shelf.clone()));
        assert_eq!(heir.begin_copy().await.is_ok(), rivals > 0);
        assert_eq!(*shelf.files.lock() == files, rivals == 0);
        heir.resume(&backup.awaits().unwrap().unwrap()).await.unwrap();
        heir.create("new", None).await.unwrap();
    }
}

#[tokio::test]
async fn a_store_that_is_known_to_be_full_sends_no_drafts_to_the_copy() {
    let (hardware, state) = (Hardware::default(), TempDir::new().unwrap());
    let (keystore, shelf) = with_a_copy(&hardware, &state).await;
    hardware.store.cable.set(Condition::Full);
    keystore.check_writes().await;
    let before = shelf.files.lock().clone();
    for outcome in [keystore.create("new", None).await, keystore.rotate("key", None).await] {
        assert!(matches!(outcome, Err(KeyError::Store(StoreError::Full(_)))), "{outcome:?}");
    }
    assert!(*shelf.files.lock() == before);

    hardware.store.cable.set(Condition::Sound);
    keystore.create("new", None).await.unwrap();
}

#[tokio::test]
async fn a_replaced_hmac_key_stays_replaced_whichever_rival_comes_first() {
    let (hardware, state) = (Hardware::default(), TempDir::new().unwrap());
    let keystore = keystore(&hardware, &state).await;
    let stored = async || keystore.inner.find("key").await.unwrap().1.record.unwrap().unwrap();
    let mut plain = stored().await;
    let mut version = plain.versions[0].clone();
    version.info.id = Id::random();
    plain.push(version).unwrap();
    let new = keystore.rotate_with_hmac("key", None).await.unwrap().current.id;
    for (mut first, second) in [(plain.clone(), stored().await), (stored().await, plain)] {
        first.take_in(second);
        assert_eq!(Vec::from_iter(first.hmac_sources().map(|it| it.info.id)), [new]);
        assert!(first.versions.len() == 3 && first.ends_with_rivals());
    }
}

#[tokio::test]
async fn a_segment_under_a_replaced_store_key_does_not_pass_for_the_latest() {
    let (hardware, state) = (Hardware::default(), TempDir::new().unwrap());
    let (keystore, shelf) = with_a_copy(&hardware, &state).await;
    let kept = keystore.inner.sync().await.unwrap();
    let earlier = Backup::of(&keystore.inner.store).await.unwrap();
    replace_store_key(&keystore).await;
    let (copy, _) = compact(&shelf, &keystore).await;
    let (now, genuine) = (keystore.inner.view().unwrap(), shelf.files.lock().clone());
    keystore.delete("last", None).await.unwrap();

    let view = View {
        auth: kept.auth.clone(),
        header: Header { revision: now.header.revision, ..kept.header.clone() },
        stored_header: kept.stored_header.clone(),
        tip: kept.tip.clone(),
        ..*kept
    };
    let mut forger = Writer::new(&*shelf, view.into());
    for (path, value) in earlier.entries.under("").map(|entry| entry.unwrap()) {
        forger.put(path, Some(value)).await.unwrap();
    }
    let latest = keystore.inner.view().unwrap().tip().unwrap().position;
    forger.finish(copy, None, latest).await.unwrap();

    let backup = opened(&shelf, &keystore).await.unwrap();
    assert_eq!(backup.stored_header().unwrap(), now.stored_header);
    assert!(backup.gaps[0].contains("has been replaced"), "{:?}", backup.gaps);
    assert!(keystore.inspect_copy().await.is_err());

    // Nor does it when it is all that is left, beside what opens the latest store key.
    shelf.files.lock().retain(|name, _| !genuine.contains_key(name));
    let alone = ContinuousCopy::find(shelf.clone()).await.unwrap();
    assert!(alone.open(&now.auth).await.is_err());
}
