//! Changes that meet while the store has several wrapping keys.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tempfile::TempDir;
use tokio::time::sleep;

use super::format::path;
use super::rig::{keystore, simulated_hsm};
use super::{Approver, KeyError, Keystore};
use crate::hsm::Hsm;
use crate::simulation::Hardware;

const DELAY: Duration = Duration::from_millis(10);

/// The store's HSM, and one that the node now reaches too.
fn attach(keystore: &Keystore, state: &TempDir) -> [Hsm; 2] {
    let hsms = [keystore.inner.keyring.paths()[0].hsm.clone(), simulated_hsm("standby", state)];
    keystore.set_hsms(hsms.to_vec());
    hsms
}

async fn with_64_versions_under_two_hsms(hardware: &Hardware, state: &TempDir) -> Keystore {
    let keystore = keystore(hardware, state).await;
    let [_, standby] = attach(&keystore, state);
    keystore.add_hsm(&standby).await.unwrap();
    for _ in 1..64 {
        keystore.rotate("key", None).await.unwrap();
    }
    keystore
}

async fn copies(keystore: &Keystore) -> usize {
    keystore.inner.store.paths(path::COPIES).await.unwrap().len()
}

/// Restores the key when it is asked for the second time, which is just before the commit.
struct Overtaker(Keystore, AtomicUsize);

impl Approver for Overtaker {
    fn approves(&self, _: u64, _: bool) -> BoxFuture<'_, bool> {
        let is_last_moment = self.1.fetch_add(1, Relaxed) == 1;
        async move { !is_last_moment || self.0.restore("key", &[], None).await.is_ok() }.boxed()
    }
}

/// Consents so many times.
struct Tiring(AtomicUsize);

impl Approver for Tiring {
    fn approves(&self, _: u64, _: bool) -> BoxFuture<'_, bool> {
        async move { self.0.fetch_sub(1, Relaxed) > 0 }.boxed()
    }
}

#[tokio::test(start_paused = true)]
async fn a_large_purge_that_is_cut_short_says_what_it_has_destroyed() {
    let (hardware, state) = (Hardware::default(), TempDir::new().unwrap());
    let keystore = with_64_versions_under_two_hsms(&hardware, &state).await;
    keystore.delete("key", None).await.unwrap();
    let purger = keystore.approved_by(Arc::new(Tiring(2.into())));
    let outcome = purger.purge("key", &keystore.versions("key").await.unwrap()).await;
    assert!(matches!(outcome, Err(KeyError::PartlyPurged(58, 58, _))), "{outcome:?}");
    assert_eq!(keystore.versions("key").await.unwrap()[0].number, 59);
}

#[tokio::test(start_paused = true)]
async fn a_large_purge_removes_a_copy_only_together_with_its_version() {
    let (hardware, state) = (Hardware::default(), TempDir::new().unwrap());
    let keystore = with_64_versions_under_two_hsms(&hardware, &state).await;
    keystore.fill_copies(|_| {}).await.unwrap();

    let overtaken = keystore.approved_by(Arc::new(Overtaker(keystore.clone(), 0.into())));
    for (purger, left) in [(&overtaken, 64), (&keystore, 0)] {
        keystore.delete("key", None).await.unwrap();
        let outcome = purger.purge("key", &keystore.versions("key").await.unwrap()).await;
        assert_eq!((outcome.is_ok(), copies(&keystore).await), (left == 0, left));
    }
}

#[tokio::test(start_paused = true)]
async fn a_rewrap_reports_no_success_if_the_old_key_was_put_back_in_force() {
    let (hardware, state) = (Hardware::default(), TempDir::new().unwrap());
    let keystore = keystore(&hardware, &state).await;
    let [old, next] = attach(&keystore, &state);
    hardware.standby.set_delay(DELAY);
    let putting_back = async {
        while !keystore.status().rewrapping {
            sleep(DELAY / 10).await;
        }
        keystore.add_hsm(&old).await.unwrap();
    };
    let (outcome, ()) = tokio::join!(keystore.rewrap(&old, &next, &[], |_| {}), putting_back);
    assert!(keystore.key_in(&old).await.unwrap().is_some() && outcome.is_err());
}

#[tokio::test(start_paused = true)]
async fn copies_that_have_yet_to_be_made_count_as_missing() {
    let (hardware, state) = (Hardware::default(), TempDir::new().unwrap());
    let keystore = keystore(&hardware, &state).await;
    for number in 1..70 {
        keystore.create(&format!("key-{number}"), None).await.unwrap();
    }
    let [_, standby] = attach(&keystore, &state);
    keystore.add_hsm(&standby).await.unwrap();
    hardware.standby.set_delay(DELAY);
    let watching = async {
        let mut made = 0;
        while made < 70 {
            sleep(DELAY * 3 / 2).await;
            made = copies(&keystore).await as u64;
            assert_eq!(keystore.status().missing_copies, 70 - made);
        }
    };
    tokio::select! {
        () = keystore.keep_copies() => {}
        () = watching => {}
    }
}
