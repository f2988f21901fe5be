use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use kesbox_harness::{Credentials, Etcd, PATIENCE, Pki, Signal};
use kesbox_keystore::store::Store;
use kesbox_keystore::{EtcdSettings, EtcdTls, StoreError, StoreSettings};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;

use crate::{contract, get, put, transaction};

fn settings(etcd: &Etcd, prefix: &str) -> EtcdSettings {
    let tls = Some(tls(&etcd.pki, Some(&etcd.client)));
    EtcdSettings { endpoints: etcd.endpoints(), prefix: prefix.into(), tls }
}

fn tls(authority: &Pki, client: Option<&Credentials>) -> EtcdTls {
    let config = authority.client_tls(client, &rustls::version::TLS13).into();
    EtcdTls { config, certificates: Default::default(), explain: |error| error.to_string() }
}

async fn open(settings: EtcdSettings) -> Store {
    Store::open(&StoreSettings::Etcd(settings)).await.unwrap()
}

/// An election on a busy machine may outlast one call's patience.
async fn put_when_elected(store: &Store, path: &str, value: &str) {
    let write = transaction(&[], &[(path, Some(value))]);
    let persist = async { while store.commit(write.clone()).await.is_err() {} };
    timeout(PATIENCE, persist).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn keeps_the_contract() {
    let etcd = Etcd::cluster(3);
    contract::check(|name| StoreSettings::Etcd(settings(&etcd, name))).await;

    let (short, long) = (open(settings(&etcd, "a")).await, open(settings(&etcd, "ab")).await);
    put(&long, "own", "1").await;
    assert_eq!(short.paths("").await.unwrap(), [""; 0]);
}

#[tokio::test(flavor = "multi_thread")]
async fn calls_and_watches_outlive_members_quorum_and_history() {
    async fn expect_signal_for_a_write(store: &Store, changes: &mut BoxStream<'static, ()>) {
        while timeout(Duration::from_secs(1), changes.next()).await.is_ok() {}
        put_when_elected(store, "log/entry", "again").await;
        timeout(PATIENCE, changes.next()).await.unwrap().unwrap();
    }

    let mut etcd = Etcd::cluster(3);
    let store = open(settings(&etcd, "p")).await;
    let mut changes = store.changes("log/");
    put(&store, "a", "1").await;

    // The member that it has been talking to hangs.
    etcd.signal(0, Signal::SIGSTOP);
    expect_signal_for_a_write(&store, &mut changes).await;
    etcd.signal(0, Signal::SIGCONT);

    let leader = etcd.leader();
    etcd.kill(leader);
    put_when_elected(&store, "a", "2").await;

    // The last member has the value, and must not serve it without a quorum.
    etcd.kill((leader + 1) % 3);
    assert!(matches!(store.get(["a"]).await, Err(StoreError::Unreachable(_))));

    etcd.kill_all();
    etcd.start_all();
    etcd.compact();
    expect_signal_for_a_write(&store, &mut changes).await;
    assert_eq!(get(&store, "a").await.as_deref(), Some("2"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_commit_whose_reply_is_lost_still_gets_the_right_answer() {
    let etcd = Etcd::cluster(1);
    let direct = open(settings(&etcd, "p")).await;
    put(&direct, "taken", "theirs").await;

    for (path, is_won) in [("free", true), ("taken", false)] {
        let (relay, is_mute) = relay_to(&etcd.endpoints()[0]).await;
        let endpoints = vec![relay, etcd.endpoints().remove(0)];
        let store = open(EtcdSettings { endpoints, ..settings(&etcd, "p") }).await;
        get(&store, path).await;
        is_mute.store(true, SeqCst);
        let claim = transaction(&[(path, None)], &[(path, Some("ours"))]);
        assert_eq!(store.commit(claim).await, Ok(is_won));
        assert_eq!(get(&direct, path).await.unwrap() == "ours", is_won);
    }
}

/// Passes one connection on, and drops its replies once the flag is set.
async fn relay_to(endpoint: &str) -> (String, Arc<AtomicBool>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("https://{}", listener.local_addr().unwrap());
    let target = endpoint.strip_prefix("https://").unwrap().to_owned();
    let is_mute = Arc::new(AtomicBool::new(false));
    let flag = is_mute.clone();
    tokio::spawn(async move {
        let (mut requests, mut to_client) = listener.accept().await.unwrap().0.into_split();
        let (mut replies, mut to_etcd) = TcpStream::connect(target).await.unwrap().into_split();
        tokio::spawn(async move { tokio::io::copy(&mut requests, &mut to_etcd).await });
        let mut buffer = [0; 4096];
        while let Ok(length @ 1..) = replies.read(&mut buffer).await {
            if !flag.load(SeqCst) {
                to_client.write_all(&buffer[..length]).await.ok();
            }
        }
    });
    (url, is_mute)
}

#[tokio::test(flavor = "multi_thread")]
async fn both_sides_must_show_a_trusted_certificate() {
    let (etcd, stranger) = (Etcd::cluster(1), Pki::create());
    let try_with = async |tls| {
        let store = open(EtcdSettings { tls: Some(tls), ..settings(&etcd, "p") }).await;
        store.get(["a"]).await.unwrap_err().to_string()
    };
    let (untrusted_server, ..) = tokio::join!(
        try_with(tls(&stranger, Some(&etcd.client))),
        try_with(tls(&etcd.pki, None)),
        try_with(tls(&etcd.pki, Some(&stranger.client()))),
    );
    assert!(untrusted_server.contains("UnknownIssuer"), "{untrusted_server}");
}

#[tokio::test]
async fn unsafe_endpoints_are_refused_before_any_connection() {
    let pki = Pki::create();
    for (endpoint, with_tls, reason) in [
        ("http://etcd.invalid:2379", false, "loopback only"),
        ("http://127.0.0.1.invalid:2379", false, "loopback only"),
        ("http://127.0.0.1:2379", true, "must be https://"),
        ("https://127.0.0.1:2379", false, "needs keystore.etcd.tls.ca"),
        ("127.0.0.1:2379", false, "https://HOST:PORT"),
    ] {
        let (endpoints, tls) = (vec![endpoint.into()], with_tls.then(|| tls(&pki, None)));
        let settings = StoreSettings::Etcd(EtcdSettings { endpoints, prefix: "p".into(), tls });
        let error = Store::open(&settings).await.err().unwrap().to_string();
        assert!(error.contains(reason) && error.contains(endpoint), "{error}");
    }
}
