//! Restarts never spend a token's PIN attempts, and never bar the right PIN for good.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use cryptoki_sys::{CKF_USER_PIN_COUNT_LOW, CKF_USER_PIN_FINAL_TRY, CKF_USER_PIN_LOCKED};
use kesbox_harness::{Call, Fault, Token, eventually};
use kesbox_keystore::hsm::HsmError;

use crate::rig::{Rig, assert_says, check_until};

fn record_file(rig: &Rig) -> PathBuf {
    state_file(rig, "/logins-")
}

fn state_file(rig: &Rig, kind: &str) -> PathBuf {
    let files =
        fs::read_dir(rig.state.path().join("hsm")).unwrap().map(|file| file.unwrap().path());
    files.into_iter().find(|path| path.to_str().unwrap().contains(kind)).unwrap()
}

#[tokio::test]
async fn each_rejected_pin_is_tried_once_and_the_corrected_one_works_by_itself() {
    let (rig, faults) = Rig::faulty();
    for pin in ["wrong-1", "wrong-1", "wrong-2", "wrong-1", "\u{feff}wrong-2\r\n"] {
        // A new file every time, as systemd makes of a credential.
        fs::remove_file(rig.token.pin_file()).unwrap();
        fs::write(rig.token.pin_file(), pin).unwrap();
        let together = [rig.start(), rig.start()];
        for hsm in &together {
            assert!(matches!(hsm.check().await, Err(HsmError::PinRejected(_))));
        }
    }
    let hsm = rig.start();
    eventually("it has retried", || hsm.counters().worker_starts > 2);
    assert_eq!(faults.count(Call::Login), 2);

    fs::write(rig.token.pin_file(), format!("\u{feff}{}\r\n", Token::PIN)).unwrap();
    eventually("it logs in", || hsm.health().is_ok());
}

#[tokio::test]
async fn the_record_keeps_one_byte_of_a_rejected_pin_and_nothing_of_the_right_one() {
    let rig = Rig::new();
    // The format and a random salt take the first 33 bytes.
    let content = || fs::read(record_file(&rig)).unwrap();
    rig.initialised().await;
    assert!(content()[33..].iter().all(|&byte| byte == 0));

    fs::write(rig.token.pin_file(), "wrong").unwrap();
    assert_says(rig.start().check().await, "CKR_PIN_INCORRECT");
    // Then the marks, the unanswered logins, the flag for an unknown verdict and the time.
    let content = content();
    let ((marks, ..), rest): ((Vec<u8>, u8, bool, u64), _) =
        postcard::take_from_bytes(&content[33..]).unwrap();
    assert_eq!(marks.len(), 1);
    assert!(rest.iter().all(|&byte| byte == 0));
}

#[tokio::test]
async fn crashes_during_login_slow_the_attempts_down_but_do_not_bar_the_right_pin() {
    let (rig, faults) = Rig::faulty();
    rig.initialised().await;
    faults.fail_only(Call::Login, Fault::Crash);
    let hsm = rig.start();
    check_until(&hsm, |outcome| matches!(outcome, Err(HsmError::PinRejected(_)))).await;
    faults.recover();
    assert!(faults.count(Call::Login) >= 3);
    check_until(&hsm, Result::is_ok).await;
}

#[tokio::test]
async fn unanswered_logins_leave_no_pause_while_the_pin_is_one_that_has_worked() {
    let (rig, faults) = Rig::faulty();
    let hsm = rig.initialised().await;
    faults.fail(Fault::Crash);
    assert!(hsm.check().await.is_err());
    faults.fail_only(Call::Login, Fault::Crash);
    eventually("logins go on", || {
        assert!(!matches!(hsm.health(), Err(HsmError::PinRejected(_))));
        faults.count(Call::Login) > 4
    });

    fs::write(rig.token.pin_file(), "another").unwrap();
    check_until(&hsm, |outcome| matches!(outcome, Err(HsmError::PinRejected(_)))).await;
    fs::write(rig.token.pin_file(), Token::PIN).unwrap();
    faults.recover();
    check_until(&hsm, Result::is_ok).await;
}

#[tokio::test]
async fn an_unanswered_login_is_not_repeated_when_the_token_counts_a_wrong_pin() {
    let (rig, faults) = Rig::faulty();
    faults.change(|faults| faults.token_flags = CKF_USER_PIN_COUNT_LOW);
    faults.fail_only(Call::Login, Fault::Crash);
    for _ in 0..3 {
        let waits = |outcome: &Result<(), HsmError>| {
            outcome.as_ref().is_err_and(|error| error.to_string().contains("waits 600 s"))
        };
        check_until(&rig.start(), waits).await;
    }
    assert_eq!(faults.count(Call::Login), 1);
}

#[tokio::test]
async fn the_last_attempt_is_left_to_a_person() {
    let (rig, faults) = Rig::faulty();
    for (flag, reason) in [(CKF_USER_PIN_FINAL_TRY, "one attempt"), (CKF_USER_PIN_LOCKED, "locked")]
    {
        faults.change(|faults| faults.token_flags = flag);
        assert_says(rig.start().check().await, reason);
    }
    assert_eq!(faults.count(Call::Login), 0);
}

#[tokio::test]
async fn a_worker_that_waits_for_its_turn_learns_that_only_the_last_attempt_is_left() {
    let (rig, faults) = Rig::faulty();
    rig.initialised().await;
    // This lets the next worker find the token, but not log in.
    let turn = fs::File::open(state_file(&rig, "/lock-")).unwrap();
    turn.lock_shared().unwrap();
    let (hsm, inode) = (rig.start(), format!(":{} ", turn.metadata().unwrap().ino()));
    eventually("the worker waits", || {
        let locks = fs::read_to_string("/proc/locks").unwrap();
        locks.lines().any(|lock| lock.contains("->") && lock.contains(&inode))
    });

    faults.change(|faults| faults.token_flags = CKF_USER_PIN_FINAL_TRY);
    turn.unlock().unwrap();
    assert_says(hsm.check().await, "one attempt");
    assert_eq!(faults.count(Call::Login), 1);
}

#[tokio::test]
async fn a_damaged_record_stops_logins_until_it_is_deleted() {
    let (rig, faults) = Rig::faulty();
    rig.initialised().await;
    fs::write(record_file(&rig), [1, 0, 0, 0, 0]).unwrap();
    let hsm = rig.start();
    assert_says(hsm.check().await, "is damaged");
    assert_eq!(faults.count(Call::Login), 1);
    fs::remove_file(record_file(&rig)).unwrap();
    check_until(&hsm, Result::is_ok).await;
}
