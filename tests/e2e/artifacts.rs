//! The artifact store on a folder, on MinIO and behind a web server.

use std::fmt::Debug;
use std::fs;
use std::io::{Read, Write};
use std::net::TcpListener;

use kesbox::artifacts::{ArtifactSettings, ArtifactStore, Location, S3Settings};
use kesbox_harness::{Minio, Pki, WebServer};
use kesbox_policy::Digest;
use tempfile::TempDir;

#[tokio::test]
async fn a_folder_stores_bundles_and_pointers() {
    let folder = TempDir::new().unwrap();
    let store = open(folder.path().to_str().unwrap());
    stores_bundles_and_pointers(&store).await;

    fs::write(folder.path().join("bundles/notes.txt"), "").unwrap();
    assert_eq!(store.digests().await.unwrap(), [digest(1), digest(2)]);

    let pointer = folder.path().join("fleets/prod");
    fs::write(&pointer, format!("\u{feff}{}\r\n", digest(0xab).to_string().to_uppercase()))
        .unwrap();
    assert_eq!(store.pointer("prod").await.unwrap(), Some(digest(0xab)));
    fs::write(&pointer, "").unwrap();
    refused(store.pointer("prod").await, "not a digest");
    refused(store.pointer("../prod").await, "not a valid fleet name");

    let unmounted = open(folder.path().join("missing").to_str().unwrap());
    refused(unmounted.pointer("prod").await, "its folder must exist");
    refused(unmounted.digests().await, "its folder must exist");
}

#[tokio::test]
#[ignore = "needs conda-forge"]
async fn minio_stores_bundles_and_pointers() {
    let mut minio = Minio::running();
    minio.make_bucket("artifacts");
    let endpoint = minio.url();
    let bucket = |address: &str, secret: &str| {
        let credentials = Some((Minio::ACCESS_KEY.into(), secret.to_owned().into()));
        let s3 = S3Settings { endpoint: Some(endpoint.clone()), region: None, credentials };
        ArtifactStore::open(&ArtifactSettings { s3, ..settings(address) }).unwrap()
    };
    let store = bucket("s3://artifacts", Minio::SECRET_KEY);
    stores_bundles_and_pointers(&store).await;
    stores_bundles_and_pointers(&bucket("s3://artifacts/team/a/", Minio::SECRET_KEY)).await;

    refused(bucket("s3://missing", Minio::SECRET_KEY).pointer("prod").await, "NoSuchBucket");
    refused(bucket("s3://artifacts", "wrong").pointer("prod").await, "SignatureDoesNotMatch");
    minio.stop();
    refused(
        store.pointer("prod").await,
        "cannot read fleets/prod in artifact store s3://artifacts",
    );
}

#[tokio::test]
async fn a_web_server_is_read_with_a_private_ca() {
    let (folder, pki) = (TempDir::new().unwrap(), Pki::self_serving());
    fs::create_dir(folder.path().join("team")).unwrap();
    let behind = open(folder.path().join("team").to_str().unwrap());
    behind.put_bundle(&digest(1), b"first".into()).await.unwrap();
    behind.move_pointer("prod", None, &digest(1)).await.unwrap();
    let server = WebServer::serving(folder.path(), &pki);
    let trusting = |pki: &Pki| {
        let address = format!("{}/team/", server.url());
        ArtifactStore::open(&ArtifactSettings { ca: Some(pki.ca_file()), ..settings(&address) })
    };

    let store = trusting(&pki).unwrap();
    assert_eq!(store.pointer("prod").await.unwrap(), Some(digest(1)));
    assert_eq!(store.pointer("other").await.unwrap(), None);
    assert_eq!(store.bundle(&digest(1), 5).await.unwrap().unwrap(), b"first");
    refused(store.bundle(&digest(1), 4).await, "over the limit of 4 bytes");
    refused(store.digests().await, "can only be read");
    refused(trusting(&Pki::create()).unwrap().pointer("prod").await, "certificate");
}

