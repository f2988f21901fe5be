//! The vendors' IV conventions, RSA-OAEP, and the trial that chooses among them.

use aes_gcm::aead::{Aead, KeyInit, Payload};
use aes_gcm::{Aes256Gcm, Nonce};
use aws_lc_rs::rsa::{OAEP_SHA1_MGF1SHA1, OaepPublicEncryptingKey, PublicEncryptingKey};
use kesbox_harness::Gcm;
use kesbox_keystore::hsm::{HsmError, Wrapped};
use sha2::{Digest, Sha256};

use crate::rig::{Rig, SECRET, assert_says};

const TOKEN_MADE_IVS: [(Gcm, &str); 3] = [
    (Gcm::WrittenBack, "aes-gcm-token-iv"),
    (Gcm::Appended, "aes-gcm-appended-iv"),
    (Gcm::Google, "aes-gcm-google"),
];

#[tokio::test]
async fn a_record_made_under_any_iv_convention_opens_under_every_other() {
    let (mut rig, faults) = Rig::faulty();
    let mut records = vec![rig.initialised().await.wrap(SECRET, b"").await.unwrap()];
    for (gcm, mechanism) in TOKEN_MADE_IVS.into_iter().chain([(Gcm::SoftHsm, "aes-gcm")]) {
        faults.change(|faults| faults.gcm = gcm);
        rig = rig.with_mechanism(mechanism);
        let hsm = rig.start();
        records.push(hsm.wrap(SECRET, b"").await.unwrap());
        for record in &records {
            assert_eq!(*hsm.unwrap(record, b"").await.unwrap(), SECRET, "{mechanism}");
        }
    }
}

#[tokio::test]
async fn a_token_that_makes_no_iv_is_caught_under_the_wrong_setting() {
    let mut rig = Rig::new();
    rig.initialised().await;
    for (mechanism, reason) in [
        ("aes-gcm-token-iv", "left the IV zero"),
        ("aes-gcm-appended-iv", "did not put the IV"),
        ("aes-gcm-google", "CKR_MECHANISM_INVALID"),
    ] {
        rig = rig.with_mechanism(mechanism);
        assert_says(rig.start().wrap(SECRET, b"").await, reason);
    }
}

#[tokio::test]
async fn a_token_that_repeats_its_iv_gets_no_record_out_even_after_a_restart() {
    for (gcm, mechanism) in TOKEN_MADE_IVS {
        let (rig, faults) = Rig::faulty();
        let rig = rig.with_mechanism(mechanism);
        faults.change(|faults| faults.gcm = gcm);
        let earlier = rig.initialised().await.wrap(SECRET, b"").await.unwrap();
        faults.change(|faults| faults.repeat_iv = true);
        let hsm = rig.start();
        assert_says(hsm.wrap(SECRET, b"").await, "repeated a GCM IV");
        assert_says(hsm.wrap(SECRET, b"").await, "repeated a GCM IV");
        assert_eq!(*hsm.unwrap(&earlier, b"").await.unwrap(), SECRET);
    }
}

/// Spells out the first format, which every later release must open.
fn plaintext_and_associated_data(secret: &[u8]) -> (Vec<u8>, Vec<u8>) {
    let aad = [b"kesbox wrapped record\0\x01", &Sha256::digest(b"name")[..], b"wrap-1"].concat();
    let aad = Sha256::digest(aad).to_vec();
    let checksum = Sha256::digest([&aad, secret].concat());
    ([secret, &checksum[..16]].concat(), aad)
}

#[tokio::test]
async fn a_gcm_record_of_the_first_format_opens() {
    let rig = Rig::new();
    let file = rig.state.path().join("aes.key").display().to_string();
    std::fs::write(&file, [1; 32]).unwrap();
    rig.pkcs11_tool(&format!("--write-object {file} --type secrkey --key-type AES:32 -a wrap-1"));
    let (msg, aad) = plaintext_and_associated_data(b"secret");
    let cipher = Aes256Gcm::new(&[1; 32].into());
    let ciphertext = cipher.encrypt(&[2; 12].into(), Payload { msg: &msg, aad: &aad }).unwrap();
    let record = [&b"\x01\x06wrap-1\x00\x0c"[..], &[2; 12], &[16, 38], &ciphertext].concat();
    let secret = rig.start().unwrap(&Wrapped::from_bytes(record), b"name").await.unwrap();
    assert_eq!(*secret, b"secret");
}

/// Format, key label, body variant, hash, encrypted key, ciphertext and signature.
type OaepRecord = (u8, Vec<u8>, u8, u8, Vec<u8>, Vec<u8>, Vec<u8>);

