//! What those who keep a replaced store key can make, and that none of it is believed.

use tempfile::TempDir;

use super::failover::Ring;
use super::format::{Authenticator, Header, Subject, Tip, path};
use super::keyring::Protector;
use super::rig::{keystore, replace_store_key, simulated_hsm};
use super::{Backup, Finding, KeyError};
use crate::simulation::Hardware;

#[tokio::test]
async fn a_store_key_cannot_claim_a_later_epoch_than_its_own() {
    let (hardware, state) = (Hardware::default(), TempDir::new().unwrap());
    let keystore = keystore(&hardware, &state).await;
    let view = keystore.inner.sync().await.unwrap();
    let mut header = view.header.successor();
    header.epoch.as_mut().unwrap().number += 1;
    let forger = Authenticator::of(&header, view.auth.expose()).unwrap();
    assert!(keystore.inner.authenticator(&forger.encode(path::HEADER, &header)).await.is_err());
}

#[tokio::test]
async fn a_record_under_a_replaced_store_key_mends_only_if_its_edit_is_as_old() {
    let (hardware, state) = (Hardware::default(), TempDir::new().unwrap());
    let keystore = keystore(&hardware, &state).await;
    let (inner, kept) = (&keystore.inner, keystore.inner.sync().await.unwrap());
    let earlier = Backup::of(&inner.store).await.unwrap();
    replace_store_key(&keystore).await;
    keystore.rotate("key", None).await.unwrap();
    let (view, found) = inner.find("key").await.unwrap();

    // It has the present edit, but only the version that the forger knows.
    let mut record = earlier.record(&kept.auth, "key").unwrap().unwrap().unwrap();
    record.edit = found.record.unwrap().unwrap().edit;
    let [(shelf, forged), _] = record.encode(&kept.auth, "key");
    let with_real_journal = Backup::of(&inner.store).await.unwrap();
    let with_own_journal = Backup::of(&inner.store).await.unwrap();
    for backup in [&with_real_journal, &with_own_journal] {
        backup.entries.put(&shelf, forged.as_ref().unwrap()).unwrap();
    }
    let changes = view.tip().unwrap().entry.changes.clone();
    let Tip { position, stored, .. } =
        kept.tip().unwrap().next(&kept.auth, b"", 0, changes, vec![]);
    with_own_journal.entries.put(&path::journal(position.number), &stored).unwrap();

    hardware.store.tamper(|entries| entries.get_mut(&shelf).unwrap()[1] ^= 1);
    let fault = KeyError::Damaged(String::new());
    let finding = Finding::Damaged { subject: Subject::Key("key".into()), fault };
    for forged in [with_real_journal, with_own_journal] {
        assert!(!keystore.mend(&finding, Some(&forged), &[]).await.unwrap());
    }
    assert!(keystore.mend(&finding, Some(&earlier), &[]).await.unwrap());
}

#[tokio::test]
async fn an_hsm_is_used_only_if_it_unwraps_the_store_key_that_vouches_for_the_header() {
    let (hardware, state) = (Hardware::default(), TempDir::new().unwrap());
    let keystore = keystore(&hardware, &state).await;
    let (keyring, view) = (&keystore.inner.keyring, keystore.inner.sync().await.unwrap());
    let (real, stranger) = (keyring.paths()[0].hsm.clone(), simulated_hsm("stranger", &state));
    keyring.replace(vec![stranger.clone(), real]);
    // The store's ID and epoch, with a key that is not the store's.
    let first = Header { epoch: None, ..view.header.clone() };
    let guess = Authenticator::of(&first, &[7; 32]).unwrap().successor();
    let (_, own) = Protector::adopt(&stranger, None, &guess).await.unwrap();
    let wrappings = vec![view.header.wrapping.clone(), own.clone()];
    let ring = |auth| Ring { paths: keyring.paths(), wrappings: wrappings.clone(), auth };

    // It opens a canary, and is shown nothing for that.
    let wraps = stranger.counters().wraps;
    assert!(ring(view.auth.clone()).wrap_under(own.id, b"secret", b"").await.is_err());
    assert_eq!(stranger.counters().wraps, wraps);
    // Under a header of the forger's own, the real HSM opens nothing.
    assert!(ring(guess.into()).key_in(&keyring.paths()[1]).await.is_err());
}
