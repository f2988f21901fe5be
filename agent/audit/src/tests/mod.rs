//! The log's writing and reading sides together, on real files, with a key in memory for an HSM.

mod archives;
mod exports;
mod faults;
mod packs;
mod pruning;
mod records;
mod tampering;

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use kesbox_harness::eventually;
use kesbox_policy::Identity;
use p256::ecdsa::signature::hazmat::PrehashSigner;
use p256::ecdsa::{Signature, SigningKey};
use p256::pkcs8::EncodePublicKey;
use parking_lot::Mutex;
use serde_json::Value;
use tempfile::TempDir;
use tokio::runtime::Runtime;

use super::format::batch::{BatchReader, Header, Payload};
use super::format::folder::Folder;
use super::*;

type Batches = Vec<(Header, Payload)>;

/// Holds the key with a given seed, or none during an outage.
#[derive(Clone, Default)]
struct Signer {
    seed: Arc<Mutex<Option<u8>>>,
    signatures: Arc<AtomicUsize>,
}

impl Signer {
    fn switch_to(&self, seed: Option<u8>) {
        *self.seed.lock() = seed;
    }
}

impl CheckpointSigner for Signer {
    async fn public_key(&self) -> Result<Vec<u8>> {
        self.seed.lock().map(public_key).context("down")
    }

    async fn sign(&self, digest: [u8; 32]) -> Result<Vec<u8>> {
        let key = self.seed.lock().map(private_key).context("down")?;
        self.signatures.fetch_add(1, Relaxed);
        let signature: Signature = key.sign_prehash(&digest)?;
        Ok(signature.to_vec())
    }
}

fn private_key(seed: u8) -> SigningKey {
    SigningKey::from_slice(&[seed; 32]).unwrap()
}

fn public_key(seed: u8) -> Vec<u8> {
    private_key(seed).verifying_key().to_public_key_der().unwrap().into_vec()
}

struct Fixture {
    runtime: Runtime,
    folder: TempDir,
    signer: Signer,
    settings: AuditSettings,
    is_upgraded: bool,
}

impl Fixture {
    fn new() -> Self {
        let signer = Signer::default();
        signer.switch_to(Some(1));
        let settings =
            AuditSettings { checkpoint_interval: Duration::from_millis(50), ..Default::default() };
        let (runtime, folder) = (Runtime::new().unwrap(), TempDir::new().unwrap());
        Self { runtime, folder, signer, settings, is_upgraded: false }
    }

    fn with_smallest_budget() -> Self {
        let mut fixture = Self::new();
        fixture.settings.budget = 1 << 20;
        fixture
    }

    fn state(&self) -> PathBuf {
        self.folder.path().join("state")
    }

    fn audit(&self) -> Folder {
        Folder::of_state(&self.state())
    }

    fn try_open(&self) -> Result<AuditLog> {
        let _inside = self.runtime.enter();
        AuditLog::open(&self.state(), self.settings.clone(), self.signer.clone())
    }

    /// Opens the log, hands it to `work`, and shuts it down.
    fn run(&self, work: impl FnOnce(&AuditLog, &Recorder)) {
        let log = self.try_open().unwrap();
        if self.is_upgraded {
            log.upgrade();
        }
        work(&log, &log.recorder());
        self.runtime.block_on(log.shutdown()).unwrap();
        drop(log);
        let claim = fs::File::open(self.state()).unwrap();
        eventually("the folder is free", || claim.try_lock().is_ok());
        claim.unlock().unwrap();
    }

    /// One run of the server that creates a key and uses it.
    fn serve(&self, key: &str) {
        self.run(|log, recorder| {
            self.create(log.changes(), key).unwrap();
            request(recorder, 1, &format!("/v1/key/generate/{key}"), 200);
        });
    }

    fn create(&self, changes: &ChangeLog, key: &str) -> Result<()> {
        let change = Change::new(Action::KeyCreate).by(identity(1)).key(key);
        self.runtime.block_on(changes.apply(change, async { anyhow::Ok(()) }))?
    }

    fn records(&self) -> Vec<Value> {
        records_in(&[self.state()])
    }

    fn events(&self, event: &str) -> Vec<Value> {
        self.records().into_iter().filter(|record| record["event"] == event).collect()
    }

