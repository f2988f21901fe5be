//! Keys, records and the canary on SoftHSM2.

use futures_util::future::try_join_all;
use kesbox_harness::Token;
use kesbox_keystore::hsm::{HsmError, MAX_SECRET_LEN, Wrapped};
use p256::ecdsa::signature::hazmat::PrehashVerifier;
use p256::ecdsa::{Signature, VerifyingKey};
use p256::pkcs8::DecodePublicKey;

use crate::rig::{Rig, SECRET, assert_says, check_until};

const MECHANISMS: [&str; 2] = ["aes-gcm", "rsa-oaep-sha1"];

#[tokio::test]
async fn a_record_opens_after_a_restart_only_unchanged_and_with_its_binding() {
    for mechanism in MECHANISMS {
        let rig = Rig::new().with_mechanism(mechanism);
        let first = rig.start();
        assert!(first.create_or_adopt_keys().await.unwrap());
        let wrapped = first.wrap(SECRET, b"name").await.unwrap();
        drop(first);

        let hsm = rig.initialised().await;
        assert_eq!(*hsm.unwrap(&wrapped, b"name").await.unwrap(), SECRET);
        assert_eq!(hsm.unwrap(&wrapped, b"other").await, Err(HsmError::RecordRefused));
        let bytes = wrapped.as_bytes();
        let flipped = (0..bytes.len()).map(|at| {
            let mut bytes = bytes.to_vec();
            bytes[at] ^= 1 << (at % 8);
            bytes
        });
        let cut = (0..bytes.len()).step_by(7).map(|len| bytes[..len].to_vec());
        for altered in flipped.chain(cut).chain([[bytes, &[0]].concat(), vec![1; 1 << 20]]) {
            let outcome = hsm.unwrap(&Wrapped::from_bytes(altered), b"name").await;
            assert_eq!(outcome, Err(HsmError::RecordRefused), "{mechanism}");
        }
        assert_eq!(hsm.counters().worker_starts, 1, "a bad record is no outage");
    }
}

#[tokio::test]
async fn secrets_of_any_length_up_to_the_limit_are_wrapped() {
    for mechanism in MECHANISMS {
        let rig = Rig::new().with_mechanism(mechanism);
        let hsm = rig.initialised().await;
        let binding = vec![1; 100_000];
        for len in [0, 1, MAX_SECRET_LEN] {
            let wrapped = hsm.wrap(&vec![9; len], &binding).await.unwrap();
            assert_eq!(*hsm.unwrap(&wrapped, &binding).await.unwrap(), vec![9; len]);
        }
        assert_says(hsm.wrap(&[9; MAX_SECRET_LEN + 1], b"").await, "4096 bytes");
    }
}

#[tokio::test]
async fn only_init_creates_a_key_and_it_cannot_be_extracted() {
    let rig = Rig::new();
    let hsm = rig.start();
    assert_says(hsm.wrap(SECRET, b"").await, "no secret key labelled \"wrap-1\"");
    assert!(!rig.pkcs11_tool("--list-objects").contains("wrap-1"));

    assert!(hsm.create_or_adopt_keys().await.unwrap());
    assert!(!hsm.create_or_adopt_keys().await.unwrap());
    let listing = rig.pkcs11_tool("--list-objects --type secrkey");
    assert_eq!(listing.matches("wrap-1").count(), 1);
    assert!(listing.contains("never extractable"), "{listing}");
}

#[tokio::test]
async fn unsafe_ambiguous_and_mismatched_keys_are_not_adopted() {
    let rig = Rig::new();
    rig.pkcs11_tool("--keygen --key-type AES:32 --label open --sensitive --extractable");
    rig.pkcs11_tool("--keygen --key-type AES:16 --label short --sensitive");
    rig.pkcs11_tool("--keygen --key-type AES:32 --label twin --sensitive --id 01");
    rig.pkcs11_tool("--keygen --key-type AES:32 --label twin --sensitive --id 02");
    rig.pkcs11_tool("--keypairgen --key-type EC:prime256v1 --label pair");
    for (object, reason) in [
        ("open", "can leave the token"),
        ("short", "128 bits"),
        ("twin", "2 keys"),
        ("twin;id=%03", "2 keys"),
        ("short;id=%03", "already has a key"),
        ("pair", "no secret key"),
    ] {
        assert_says(rig.start_on(&Token::uri(object)).create_or_adopt_keys().await, reason);
    }
    let by_id = rig.start_on("pkcs11:token=kesbox;id=%02");
    assert!(!by_id.create_or_adopt_keys().await.unwrap());
    by_id.check().await.unwrap();
}

#[tokio::test]
async fn the_uri_must_select_exactly_one_token() {
    let rig = Rig::new();
    assert_says(rig.start_on("pkcs11:token=other;object=a").check().await, "has \"kesbox\"");
    rig.token.add("second");
    assert_says(rig.start_on("pkcs11:object=a").check().await, "several tokens");
    let hsm = rig.start_on("pkcs11:token=second;model=SoftHSM%20v2;object=a");
    assert!(hsm.create_or_adopt_keys().await.unwrap());
}

#[tokio::test]
async fn a_key_that_fails_the_canary_wraps_nothing() {
    let rig = Rig::new();
    let canary = rig.initialised().await.new_canary().await.unwrap();
    let stranger = Rig::new();
    let hsm = stranger.initialised().await;
    assert!(!hsm.opens(&canary).await.unwrap());
    hsm.check().await.unwrap();

    hsm.set_canary(canary.clone());
    assert!(matches!(hsm.wrap(SECRET, b"").await, Err(HsmError::WrongKey(_))));
    check_until(&hsm, |outcome| matches!(outcome, Err(HsmError::WrongKey(_)))).await;
    assert!(matches!(hsm.health(), Err(HsmError::WrongKey(_))));
    assert!(rig.start().opens(&canary).await.unwrap());
}

#[tokio::test]
async fn handles_to_several_keys_start_and_work_side_by_side() {
    let rig = Rig::new();
    let uris = ["a", "b", "c", "d"].map(Token::uri);
    for uri in &uris {
        rig.start_on(uri).create_or_adopt_keys().await.unwrap();
    }
    let handles = uris.map(|uri| rig.start_on(&uri));
    let round_trips = (0..400).map(async |n: usize| {
        let (hsm, secret) = (&handles[n % handles.len()], n.to_be_bytes());
        let wrapped = hsm.wrap(&secret, b"").await?;
        assert_eq!(*hsm.unwrap(&wrapped, b"").await?, secret);
        Ok::<_, HsmError>(wrapped)
    });
    let records = try_join_all(round_trips).await.unwrap();
    assert_eq!(handles[1].unwrap(&records[0], b"").await, Err(HsmError::RecordRefused));
}

#[tokio::test]
async fn checkpoints_verify_under_one_key_for_the_token() {
    let rig = Rig::new();
    let public = rig.initialised().await.checkpoint_public_key().await.unwrap();
    let next = rig.start_on(&Token::uri("wrap-2"));
    next.create_or_adopt_keys().await.unwrap();
    let signature = next.sign_checkpoint([7; 32]).await.unwrap();
    let key = VerifyingKey::from_public_key_der(&public).unwrap();
    key.verify_prehash(&[7; 32], &Signature::from_slice(&signature).unwrap()).unwrap();
}
