//! The store interface, on SQLite and on a real three-member etcd.

mod contract;
mod etcd;
mod sqlite;

use kesbox_keystore::store::{Store, Transaction};

/// A transaction on text values.
fn transaction(expect: &[(&str, Option<&str>)], write: &[(&str, Option<&str>)]) -> Transaction {
    let owned = |pairs: &[(&str, Option<&str>)]| {
        pairs.iter().map(|(path, value)| (path.to_string(), value.map(Vec::from))).collect()
    };
    Transaction { expect: owned(expect), write: owned(write) }
}

async fn put(store: &Store, path: &str, value: &str) {
    assert!(store.commit(transaction(&[], &[(path, Some(value))])).await.unwrap());
}

async fn get(store: &Store, path: &str) -> Option<String> {
    let [value] = store.get([path]).await.unwrap();
    value.map(|value| String::from_utf8(value).unwrap())
}