#[tokio::test]
async fn an_s3_endpoint_is_checked_against_a_private_ca() {
    let (folder, pki) = (TempDir::new().unwrap(), Pki::self_serving());
    let server = WebServer::serving(folder.path(), &pki);
    let trusting = |pki: &Pki| {
        let credentials = Some(("id".into(), "secret".to_owned().into()));
        let s3 = S3Settings { endpoint: Some(server.url()), region: None, credentials };
        let ca = Some(pki.ca_file());
        ArtifactStore::open(&ArtifactSettings { s3, ca, ..settings("s3://artifacts") }).unwrap()
    };
    assert_eq!(trusting(&pki).pointer("prod").await.unwrap(), None);
    refused(trusting(&Pki::create()).pointer("prod").await, "certificate");
}

#[tokio::test]
async fn s3_follows_no_redirect() {
    let [store, elsewhere] = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let [endpoint, target] =
        [&store, &elsewhere].map(|own| format!("http://{}", own.local_addr().unwrap()));
    std::thread::spawn(move || {
        let mut client = store.accept().unwrap().0;
        assert!(client.read(&mut [0; 8192]).unwrap() > 0);
        write!(client, "HTTP/1.1 307 Go\r\nLocation: {target}/\r\nContent-Length: 0\r\n\r\n")
            .unwrap();
    });
    let credentials = Some(("id".into(), "secret".to_owned().into()));
    let s3 = S3Settings { endpoint: Some(endpoint), region: None, credentials };
    let store =
        ArtifactStore::open(&ArtifactSettings { s3, ..settings("s3://artifacts") }).unwrap();
    refused(store.pointer("prod").await, "307");
    elsewhere.set_nonblocking(true).unwrap();
    assert!(elsewhere.accept().is_err());
}

#[test]
fn addresses_are_checked_and_shown_without_secrets() {
    for address in ["", "http://127.0.0.1/a", "s3://", "s3://a?b/c", "https://", "gs://a"] {
        refused(address.parse::<Location>(), "an artifact store is a folder");
    }
    let location: Location = "https://user:secret@127.0.0.1/a?token=secret".parse().unwrap();
    assert_eq!(location.to_string(), "https://127.0.0.1/a");
}

async fn stores_bundles_and_pointers(store: &ArtifactStore) {
    let (first, second) = (digest(1), digest(2));
    assert_eq!(store.digests().await.unwrap(), []);
    assert_eq!(store.pointer("prod").await.unwrap(), None);
    assert_eq!(store.bundle(&first, 100).await.unwrap(), None);

    store.put_bundle(&second, b"second".into()).await.unwrap();
    store.put_bundle(&first, b"old".into()).await.unwrap();
    store.put_bundle(&first, b"first".into()).await.unwrap();
    assert_eq!(store.digests().await.unwrap(), [first, second]);
    assert_eq!(store.bundle(&first, 5).await.unwrap().unwrap(), b"first");
    refused(store.bundle(&first, 4).await, "over the limit of 4 bytes");

    store.move_pointer("prod", None, &first).await.unwrap();
    refused(store.move_pointer("prod", None, &second).await, "someone else published");
    assert_eq!(store.pointer("prod").await.unwrap(), Some(first));

    let rivals: Vec<Digest> = (10..18).map(digest).collect();
    let moves = rivals.iter().map(|to| store.move_pointer("prod", Some(first), to));
    let outcomes = futures_util::future::join_all(moves).await;
    let winners = rivals.iter().zip(outcomes).filter(|(_, outcome)| outcome.is_ok());
    let winners: Vec<Digest> = winners.map(|(digest, _)| *digest).collect();
    assert_eq!(winners, [store.pointer("prod").await.unwrap().unwrap()]);
}

fn digest(byte: u8) -> Digest {
    Digest::from_bytes([byte; 32])
}

fn settings(address: &str) -> ArtifactSettings {
    ArtifactSettings::at(address.parse().unwrap())
}

fn open(address: &str) -> ArtifactStore {
    ArtifactStore::open(&settings(address)).unwrap()
}

#[track_caller]
fn refused<T: Debug>(result: anyhow::Result<T>, reason: &str) {
    let message = format!("{:#}", result.unwrap_err());
    assert!(message.contains(reason), "{message}");
}
