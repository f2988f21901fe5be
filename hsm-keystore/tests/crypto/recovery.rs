use age::secrecy::ExposeSecret;
use kesbox_harness::{Run, tool};
use kesbox_keystore::recovery::{
    Custodian, Kit, PrivateKey, Purpose, RecoveryError, RecoveryInfo, RecoveryKey, Sealer, Share,
};
use serde_json::{Value, json};

use crate::bit_flips;

fn people(count: usize) -> (Vec<PrivateKey>, Vec<Custodian>) {
    (0..count).map(|_| Custodian::generate()).map(|(file, public)| (private(&file), public)).unzip()
}

fn private(text: &str) -> PrivateKey {
    PrivateKey::parse(text, || None).unwrap()
}

fn shares(kit: &Kit, keys: &[PrivateKey], numbers: &[usize]) -> Vec<Share> {
    let decrypt = |number: &usize| Share::decrypt(kit.shares[number - 1].text.as_bytes(), keys);
    numbers.iter().map(decrypt).collect::<Result<_, _>>().unwrap()
}

fn combine(
    kit: &Kit,
    keys: &[PrivateKey],
    numbers: &[usize],
) -> Result<RecoveryKey, RecoveryError> {
    RecoveryKey::combine(kit.sealer.info(), &shares(kit, keys, numbers))
}

fn edited<T: serde::de::DeserializeOwned>(of: &impl serde::Serialize, field: &str, to: Value) -> T {
    let mut json = serde_json::to_value(of).unwrap();
    *json.pointer_mut(field).unwrap() = to;
    serde_json::from_value(json).unwrap()
}

#[test]
fn exactly_the_sets_of_k_or_more_shares_recover() {
    let (keys, custodians) = people(5);
    let kit = Kit::new(&custodians, 3).unwrap();
    let seal = kit.sealer.seal(b"secret", b"binding");
    for set in 0..32 {
        let numbers: Vec<_> = (1..=5).filter(|number| set >> (number - 1) & 1 == 1).collect();
        let opened = combine(&kit, &keys, &numbers).and_then(|key| key.open(&seal, b"binding"));
        match numbers.len() {
            have @ ..3 => assert_eq!(opened, Err(RecoveryError::TooFewShares { have, need: 3 })),
            _ => assert_eq!(*opened.unwrap(), b"secret"),
        }
    }
    let repeated = combine(&kit, &keys, &[1, 2, 2]).err();
    assert_eq!(repeated, Some(RecoveryError::TooFewShares { have: 2, need: 3 }));
}

#[test]
fn a_share_opens_only_for_its_custodian() {
    let (keys, custodians) = people(2);
    let kit = Kit::new(&custodians, 2).unwrap();
    let opened = Share::decrypt(kit.shares[0].text.as_bytes(), &keys[1..]);
    assert_eq!(opened.err(), Some(RecoveryError::NoMatchingKey));
    assert_eq!(Share::decrypt(b"hello", &keys).err(), Some(RecoveryError::NotAShare));
}

#[test]
fn a_wrong_share_is_named() {
    let (keys, custodians) = people(3);
    let [kit, other] = [(); 2].map(|()| Kit::new(&custodians, 2).unwrap());
    let mut given = shares(&kit, &keys, &[1, 3]);
    given[1] = edited(&given[1], "/value", json!("00".repeat(32)));
    let refusal = |given: &[Share]| RecoveryKey::combine(kit.sealer.info(), given).err().unwrap();
    assert_eq!(refusal(&given), RecoveryError::WrongShare(3));
    given[1] = edited(&given[0], "/number", json!(0));
    assert_eq!(refusal(&given), RecoveryError::WrongShare(0));
    given[1] = shares(&other, &keys, &[2]).remove(0);
    assert!(matches!(refusal(&given), RecoveryError::OtherRecoveryKey { number: 2, .. }));
}

#[test]
fn a_changed_or_moved_seal_is_refused() {
    let (keys, custodians) = people(1);
    let kit = Kit::new(&custodians, 1).unwrap();
    let key = combine(&kit, &keys, &[1]).unwrap();
    let seal = kit.sealer.seal(b"k", b"here");
    assert_eq!(key.open(&seal, b"there"), Err(RecoveryError::SealNotAuthentic));
    assert!(bit_flips(&seal).all(|flipped| key.open(&flipped, b"here").is_err()));
    assert!((0..seal.len()).all(|end| key.open(&seal[..end], b"here").is_err()));
}

