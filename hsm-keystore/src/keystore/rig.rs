//! Keystores on simulated hardware, for tests.

use std::time::Duration;

use tempfile::TempDir;

use super::{Backup, CacheSettings, Keystore};
use crate::hsm::{Hsm, HsmSettings, IvSource, Mechanism, Worker};
use crate::simulation::Hardware;
use crate::{EtcdSettings, StoreSettings};

pub fn simulated_hsm(label: &str, state: &TempDir) -> Hsm {
    let settings = HsmSettings {
        key: format!("pkcs11:token=unused;object={label}").parse().unwrap(),
        worker: Worker::Socket("unused".into()),
        mechanism: Mechanism::AesGcm(IvSource::Caller),
        timeout: Duration::from_secs(5),
        is_exportable: false,
        sessions: 1,
    };
    Hsm::start(settings, Vec::new(), state.path()).unwrap()
}

/// It has one key, named "key".
pub async fn keystore(hardware: &Hardware, state: &TempDir) -> Keystore {
    hardware.plug_in();
    let hsm = simulated_hsm("unused", state);
    Keystore::init(&store(), &hsm, None, state.path()).await.unwrap();
    let keystore = open(hsm, state).await;
    keystore.create("key", None).await.unwrap();
    keystore
}

/// On another machine, which reaches the same HSM.
pub async fn restored(backup: &Backup, state: &TempDir) -> Keystore {
    Hardware::default().plug_in();
    let hsm = simulated_hsm("unused", state);
    backup.start_afresh(vec![hsm.clone()], false).await.unwrap();
    backup.restore(&store()).await.unwrap();
    Keystore::join(&store(), vec![hsm.clone()], state.path()).await.unwrap();
    open(hsm, state).await
}

pub async fn replace_store_key(keystore: &Keystore) {
    let view = keystore.inner.sync().await.unwrap();
    let protector = keystore.inner.keyring.protector(&view).await.unwrap();
    let write = keystore.with_new_key(&view, view.header.successor(), &protector).await.unwrap();
    assert!(keystore.inner.commit(&view, &write).await.unwrap());
    keystore.upgrade(|_| {}).await.unwrap();
}

fn store() -> StoreSettings {
    StoreSettings::Etcd(EtcdSettings { endpoints: Vec::new(), prefix: String::new(), tls: None })
}

async fn open(hsm: Hsm, state: &TempDir) -> Keystore {
    let hour = Duration::from_secs(3600);
    let cache = CacheSettings { any: hour, unused: hour, offline: hour };
    Keystore::open(&store(), vec![hsm], cache, state.path()).await.unwrap()
}