#[tokio::test]
async fn a_record_forged_with_the_public_key_is_refused() {
    let rig = Rig::new().with_mechanism("rsa-oaep-sha1");
    let hsm = rig.initialised().await;
    let genuine = hsm.wrap(SECRET, b"name").await.unwrap();
    let genuine: OaepRecord = postcard::from_bytes(genuine.as_bytes()).unwrap();

    // The forger knows the format, the public key, and the secret that they want planted.
    let file = rig.state.path().join("exchange").display().to_string();
    rig.pkcs11_tool(&format!("--read-object --type pubkey --label wrap-1 --output-file {file}"));
    let public = PublicEncryptingKey::from_der(&std::fs::read(&file).unwrap()).unwrap();
    let public = OaepPublicEncryptingKey::new(public).unwrap();
    let mut encrypted_key = vec![0; public.ciphertext_size()];
    public.encrypt(&OAEP_SHA1_MGF1SHA1, &[1; 32], &mut encrypted_key, None).unwrap();
    let (msg, aad) = plaintext_and_associated_data(b"planted");
    let payload = Payload { msg: &msg, aad: &aad };
    let ciphertext = Aes256Gcm::new(&[1; 32].into()).encrypt(&Nonce::default(), payload).unwrap();
    let signed = ("kesbox oaep record", &aad[..], genuine.3, &encrypted_key, &ciphertext);
    let digest: [u8; 32] = Sha256::digest(postcard::to_stdvec(&signed).unwrap()).into();
    let forge = |signature: &[u8]| {
        let record =
            (1u8, &genuine.1, genuine.2, genuine.3, &encrypted_key, &ciphertext, signature);
        Wrapped::from_bytes(postcard::to_stdvec(&record).unwrap())
    };

    let by_checkpoint_key = hsm.sign_checkpoint(digest).await.unwrap();
    for signature in [&[][..], &genuine.6, &by_checkpoint_key] {
        assert_eq!(hsm.unwrap(&forge(signature), b"name").await, Err(HsmError::RecordRefused));
    }

    // The signature is all that the forgery lacked: with the token's own, it opens.
    std::fs::write(&file, digest).unwrap();
    let listing = rig.pkcs11_tool("--list-objects --type privkey");
    let id = listing.split_once("wrap-1-auth").unwrap().1.split_whitespace().nth(1).unwrap();
    rig.pkcs11_tool(&format!("--sign --mechanism ECDSA --id {id} -i {file} -o {file}.sig"));
    let signature = std::fs::read(format!("{file}.sig")).unwrap();
    let signature = p256::ecdsa::Signature::from_slice(&signature).unwrap().normalize_s();
    assert_eq!(*hsm.unwrap(&forge(&signature.to_bytes()), b"name").await.unwrap(), b"planted");
}

#[tokio::test]
async fn a_substituted_public_half_of_the_authenticating_key_is_noticed() {
    let rig = Rig::new().with_mechanism("rsa-oaep-sha1");
    let record = rig.initialised().await.wrap(SECRET, b"").await.unwrap();
    let file = rig.state.path().join("public.der").display().to_string();
    rig.pkcs11_tool(&format!("--read-object --type pubkey --label kesbox-audit -o {file}"));
    rig.pkcs11_tool("--delete-object --type pubkey --label wrap-1-auth");
    rig.pkcs11_tool(&format!("--write-object {file} --type pubkey --label wrap-1-auth"));
    assert_says(rig.start().unwrap(&record, b"").await, "made an invalid signature");
}

#[tokio::test]
async fn the_trial_finds_what_each_kind_of_token_does_and_leaves_no_key() {
    let (rig, faults) = Rig::faulty();
    faults.change(|faults| faults.small_rsa = true);
    let plain = [(Gcm::SoftHsm, "aes-gcm"), (Gcm::Absent, "rsa-oaep-sha1")];
    for (gcm, best) in TOKEN_MADE_IVS.into_iter().chain(plain) {
        faults.change(|faults| faults.gcm = gcm);
        let capabilities = rig.start().capabilities().await.unwrap();
        let working = capabilities.mechanisms.iter().filter(|(_, outcome)| outcome.is_ok());
        let mut working: Vec<_> = working.map(|(mechanism, _)| mechanism.to_string()).collect();
        working.retain(|name| name == best || name != "rsa-oaep-sha1");
        assert_eq!(working, [best], "{capabilities:?}");
        assert!(
            capabilities.p256.is_ok()
                && capabilities.ed25519.is_ok()
                && capabilities.configured_key.is_none()
        );
    }
    assert!(!rig.pkcs11_tool("--list-objects").contains("Object"));
}
