//! An HSM that is slow, hangs, dies or lies, and the worker that is replaced when it does.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::process::{Child, Command};
use std::time::Duration;

use cryptoki_sys::*;
use kesbox_harness::{Call, Fault, FaultyHsm, Run, Token, eventually, eventually_some};
use kesbox_keystore::hsm::{Hsm, HsmError, Worker, Wrapped};
use tokio::task::JoinSet;

use crate::rig::{Rig, SECRET, WORKER, assert_says, check_until};

async fn serving(rig: &Rig) -> (Hsm, Wrapped) {
    let hsm = rig.initialised().await;
    let record = hsm.wrap(SECRET, b"").await.unwrap();
    (hsm, record)
}

async fn assert_outage(hsm: &Hsm, record: &Wrapped) {
    let (unwrapped, wrapped) = (hsm.unwrap(record, b"").await, hsm.wrap(SECRET, b"").await);
    assert!(matches!(unwrapped, Err(HsmError::Unavailable(_))), "{unwrapped:?}");
    assert!(matches!(wrapped, Err(HsmError::Unavailable(_))), "{wrapped:?}");
}

async fn assert_return(hsm: &Hsm, record: &Wrapped) {
    check_until(hsm, Result::is_ok).await;
    assert_eq!(*hsm.unwrap(record, b"").await.unwrap(), SECRET);
}

#[tokio::test]
async fn no_fault_is_blamed_on_a_good_record_and_service_returns_after_each() {
    let (rig, faults) = Rig::faulty();
    let (hsm, record) = serving(&rig).await;
    let codes = [CKR_DEVICE_ERROR, CKR_ENCRYPTED_DATA_INVALID, CKR_DEVICE_MEMORY, 0x8000_0384];
    for fault in [Fault::Crash, Fault::Garbage].into_iter().chain(codes.map(Fault::Code)) {
        faults.fail_only(Call::Decrypt, fault);
        assert_outage(&hsm, &record).await;
        faults.recover();
        assert_return(&hsm, &record).await;
    }
}

#[tokio::test]
async fn garbage_from_the_token_becomes_neither_a_record_nor_a_signature() {
    for mechanism in ["aes-gcm", "rsa-oaep-sha1"] {
        let (rig, faults) = Rig::faulty();
        let rig = rig.with_mechanism(mechanism);
        let (hsm, record) = serving(&rig).await;
        faults.fail_only(Call::Sign, Fault::Garbage);
        assert_says(hsm.sign_checkpoint([1; 32]).await, "invalid signature");
        faults.fail(Fault::Garbage);
        assert_outage(&hsm, &record).await;
        faults.recover();
        assert_return(&hsm, &record).await;
    }
}

