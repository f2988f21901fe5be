//! A store as recovery reads it: the backup file, its header, journal, records and seals, and the
//! custodians' shares.
//!
//! The input is tried as a backup file, as a share, and as parts that replace entries of a real
//! backup. Those are given the store's own tag and the file's checksum, as in `docs/formats.md`.

use std::collections::BTreeMap;
use std::slice;
use std::sync::LazyLock;

use base64::prelude::{BASE64_STANDARD, Engine};
use kesbox_keystore::Backup;
use kesbox_keystore::crypto::HmacKey;
use kesbox_keystore::recovery::{PrivateKey, RecoveryInfo, RecoveryKey, Share};
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::support::{accepted, parts};

macro_rules! fixture {
    ($name:literal) => {
        include_bytes!(concat!("../../e2e/recover/release-0.1/", $name))
    };
}

const HEADER: &str = "header";
const TAGGED: usize = 1 + 32;

struct Genuine {
    identity: PrivateKey,
    shares: [Share; 2],
    info: RecoveryInfo,
    key: RecoveryKey,
    header: Vec<u8>,
    store: String,
    store_key: HmacKey,
    masters: BTreeMap<String, [u8; 32]>,
}

static GENUINE: LazyLock<Genuine> = LazyLock::new(|| {
    let (file, identity) = (fixture!("keys.backup"), fixture!("test-only.key"));
    let identity = PrivateKey::parse(str::from_utf8(identity).unwrap(), || None).unwrap();
    let shares = [&fixture!("1.age")[..], fixture!("2.age")]
        .map(|share| Share::decrypt(share, slice::from_ref(&identity)).unwrap());
    let backup = Backup::read(&file[..]).unwrap();
    let info = backup.recovery().unwrap().unwrap();
    let key = RecoveryKey::combine(&info, &shares).unwrap();

    let start = file.windows(9).position(|text| text == br#"{"store":"#).unwrap();
    let mut values = serde_json::Deserializer::from_slice(&file[start..]).into_iter::<Value>();
    let fields = values.next().unwrap().unwrap();
    let header = file[start - TAGGED..start + values.byte_offset()].to_vec();
    let store = format!("kesbox 1 store {}", fields["store"].as_str().unwrap());
    let seal = BASE64_STANDARD.decode(fields["recovery"]["sealed_store_key"].as_str().unwrap());
    let store_key = key.open(&seal.unwrap(), format!("{store} store key").as_bytes()).unwrap();
    let store_key = HmacKey::from_bytes(store_key[..].try_into().unwrap());
    let masters = masters(backup, &key).into_iter().collect();
    Genuine { identity, shares, info, key, header, store, store_key, masters }
});

pub fn check(input: &[u8]) -> bool {
    let parts = parts(input);
    if !parts.is_empty() {
        return check_backup(&backup_of(parts));
    }
    let summed = [input, &Sha256::digest(input)].concat();
    check_backup(input) | check_backup(&summed) | check_share(input) | check_share_text(input)
}

fn check_backup(file: &[u8]) -> bool {
    let Some(backup) = accepted(Backup::read(file)) else { return false };
    let mut rewritten = Vec::new();
    backup.write(&mut rewritten).unwrap();
    let names = |backup: &Backup| Vec::from_iter(backup.names().map(Result::unwrap));
    assert_eq!(names(&Backup::read(&rewritten[..]).unwrap()), names(&backup));

    if let Some(info) = accepted(backup.recovery()).flatten().filter(|info| *info != GENUINE.info) {
        assert!(accepted(RecoveryKey::combine(&info, &GENUINE.shares)).is_none());
    }
    // Not even the store key lets a key pass for another name's.
    let masters = masters(backup, &GENUINE.key);
    assert!(masters.iter().all(|(name, master)| GENUINE.masters.get(name) == Some(master)));
    !masters.is_empty()
}

fn masters(backup: Backup, key: &RecoveryKey) -> Vec<(String, [u8; 32])> {
    let Some(unsealed) = accepted(backup.unseal(key)) else { return Vec::new() };
    unsealed.faults().unwrap().iter().for_each(|fault| crate::support::assert_inert(fault));
    let of_name = |name: &str| {
        let versions = accepted(unsealed.versions(name)).map_or(Vec::new(), |it| it.versions);
        Vec::from_iter(versions.iter().map(|one| (name.to_owned(), *one.master.expose())))
    };
    unsealed.names().flat_map(|name| of_name(&name.unwrap())).collect()
}

fn backup_of(parts: Vec<(String, Vec<u8>)>) -> Vec<u8> {
    let mut entries = BTreeMap::from([(HEADER.to_owned(), GENUINE.header.clone())]);
    for (path, json) in parts {
        let place = format!("{} value {} {path}", GENUINE.store, path.len());
        let json = json.trim_ascii_end();
        let tag = GENUINE.store_key.sign(&[place.as_bytes(), json].concat());
        entries.insert(path, [&[1], &tag[..], json].concat());
    }
    let field = |bytes: &[u8]| [&(bytes.len() as u32).to_be_bytes(), bytes].concat();
    let mut file = [b"kesbox backup 1\n", &field(b"2027-01-02T00:00:00Z")[..]].concat();
    file.extend((entries.len() as u64).to_be_bytes());
    for (path, value) in entries {
        file.extend([field(path.as_bytes()), field(&value)].concat());
    }
    file.extend(Sha256::digest(&file));
    file
}

/// Anyone can encrypt to a custodian, so the text inside a share is not to be trusted either.
#[allow(deprecated)] // age steers new users to its post-quantum keys.
fn check_share_text(text: &[u8]) -> bool {
    let public = str::from_utf8(fixture!("test-only.key")).unwrap().split_whitespace().nth(3);
    let custodian: age::x25519::Recipient = public.unwrap().parse().unwrap();
    text.starts_with(b"{") && check_share(&age::encrypt(&custodian, text).unwrap())
}

fn check_share(file: &[u8]) -> bool {
    let share = accepted(Share::decrypt(file, slice::from_ref(&GENUINE.identity)));
    let Some(share) = share.filter(|share| accepted(share.check(&GENUINE.info)).is_some()) else {
        return false;
    };
    let json = |share| serde_json::to_string(share).unwrap();
    assert!(GENUINE.shares.iter().any(|genuine| json(genuine) == json(&share)));
    true
}
