//! KES's formats: the three forms of a ciphertext, and the two of a stored key.

use std::collections::BTreeMap;
use std::fs;
use std::sync::LazyLock;

use base64::prelude::{BASE64_STANDARD, Engine};
use kesbox_keystore::crypto::{Ciphertext, MasterKey, OVERHEAD};
use kesbox_keystore::kes_file;

use crate::support::accepted;

/// The keys that real KES releases made, by name.
static KEYS: LazyLock<BTreeMap<String, MasterKey>> = LazyLock::new(|| {
    let entries = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../kes-vectors/keystore"));
    let read = |entry: fs::DirEntry| {
        let key = kes_file::parse(&fs::read(entry.path()).unwrap()).unwrap();
        (entry.file_name().into_string().unwrap(), key.master)
    };
    entries.unwrap().map(Result::unwrap).map(read).collect()
});

/// Every plaintext that those releases sealed is in here, in base64.
const VECTORS: &str = include_str!("../../kes-vectors/vectors.json");

pub fn check(input: &[u8]) -> bool {
    check_round_trip(input);
    // Protobuf is stored in base64, through which few mutations would pass.
    check_ciphertext(input) | check_key(input) | check_key(BASE64_STANDARD.encode(input).as_bytes())
}

fn check_round_trip(plaintext: &[u8]) {
    let key = KEYS.values().nth(plaintext.len() % KEYS.len()).unwrap();
    let (mut sealed, mut opened) = (Vec::new(), Vec::new());
    key.seal(plaintext, b"context", &mut sealed);
    key.open(&Ciphertext::parse(&sealed).unwrap(), b"context", &mut opened).unwrap();
    assert_eq!(opened, plaintext);
}

fn check_ciphertext(input: &[u8]) -> bool {
    let Ok(ciphertext) = Ciphertext::parse(input) else {
        assert!(input.len() < OVERHEAD, "any longer input has the current form");
        return false;
    };
    KEYS.values().any(|key| {
        let mut plaintext = Vec::new();
        let is_open = key.open(&ciphertext, b"", &mut plaintext).is_ok();
        assert!(is_open || plaintext.is_empty(), "a refused ciphertext left something behind");
        assert!(!is_open || VECTORS.contains(&BASE64_STANDARD.encode(plaintext)), "forged");
        is_open
    })
}

fn check_key(entry: &[u8]) -> bool {
    let Some(key) = accepted(kes_file::parse(entry)) else { return false };
    let written = kes_file::write(&key);
    // Spelling out what the entry left implicit can take it past the limit.
    if written.len() <= kes_file::MAX_SIZE {
        assert_eq!(kes_file::parse(written.as_bytes()), Ok(key));
    }
    true
}
