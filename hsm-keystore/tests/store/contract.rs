//! What every kind of store must do.

use futures_util::future::join_all;
use futures_util::{FutureExt, StreamExt};
use kesbox_harness::PATIENCE;
use kesbox_keystore::StoreSettings;
use kesbox_keystore::store::{MOST_BYTES, MOST_WRITES, Store, Transaction};

use crate::{get, put, transaction};

/// Runs every check. `fresh` gives the settings of an empty store of that name.
pub async fn check(fresh: impl Fn(&str) -> StoreSettings) {
    let pair = async |name| {
        let first = Store::create(&fresh(name)).await.unwrap();
        (first, Store::open(&fresh(name)).await.unwrap())
    };
    commits_are_conditional_and_whole(pair("commits").await).await;
    ranges_are_ordered_and_exact(pair("ranges").await.0).await;
    the_largest_transactions_fit(pair("largest").await.0).await;
    one_of_racing_commits_wins(pair("race").await).await;
    a_long_scan_sees_one_moment(pair("scan").await).await;
    another_clients_write_is_signalled(pair("changes").await).await;
}

async fn commits_are_conditional_and_whole((store, other): (Store, Store)) {
    let commit = async |expect, write| store.commit(transaction(expect, write)).await.unwrap();
    assert!(commit(&[("a", None)], &[("a", Some("1")), ("empty", Some(""))]).await);
    assert_eq!(get(&other, "a").await.as_deref(), Some("1"));
    assert_eq!(get(&other, "empty").await.as_deref(), Some(""));

    let write = &[("a", Some("2")), ("b", Some("2")), ("empty", None)];
    for unmet in [
        &[("a", None)][..],
        &[("a", Some("0"))],
        &[("empty", None)],
        &[("absent", Some(""))],
        &[("a", Some("1")), ("b", Some("1"))],
    ] {
        assert!(!commit(unmet, write).await, "{unmet:?}");
        let now = other.get(["a", "b", "empty"]).await.unwrap();
        assert_eq!(now, [Some(b"1".to_vec()), None, Some(Vec::new())]);
    }
    assert!(commit(&[("a", Some("1")), ("b", None)], write).await);
    let now = other.get(["b", "empty", "a"]).await.unwrap();
    assert_eq!(now, [Some(b"2".to_vec()), None, Some(b"2".to_vec())]);
}

async fn ranges_are_ordered_and_exact(store: Store) {
    for path in ["k/b", "k/a_", "k/a%", "k/A", "k/ab", "k/a", "k0", "k", "j/a", "k/é"] {
        put(&store, path, path).await;
    }
    let all = ["k/A", "k/a", "k/a%", "k/a_", "k/ab", "k/b", "k/é"];
    assert_eq!(store.paths("k/").await.unwrap(), all);
    assert_eq!(store.paths("k/a_").await.unwrap(), ["k/a_"]);
    assert_eq!(store.paths("k/a%").await.unwrap(), ["k/a%"]);
    assert_eq!(store.paths("k/c").await.unwrap(), [""; 0]);
    assert_eq!(store.paths("").await.unwrap().len(), 10);
    let entries = |paths: &[&str]| Vec::from_iter(paths.iter().map(|&p| (p.into(), p.into())));
    assert_eq!(store.scan("k/").await.unwrap(), entries(&all));
    assert_eq!(store.page("k/", "k/a%", 2).await.unwrap(), entries(&all[2..4]));
    assert_eq!(store.page("k/", "k/ac", 9).await.unwrap(), entries(&all[5..]));
    assert_eq!(store.page("k/", "", 1).await.unwrap(), entries(&all[..1]));
}

async fn the_largest_transactions_fit(store: Store) {
    let value = Vec::from_iter((0..MOST_BYTES / MOST_WRITES).map(|index| index as u8));
    for round in 0..6 {
        let paths = Vec::from_iter((0..MOST_WRITES).map(|index| format!("{round}/{index}")));
        let write = paths.iter().map(|path| (path.clone(), Some(value.clone()))).collect();
        assert!(store.commit(Transaction { expect: Vec::new(), write }).await.unwrap());
        assert!(store.read(paths).await.unwrap() == vec![Some(value.clone()); MOST_WRITES]);
    }
    // More than gRPC's usual limit on one reply.
    assert_eq!(store.scan("").await.unwrap().len(), 6 * MOST_WRITES);
}

async fn one_of_racing_commits_wins((one, other): (Store, Store)) {
    let racers = (0..32).map(|racer| {
        let (store, value) = ([&one, &other][racer % 2].clone(), racer.to_string());
        let claim = transaction(&[("prize", None)], &[("prize", Some(&value))]);
        tokio::spawn(async move { store.commit(claim).await.unwrap().then_some(value) })
    });
    let winners = Vec::from_iter(join_all(racers).await.into_iter().filter_map(Result::unwrap));
    assert_eq!(winners, [get(&one, "prize").await.unwrap()]);
}

/// The first and the last entry, which are on different pages, only ever change together.
async fn a_long_scan_sees_one_moment((store, other): (Store, Store)) {
    let paths = Vec::from_iter((0..21_000).map(|index| format!("{index:05}")));
    for batch in paths.chunks(MOST_WRITES) {
        let write = Vec::from_iter(batch.iter().map(|path| (path.as_str(), Some("0"))));
        assert!(store.commit(transaction(&[], &write)).await.unwrap());
    }
    let writer = tokio::spawn(async move {
        for round in 1..=100 {
            let value = round.to_string();
            let both = [("00000", Some(value.as_str())), ("20999", Some(&value))];
            assert!(other.commit(transaction(&[], &both)).await.unwrap());
        }
    });
    let mut is_last = false;
    while !is_last {
        is_last = writer.is_finished();
        let entries = store.scan("").await.unwrap();
        assert!(entries.iter().map(|(path, _)| path).eq(&paths));
        assert_eq!(entries[0].1, entries[20_999].1);
    }
    writer.await.unwrap();
    assert!(store.paths("").await.unwrap() == paths);
}

async fn another_clients_write_is_signalled((store, other): (Store, Store)) {
    let mut changes = store.changes("log/");
    for round in ["1", "2", "3"] {
        while changes.next().now_or_never().is_some() {}
        put(&other, "log/entry", round).await;
        tokio::time::timeout(PATIENCE, changes.next()).await.unwrap().unwrap();
    }
}
