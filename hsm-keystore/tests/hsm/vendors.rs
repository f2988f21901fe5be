//! NSS's soft token, and imitations of what other vendors' sources show their libraries to do.

use std::fs;

use kesbox_harness::{Call, Fault, Gcm, NssToken, Token};
use kesbox_keystore::hsm::{HsmError, Mechanism, Worker};

use crate::rig::{Rig, SECRET, assert_says, check_until};

#[tokio::test]
#[ignore = "needs conda-forge"]
async fn nss_wraps_with_rsa_and_takes_the_oid_for_ed25519() {
    let (mut rig, nss, uri) = (Rig::new(), NssToken::create(), NssToken::uri);
    let (module, pin_file) = (NssToken::module(), nss.pin_file());
    rig.settings.worker = Worker::Child { module, pin_file, env: [nss.variable()].into() };

    let aes = rig.start_on(&uri("aes"));
    let capabilities = aes.capabilities().await.unwrap();
    assert_eq!(capabilities.best_mechanism(), "rsa-oaep-sha256".parse().ok(), "{capabilities:#?}");
    // Release 3.118 makes the Ed25519 key, and then refuses to sign with it.
    let is_made = capabilities.ed25519.as_ref().err().is_none_or(|why| why.contains("C_Sign "));
    assert!(capabilities.p256.is_ok() && is_made, "{capabilities:#?}");
    aes.create_or_adopt_keys().await.unwrap();
    assert_says(aes.wrap(SECRET, b"").await, "`kesbox hsm check` shows what it does");

    rig.settings.key = uri("rsa").parse().unwrap();
    let rig = rig.with_mechanism("rsa-oaep-sha256");
    let record = rig.initialised().await.wrap(SECRET, b"name").await.unwrap();
    assert_eq!(*rig.start().unwrap(&record, b"name").await.unwrap(), SECRET);
}

#[tokio::test]
async fn a_key_made_after_the_worker_started_is_found_by_a_library_that_caches_its_list() {
    let (rig, faults) = Rig::faulty();
    faults.change(|faults| faults.lists_no_keys = true);
    let early = rig.start();
    assert_says(early.check().await, "the token has no secret key");
    faults.change(|faults| faults.lists_no_keys = false);
    rig.initialised().await;
    check_until(&early, Result::is_ok).await;
}

#[tokio::test]
async fn googles_code_for_a_bad_tag_is_not_taken_for_an_outage() {
    let (rig, faults) = Rig::faulty();
    let rig = rig.with_mechanism("aes-gcm-google");
    faults.change(|faults| faults.gcm = Gcm::Google);
    let (old, new) = (rig.initialised().await, rig.start_on(&Token::uri("wrap-2")));
    new.create_or_adopt_keys().await.unwrap();
    assert_eq!(new.opens(&old.new_canary().await.unwrap()).await, Ok(false));
    let record = old.wrap(SECRET, b"one").await.unwrap();
    assert_eq!(old.unwrap(&record, b"another").await, Err(HsmError::RecordRefused));
    assert_eq!(old.counters().worker_starts, 1);
}

#[tokio::test]
async fn a_token_that_wants_a_login_on_each_session_gets_one_and_a_wrong_pin_only_once() {
    let (rig, faults) = Rig::faulty();
    faults.change(|faults| faults.login_per_session = true);
    let hsm = rig.initialised().await;
    hsm.wrap(SECRET, b"").await.unwrap();
    let listed = rig.pkcs11_tool("--login --list-objects --type secrkey");
    assert!(listed.contains(&hex::encode("wrap-1")), "its ID is not its label: {listed}");

    fs::write(rig.token.pin_file(), "wrong-pin").unwrap();
    let logins = faults.count(Call::Login);
    for _ in 0..2 {
        assert!(matches!(rig.start().check().await, Err(HsmError::PinRejected(_))));
    }
    assert_eq!(faults.count(Call::Login), logins + 1);
}

#[tokio::test]
async fn keys_that_a_device_can_back_up_are_made_and_adopted_only_when_asked_for() {
    let mut rig = Rig::new().with_mechanism("rsa-oaep-sha1");
    rig.settings.is_exportable = true;
    let hsm = rig.initialised().await;
    assert!(!hsm.create_or_adopt_keys().await.unwrap());
    let listed = rig.pkcs11_tool("--login --list-objects --type privkey");
    assert_eq!(listed.matches("always sensitive, extractable").count(), 3, "{listed}");

    // Not sensitive, so its value can be read.
    rig.pkcs11_tool("--login --keygen --key-type AES:32 --label open --extractable");
    let mut rig = rig.with_mechanism("aes-gcm");
    let open = rig.start_on(&Token::uri("open"));
    assert_says(open.create_or_adopt_keys().await, "can leave the token");
    rig.settings.is_exportable = false;
    let strict = rig.with_mechanism("rsa-oaep-sha1");
    assert_says(strict.start().create_or_adopt_keys().await, "`exportable: true`");
}

#[tokio::test]
async fn a_token_that_cannot_be_described_is_not_called_absent() {
    let (rig, faults) = Rig::faulty();
    faults.change(|faults| faults.odd_clock = true);
    assert_says(rig.start().check().await, "cannot be read");
}

#[tokio::test]
async fn a_module_that_refuses_to_start_points_to_its_own_configuration() {
    const ARGUMENTS_BAD: Fault = Fault::Code(7);
    let (rig, faults) = Rig::faulty();
    faults.fail_only(Call::Initialize, ARGUMENTS_BAD);
    assert_says(rig.start().capabilities().await, "its own configuration and variables");
}

#[test]
fn cloudhsm_is_a_name_for_the_iv_that_the_token_writes_back() {
    assert_eq!("aes-gcm-cloudhsm".parse::<Mechanism>(), "aes-gcm-token-iv".parse());
}
