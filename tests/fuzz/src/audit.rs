//! The audit log as it is read back: exports, a node's segments, and lines of JSON.
//!
//! Batches have their hashes put right, as anyone who tampers with a log could do.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::LazyLock;

use kesbox::audit::{self, Provenances, Reader, Start};
use kesbox::bundles::review::{Evidence, Review};
use kesbox_policy::{Candidate, Manifest};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::support::Scratch;

/// A real node's log, with a checkpoint that covers all of it.
const EXPORT: &[u8] = include_bytes!("../seeds/audit/export");
const MAGIC: usize = 12;
const HEADER: usize = 160;
// Where a header has each field.
const CHAIN: usize = 13;
const KIND: usize = 14;
const LOG: std::ops::Range<usize> = 16..32;
const NUMBER: usize = 32;
const LENGTH: usize = 44;
const CONTENT_HASH: usize = 96;
const OWN_HASH: usize = 128;

static GENUINE_LINES: LazyLock<BTreeSet<String>> =
    LazyLock::new(|| lines(Scratch::new().write("export", EXPORT)).unwrap());

static PUBLIC_KEY: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let key = |line: &String| {
        let record: Value = serde_json::from_str(line).unwrap();
        base64::Engine::decode(&base64::prelude::BASE64_STANDARD, record["public_key"].as_str()?)
            .ok()
    };
    GENUINE_LINES.iter().find_map(key).unwrap()
});

pub fn check(input: &[u8]) -> bool {
    let scratch = Scratch::new();
    if !input.starts_with(&EXPORT[..MAGIC]) {
        return check_text(&scratch, input);
    }
    let batches = rehashed(input);
    check_export(scratch.write("export", batches.concat())) | check_segments(&scratch, &batches)
}

fn check_export(path: PathBuf) -> bool {
    let read = lines(path.clone());
    let Ok(verified) = audit::verify(&[path], std::slice::from_ref(&PUBLIC_KEY), &[]) else {
        return false;
    };
    let is_all_signed =
        verified.chains.iter().all(|chain| chain.unsigned == 0 && chain.start == Start::Beginning);
    // Anyone can append to the checkpoints' chain, and it has no report.
    let is_of_note =
        |line: &&String| line.contains(r#""status":"#) || line.contains(r#""action":"#);
    if let Some(read) = read.filter(|_| is_all_signed) {
        assert!(read.iter().filter(is_of_note).all(|line| GENUINE_LINES.contains(line)), "forged");
    }
    true
}

/// Lays the batches out as a node's folder whose head files lag behind, as after a crash.
fn check_segments(scratch: &Scratch, batches: &[Vec<u8>]) -> bool {
    let head = json!({
        "format": 1, "log": hex::encode(&EXPORT[LOG]),
        "batch": 0, "hash": hex::encode([0; 32]), "segment": 1, "offset": 0,
    });
    for (chain, number) in audit::Chain::ALL.into_iter().zip(0..) {
        let is_own = |batch: &&Vec<u8>| batch.get(CHAIN..=KIND) == Some(&[number, 0]);
        let segment = Vec::from_iter(batches.iter().filter(is_own).flatten().copied());
        scratch.write(&format!("audit/{chain}.head"), head.to_string());
        scratch.write(&format!("audit/{chain}-{:016}.jsonl.zst", 1), segment);
    }
    let mut export = Vec::new();
    let is_exported = audit::export(&scratch.path("audit"), None, &mut export).is_ok();
    if is_exported {
        assert_eq!(lines(scratch.write("again", export)), lines(scratch.path("audit")));
    }
    is_exported
}

/// Lines read from a batch must be the ones read from the same text in a plain file.
fn check_text(scratch: &Scratch, text: &[u8]) -> bool {
    let frames = zstd::bulk::compress(text, 1).unwrap();
    let mut header = EXPORT[..HEADER].to_vec();
    header[KIND] = 0;
    header[NUMBER..][..8].copy_from_slice(&1u64.to_le_bytes());
    header[LENGTH..][..4].copy_from_slice(&(frames.len() as u32).to_le_bytes());
    let batch = rehashed(&[header, frames].concat()).concat();

    let path = scratch.write("text", text);
    let (Some(plain), Some(batched)) = (lines(path.clone()), lines(scratch.write("batch", batch)))
    else {
        return false;
    };
    assert_eq!(plain, batched);

    static CANDIDATE: LazyLock<Candidate> = LazyLock::new(|| {
        let manifest = Manifest::new("prod", 1, Default::default(), "ann", "T-1", None);
        Candidate::build(&manifest, Default::default()).unwrap()
    });
    let traffic = Some(Reader::open(&[path]).unwrap());
    Review::of(&CANDIDATE, Evidence { traffic, ..Evidence::default() }).is_ok()
}

/// Every record, after the uses that the commands make of it.
fn lines(path: PathBuf) -> Option<BTreeSet<String>> {
    let (mut reader, mut provenances) = (Reader::open(&[path]).ok()?, Provenances::default());
    let mut lines = BTreeSet::new();
    while let Some(entry) = reader.next_entry().ok()? {
        let _ = (entry.key(), provenances.observe(&entry), audit::archive_in(&entry));
        lines.insert(entry.line.trim_ascii().to_owned());
    }
    Some(lines)
}

/// Splits the input into batches, and whatever is left over.
fn rehashed(mut input: &[u8]) -> Vec<Vec<u8>> {
    let mut batches = Vec::new();
    while let Some(header) = input.first_chunk::<HEADER>() {
        let length = u32::from_le_bytes(*header[LENGTH..].first_chunk().unwrap()) as usize;
        let Some(mut batch) = input.split_off(..HEADER + length).map(<[u8]>::to_vec) else { break };
        let content = Sha256::digest(&batch[HEADER..]);
        batch[CONTENT_HASH..OWN_HASH].copy_from_slice(&content);
        let own = Sha256::digest(&batch[..OWN_HASH]);
        batch[OWN_HASH..HEADER].copy_from_slice(&own);
        batches.push(batch);
    }
    batches.push(input.to_vec());
    batches
}
