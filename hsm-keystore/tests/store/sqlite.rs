use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::time::{Duration, Instant};

use kesbox_keystore::store::Store;
use kesbox_keystore::{StoreError, StoreSettings};
use tempfile::TempDir;

use crate::{contract, get, put, transaction};

fn settings(folder: &TempDir, name: &str) -> StoreSettings {
    StoreSettings::Sqlite { path: folder.path().join(name) }
}

#[tokio::test(flavor = "multi_thread")]
async fn keeps_the_contract() {
    let folder = TempDir::new().unwrap();
    contract::check(|name| settings(&folder, name)).await;
}

#[tokio::test]
async fn a_file_that_is_gone_is_an_error_until_it_is_back() {
    let folder = TempDir::new().unwrap();
    let (file, aside) = (folder.path().join("db"), folder.path().join("aside"));
    let store = Store::create(&settings(&folder, "db")).await.unwrap();
    put(&store, "a", "1").await;
    assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o600);

    fs::rename(&file, &aside).unwrap();
    assert!(matches!(store.get(["a"]).await, Err(StoreError::Missing(_))));
    assert!(matches!(store.paths("").await, Err(StoreError::Missing(_))));
    let write = transaction(&[], &[("a", Some("2"))]);
    assert!(matches!(store.commit(write).await, Err(StoreError::Missing(_))));
    assert!(!file.exists());

    fs::write(&file, "").unwrap();
    assert!(matches!(store.get(["a"]).await, Err(StoreError::Missing(_))));
    fs::write(&file, "This is no database. ".repeat(100)).unwrap();
    assert!(matches!(store.get(["a"]).await, Err(StoreError::Damaged(_))));

    fs::rename(&aside, &file).unwrap();
    assert_eq!(get(&store, "a").await.as_deref(), Some("1"));
}

#[tokio::test]
async fn a_change_behind_sqlites_back_is_seen_at_once_after_a_commit() {
    let folder = TempDir::new().unwrap();
    let (file, copy) = (folder.path().join("db"), folder.path().join("copy"));
    let store = Store::create(&settings(&folder, "db")).await.unwrap();
    // Neither way moves the counter by which SQLite notices a change.
    for target in [&file, &copy].repeat(10) {
        put(&store, "a", "first").await;
        assert_eq!(get(&store, "a").await.as_deref(), Some("first"));
        let mut bytes = fs::read(&file).unwrap();
        let at = bytes.windows(5).position(|text| text == b"first").unwrap();
        bytes[at..at + 5].copy_from_slice(b"other");
        fs::write(target, bytes).unwrap();
        fs::rename(target, &file).unwrap();
        assert_eq!(get(&store, "a").await.as_deref(), Some("other"));
    }
}

#[tokio::test]
async fn a_store_that_is_only_read_is_not_held_open() {
    let folder = TempDir::new().unwrap();
    let store = Store::create(&settings(&folder, "db")).await.unwrap();
    let file = folder.path().join("db").canonicalize().unwrap();
    let is_open = || {
        let descriptors = fs::read_dir("/proc/self/fd").unwrap().flatten();
        descriptors.flat_map(|it| fs::read_link(it.path())).any(|target| target == file)
    };
    put(&store, "a", "1").await;
    let started = Instant::now();
    while is_open() {
        assert!(started.elapsed() < Duration::from_secs(30));
        get(&store, "a").await;
    }
    assert_eq!(get(&store, "a").await.as_deref(), Some("1"));
    assert!(!is_open());
}

#[tokio::test]
async fn other_databases_and_later_formats_are_left_alone() {
    let folder = TempDir::new().unwrap();
    let edit = |name, sql| {
        rusqlite::Connection::open(folder.path().join(name)).unwrap().execute_batch(sql).unwrap();
    };
    edit("foreign", "CREATE TABLE theirs (x)");
    Store::create(&settings(&folder, "later")).await.unwrap();
    edit("later", "PRAGMA user_version = 2");

    for (name, reason) in [("foreign", "another program"), ("later", "later release")] {
        let before = fs::read(folder.path().join(name)).unwrap();
        let error = Store::create(&settings(&folder, name)).await.err().unwrap().to_string();
        assert!(error.contains(reason), "{error}");
        assert_eq!(fs::read(folder.path().join(name)).unwrap(), before);
    }
}

#[tokio::test]
async fn a_removed_value_lingers_in_no_file() {
    let folder = TempDir::new().unwrap();
    let store = Store::create(&settings(&folder, "db")).await.unwrap();
    let is_on_disk = || {
        let mut files = fs::read_dir(&folder).unwrap().map(|file| file.unwrap().path());
        files.any(|file| String::from_utf8_lossy(&fs::read(file).unwrap()).contains("doomed"))
    };
    put(&store, "a", &"doomed ".repeat(2000)).await;
    assert!(is_on_disk());
    put(&store, "a", "kept").await;
    assert!(!is_on_disk());
}