#[test]
fn a_swapped_or_edited_description_is_refused() {
    let (keys, custodians) = people(3);
    let [kit, foreign] = [(); 2].map(|()| Kit::new(&custodians, 2).unwrap());
    let (info, foreign) = (kit.sealer.info(), foreign.sealer.info());
    let foreign_key = serde_json::to_value(foreign).unwrap()["public_key"].clone();
    let changed: [RecoveryInfo; 5] = [
        foreign.clone(),
        edited(info, "/public_key", foreign_key),
        edited(info, "/threshold", json!(1)),
        edited(info, "/holders/0/public_key", json!("age1someoneelse")),
        edited(info, "/predecessors", json!("")),
    ];
    for info in changed {
        assert!(RecoveryKey::combine(&info, &shares(&kit, &keys, &[1, 2])).is_err());
        let sealer = Sealer::new(info, kit.sealer.expose());
        assert_eq!(sealer.err(), Some(RecoveryError::InfoNotAuthentic));
    }
    let newer = Sealer::new(edited(info, "/format", json!(2)), kit.sealer.expose());
    assert_eq!(newer.err(), Some(RecoveryError::Format(2)));
    assert!(Sealer::new(info.clone(), kit.sealer.expose()).is_ok());
}

#[test]
fn successors_open_old_seals_but_not_the_reverse() {
    let (keys, custodians) = people(2);
    let mut kit = Kit::new(&custodians, 2).unwrap();
    let first = kit.sealer.seal(b"first", b"");
    for _ in 0..3 {
        let old = combine(&kit, &keys, &[1, 2]).unwrap();
        kit = Kit::issue(&custodians, 2, &Purpose::Store, Some(&old)).unwrap();
        let new = kit.sealer.seal(b"new", b"");
        assert!(old.open(&new, b"").is_err());
        assert!(kit.sealer.is_current(&new) && !kit.sealer.is_current(&first));
    }
    assert_eq!(*combine(&kit, &keys, &[1, 2]).unwrap().open(&first, b"").unwrap(), b"first");
}

#[test]
fn impossible_splits_are_refused() {
    let (_, mut custodians) = people(2);
    let refusal = |custodians: &[Custodian], k| Kit::new(custodians, k).err().unwrap();
    assert_eq!(refusal(&[], 1), RecoveryError::CustodianCount(0));
    for threshold in [0, 3] {
        let expected = RecoveryError::Threshold { threshold, custodians: 2 };
        assert_eq!(refusal(&custodians, threshold), expected);
    }
    custodians.push(custodians[0].clone());
    assert_eq!(refusal(&custodians, 2), RecoveryError::SameCustodian(1, 3));
}

#[test]
fn ssh_and_post_quantum_keys_work_as_people_save_them() {
    let folder = tempfile::tempdir().unwrap();
    let ssh_key = |kind: &str, passphrase: &str| {
        let path = folder.path().join(kind);
        tool("ssh-keygen")
            .args(["-t", kind, "-a", "1", "-N", passphrase, "-f"])
            .arg(&path)
            .succeeds();
        [path.clone(), path.with_extension("pub")]
            .map(|path| std::fs::read_to_string(path).unwrap())
    };
    let age = age::pq::Identity::generate();
    let age = [age.to_string().expose_secret().into(), age.to_public().to_string()];
    let pairs = [ssh_key("ed25519", "open sesame"), ssh_key("rsa", ""), age];
    let saved = |text: &str| format!("\u{feff}\r\n  {}\r\n", text.replace('\n', " \r\n"));

    let custodians = pairs.each_ref().map(|[_, public]| saved(public).parse().unwrap());
    let kit = Kit::new(&custodians, 3).unwrap();
    let unlock =
        |key: &str, passphrase: &str| PrivateKey::parse(&saved(key), || Some(passphrase.into()));
    let keys = pairs.each_ref().map(|[key, _]| unlock(key, "open sesame").unwrap());
    let shares = kit.shares.iter().map(|file| Share::decrypt(saved(&file.text).as_bytes(), &keys));
    RecoveryKey::combine(kit.sealer.info(), &shares.map(Result::unwrap).collect::<Vec<_>>())
        .unwrap();

    assert_eq!(unlock(&pairs[0][0], "wrong").err(), Some(RecoveryError::Passphrase));
    for [key, public] in &pairs {
        assert_eq!(key.parse::<Custodian>().err(), Some(RecoveryError::PrivateKeyGiven));
        assert!(matches!(unlock(public, ""), Err(RecoveryError::NotAPrivateKey(_))));
    }
    let [_, unsupported] = ssh_key("ecdsa", "");
    assert_eq!(unsupported.parse::<Custodian>().err(), Some(RecoveryError::NotAPublicKey));
}