#[tokio::test]
async fn a_hung_worker_is_replaced_and_callers_do_not_wait_for_it() {
    let (mut rig, faults) = Rig::faulty();
    let canary = rig.initialised().await.new_canary().await.unwrap();
    rig.settings.timeout = Duration::from_secs(2);
    let hsm = rig.start();
    hsm.set_canary(canary);
    check_until(&hsm, Result::is_ok).await;

    faults.fail(Fault::Hang);
    // The deadline holds even when the caller gives up first.
    let _ = tokio::time::timeout(Duration::from_millis(50), hsm.check()).await;
    eventually("the deadline passes", || {
        hsm.health().is_err_and(|e| e.to_string().contains("within"))
    });
    let decrypts = faults.count(Call::Decrypt);
    assert_says(hsm.check().await, "no answer within");
    assert_eq!(faults.count(Call::Decrypt), decrypts);

    faults.recover();
    check_until(&hsm, Result::is_ok).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_expired_session_fails_no_caller() {
    let (rig, faults) = Rig::faulty();
    let (hsm, record) = serving(&rig).await;
    let (decrypts, logins) = (faults.count(Call::Decrypt), faults.count(Call::Login));
    // The latency keeps the next worker from decrypting before the fault is lifted.
    faults.change(|faults| faults.latency = Duration::from_secs(2));
    faults.fail_only(Call::Decrypt, Fault::Code(CKR_SESSION_HANDLE_INVALID));
    let caller = tokio::spawn(async move { hsm.unwrap(&record, b"").await });
    eventually("the call meets the fault", || faults.count(Call::Decrypt) > decrypts);
    faults.change(|faults| *faults = Default::default());
    assert_eq!(*caller.await.unwrap().unwrap(), SECRET);
    assert_eq!(faults.count(Call::Login), logins + 1);
}

#[tokio::test]
async fn nothing_is_wrapped_by_a_key_that_was_swapped_in_unnoticed() {
    let (rig, faults) = Rig::faulty();
    rig.start_on(&Token::uri("stranger")).create_or_adopt_keys().await.unwrap();
    let (hsm, record) = serving(&rig).await;
    faults.change(|faults| faults.impostor = Some("stranger".into()));
    assert!(matches!(hsm.wrap(SECRET, b"").await, Err(HsmError::WrongKey(_))));
    assert!(matches!(hsm.unwrap(&record, b"").await, Err(HsmError::WrongKey(_))));
    faults.recover();
    assert_return(&hsm, &record).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn calls_reach_the_token_together_and_checks_pass_the_queue() {
    let (rig, faults) = Rig::faulty();
    let (hsm, record) = serving(&rig).await;
    let before = faults.count(Call::Decrypt);
    let waiting = || faults.count(Call::Decrypt) - before;
    faults.fail(Fault::Pause);
    let mut calls = JoinSet::new();
    for _ in 0..100 {
        let (hsm, record) = (hsm.clone(), record.clone());
        calls.spawn(async move { hsm.unwrap(&record, b"").await.map(drop) });
    }
    eventually("every session is busy", || waiting() == rig.settings.sessions);
    calls.spawn(async move { hsm.check().await });
    eventually("the check reaches the token", || waiting() == rig.settings.sessions + 1);
    faults.recover();
    assert!(calls.join_all().await.iter().all(Result::is_ok));
}

#[tokio::test]
async fn a_worker_behind_a_socket_keeps_its_protocol_private_and_ends_with_the_connection() {
    let (mut rig, faults) = Rig::faulty();
    let path = rig.state.path().join("hsm.sock");
    rig.settings.worker = Worker::Socket(path.clone());
    let hsm = rig.start();
    assert_says(hsm.check().await, "no worker at");

    // As systemd does it: the connection is both standard input and standard output.
    let connection = OwnedFd::from(UnixListener::bind(path).unwrap().accept().unwrap().0);
    let mut command = Command::new(WORKER);
    command.arg("--").arg(FaultyHsm::module()).arg(rig.token.pin_file()).arg(rig.state.path());
    command.envs([faults.variable(), ("SOFTHSM2_CONF", &rig.token.conf())]);
    command.stdout(connection.try_clone().unwrap()).stdin(connection);
    faults.fail(Fault::Chatter);
    let mut worker: Child = command.stderr(std::process::Stdio::null()).spawn().unwrap();
    eventually("the worker is up", || hsm.health().is_ok());
    hsm.create_or_adopt_keys().await.unwrap();
    hsm.check().await.unwrap();

    let encrypts = faults.count(Call::Encrypt);
    faults.fail(Fault::Hang);
    let _ = tokio::time::timeout(Duration::from_millis(50), hsm.check()).await;
    eventually("a call hangs", || faults.count(Call::Encrypt) > encrypts);
    drop(hsm);
    assert!(eventually_some("the worker ends", || worker.try_wait().unwrap()).success());
}

#[tokio::test]
async fn a_bad_set_up_says_what_to_mend() {
    let message = Command::new(WORKER).args(["--", "module", "pin", "state"]).fails();
    assert!(message.contains("not a Unix socket"), "{message}");

    let mut rig = Rig::new();
    for (module, reason) in [("libabsent.so", "give its full path"), (WORKER, "cannot load")] {
        rig.use_module(module.into(), "UNUSED", "".as_ref());
        assert_says(rig.start().check().await, reason);
    }
    let rig = Rig::new();
    std::fs::remove_file(rig.token.pin_file()).unwrap();
    assert_says(rig.start().check().await, "hsm.pin cannot be read");
}

#[tokio::test]
async fn a_first_login_that_is_only_slow_is_left_to_finish() {
    let (mut rig, faults) = Rig::faulty();
    rig.settings.timeout = Duration::from_secs(4);
    faults.change(|faults| faults.latency = Duration::from_secs(5));
    let hsm = rig.start().with_start_deadline();
    assert_says(hsm.check().await, "has not answered");
    eventually("it has logged in", || hsm.health().is_ok());
    assert_eq!(faults.count(Call::Login), 1);
}
