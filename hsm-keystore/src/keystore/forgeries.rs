//! What those who keep a replaced store key can make, and that none of it is believed.

use std::time::Duration;

use tempfile::TempDir;

use super::format::{Authenticator, Subject, Tip, path};
use super::{Backup, CacheSettings, Finding, KeyError, Keystore};
use crate::hsm::{Hsm, HsmSettings, IvSource, Mechanism, Worker};
use crate::simulation::Hardware;
use crate::{EtcdSettings, StoreSettings};

/// It has one key, named "key".
async fn keystore(hardware: &Hardware, state: &TempDir) -> Keystore {
    hardware.plug_in();
    let settings = HsmSettings {
        key: "pkcs11:token=unused;object=unused".parse().unwrap(),
        worker: Worker::Socket("unused".into()),
        mechanism: Mechanism::AesGcm(IvSource::Caller),
        timeout: Duration::from_secs(5),
        sessions: 1,
    };
    let hsm = Hsm::start(settings, Vec::new(), state.path()).unwrap();
    let etcd = EtcdSettings { endpoints: Vec::new(), prefix: String::new(), tls: None };
    let (store, hour) = (StoreSettings::Etcd(etcd), Duration::from_secs(3600));
    Keystore::init(&store, &hsm, None, state.path()).await.unwrap();
    let cache = CacheSettings { any: hour, unused: hour, offline: hour };
    let keystore = Keystore::open(&store, vec![hsm], cache, state.path()).await.unwrap();
    keystore.create("key", None).await.unwrap();
    keystore
}

async fn replace_store_key(keystore: &Keystore) {
    let view = keystore.inner.sync().await.unwrap();
    let protector = keystore.inner.keyring.protector(&view.header).await.unwrap();
    let write = keystore.with_new_key(&view, view.header.successor(), &protector).await.unwrap();
    assert!(keystore.inner.commit(&view, &write).await.unwrap());
    keystore.upgrade(|_| {}).await.unwrap();
}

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