    fn paths(&self) -> Vec<String> {
        paths_in(&[self.state()])
    }

    fn verify(&self) -> Result<Verified> {
        verify(&[self.state()], &[public_key(1)], &[])
    }

    fn export(&self, name: &str, cursor: Option<&Cursor>) -> (PathBuf, Exported) {
        let path = self.folder.path().join(name);
        let exported = export(&self.state(), cursor, &mut fs::File::create(&path).unwrap());
        (path, exported.unwrap())
    }

    fn segment(&self, chain: Chain) -> PathBuf {
        self.audit().segment_path(chain, 1)
    }

    /// Returns what puts the log's files back as they are now.
    fn save(&self) -> impl Fn() + use<> {
        let folder = self.audit().path().to_owned();
        let paths = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
        let files: Vec<_> = paths.map(|path| (fs::read(&path).unwrap(), path)).collect();
        move || {
            fs::remove_dir_all(&folder).unwrap();
            fs::create_dir(&folder).unwrap();
            files.iter().for_each(|(content, path)| fs::write(path, content).unwrap());
        }
    }
}

/// The rules know identities below 100.
fn identity(number: u32) -> Identity {
    Identity::of_public_key(&number.to_le_bytes())
}

fn request(recorder: &Recorder, who: u32, path: &str, status: u16) {
    request_at(SystemTime::now(), recorder, who, path, status);
}

fn request_at(time: SystemTime, recorder: &Recorder, who: u32, path: &str, status: u16) {
    recorder.record(&RequestRecord {
        door: None,
        key_version: None,
        opened_versions: &[],
        time,
        client: &Client::new(Some(identity(who)), [192, 0, 2, 1].into()),
        known: who < 100,
        method: "POST",
        path,
        status,
        duration: Duration::from_micros(42),
        rule: "app: allow /v1/key/*",
        bundle: None,
    });
}

/// A path that takes about 130 bytes even when compressed.
fn random_path() -> String {
    format!("/{}", hex::encode(rand::random::<[u8; 120]>()))
}

/// Waits until pruning has nothing left to do. It runs beside the flusher, and may lag.
fn settle(log: &AuditLog) {
    eventually("the log is within its budget", || {
        log.status().used_bytes <= log.status().budget_bytes / 100 * 91
    });
}

/// Records about `bytes` of compressed requests in small batches.
fn fill(log: &AuditLog, recorder: &Recorder, who: u32, bytes: usize) {
    for _ in 0..bytes.div_ceil(130_000) {
        let total = || {
            let status = log.status();
            status.used_bytes + status.pruned_bytes
        };
        let before = total();
        (0..1000).for_each(|_| request(recorder, who, &random_path(), 200));
        // Well under their size, since packing may meanwhile shrink what was there.
        eventually("the records are on the disk", || total() > before + 60_000);
    }
    settle(log);
}

fn records_in(paths: &[PathBuf]) -> Vec<Value> {
    let mut reader = Reader::open(paths).unwrap();
    let next = || Some(serde_json::from_str(reader.next_entry().unwrap()?.line).unwrap());
    std::iter::from_fn(next).collect()
}

fn paths_in(paths: &[PathBuf]) -> Vec<String> {
    records_in(paths).iter().filter_map(|record| Some(record["path"].as_str()?.into())).collect()
}

fn read_batches(path: &PathBuf) -> Batches {
    let file = fs::File::open(path).unwrap();
    let length = file.metadata().unwrap().len();
    let mut reader = BatchReader::new(file.into(), 0, length);
    let next = || {
        let header = reader.next_header().unwrap()?;
        let mut payload = Payload { frames: Vec::new(), span: header.span };
        reader.read_payload(&header, &mut payload.frames).unwrap();
        Some((header, payload))
    };
    std::iter::from_fn(next).collect()
}

fn write_batches(path: &PathBuf, batches: &[(Header, Payload)]) {
    let bytes =
        batches.iter().map(|(header, payload)| [&header.encode(), &*payload.frames].concat());
    fs::write(path, bytes.collect::<Vec<_>>().concat()).unwrap();
}

#[track_caller]
fn assert_fails<T>(result: Result<T>, text: &str) {
    let error = format!("{:#}", result.err().expect("it should have failed"));
    assert!(error.contains(text), "{error}");
}
