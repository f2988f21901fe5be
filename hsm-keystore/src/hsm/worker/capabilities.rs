//! Tries each mechanism for real. Wrong IV conventions are among them, so it uses scratch keys.

use std::thread;
use std::time::{Duration, Instant};

use cryptoki::session::Session;

use crate::hsm::device::{Algorithm, CHECKPOINT_LABEL, KeyName, SigningKey, Token, WrappingKey};
use crate::hsm::error::Fault;
use crate::hsm::iv_history::IvHistory;
use crate::hsm::record::{Binding, Record};
use crate::hsm::{Canary, Capabilities, Mechanism, Outcome, Wrapped};

const ROUNDS: usize = 5;
const BURST: usize = 8;

pub fn run(
    token: &Token,
    configured: &KeyName,
    mechanism: Mechanism,
) -> Result<Capabilities, Fault> {
    let run = hex::encode(crate::crypto::random::<4>());
    let labels = ["aes", "rsa", "p256", "ed25519"].map(|kind| format!("kesbox-check-{run}-{kind}"));
    let [aes, rsa, p256, ed25519] = labels.clone().map(KeyName::labelled);

    let configured_key = token
        .with_session(|session| configured.is_taken(session))?
        .then(|| attempt(token, |session| Ok(try_wrapping(session, configured, mechanism)?.1)));
    let mechanisms = Mechanism::ALL.map(|mechanism| {
        let name = if matches!(mechanism, Mechanism::AesGcm(_)) { &aes } else { &rsa };
        let outcome = attempt(token, |session| {
            WrappingKey::create_or_adopt(session, name, mechanism)?;
            try_wrapping(session, name, mechanism)
        });
        (mechanism, outcome)
    });
    // Some devices create keys only with the vendor's tool.
    let checkpoint_key = KeyName::labelled(CHECKPOINT_LABEL);
    let exists = token.with_session(|session| checkpoint_key.is_taken(session))?;
    let p256 = try_signing(token, if exists { &checkpoint_key } else { &p256 }, Algorithm::P256);
    let parallelism = p256.as_ref().map_or(1, |(time, key)| parallelism(token, key, *time));
    let ed25519 = try_signing(token, &ed25519, Algorithm::Ed25519);
    let leftovers = (labels.into_iter())
        .filter(|label| token.with_session(|session| WrappingKey::destroy(session, label)).is_err())
        .collect();
    Ok(Capabilities {
        token: token.attributes().iter().map(|(name, v)| ((*name).into(), v.clone())).collect(),
        max_sessions: token.max_sessions(),
        mechanisms: mechanisms.into(),
        p256: p256.map(|(time, _)| time),
        ed25519: ed25519.map(|(time, _)| time),
        parallelism,
        configured_key,
        leftovers,
    })
}

/// Keeps the facts of a failure, without the advice to run this very check.
fn attempt<T>(token: &Token, work: impl FnOnce(&Session) -> Result<T, Fault>) -> Outcome<T> {
    token.with_session(work).map_err(|fault| {
        let (Fault::Broken(why)
        | Fault::Ambiguous(why)
        | Fault::Exhausted(why)
        | Fault::Pin(why)
        | Fault::NoKey(why)
        | Fault::Misconfigured(why)) = fault;
        why.split("; `kesbox hsm check`").next().unwrap_or_default().to_owned()
    })
}

fn try_wrapping(
    session: &Session,
    name: &KeyName,
    mechanism: Mechanism,
) -> Result<(Duration, Duration), Fault> {
    let key = WrappingKey::find(session, name, mechanism)?;
    key.ensure_safe(session, name)?;
    let binding = Binding::of(b"kesbox hsm check");
    let (wrap_time, records) = median(|| key.wrap(session, Canary::ANSWER, binding))?;
    let (unwrap_time, _) = median(|| key.unwrap(session, &records[0], binding))?;

    let mut ivs = IvHistory::default();
    let mut decoded = records.iter().filter_map(Record::decode);
    if !decoded.all(|record| record.iv().is_none_or(|iv| ivs.insert(iv))) {
        return Err(Fault::Misconfigured("the token repeated an IV".into()));
    }
    // The last byte belongs to the tag or the signature, which some tokens might not check.
    let mut altered = records[0].as_bytes().to_vec();
    *altered.last_mut().expect("a record is not empty") ^= 1;
    if key.unwrap(session, &Wrapped::from_bytes(altered), binding).is_ok() {
        return Err(Fault::Misconfigured("the token opened an altered record".into()));
    }
    Ok((wrap_time, unwrap_time))
}

fn try_signing(
    token: &Token,
    name: &KeyName,
    algorithm: Algorithm,
) -> Outcome<(Duration, SigningKey)> {
    attempt(token, |session| {
        let key = SigningKey::create_or_adopt(session, name, algorithm)?;
        Ok((median(|| key.sign(session, &crate::crypto::random()))?.0, key))
    })
}

/// Compares a burst of signatures with the time that one takes `alone`.
fn parallelism(token: &Token, key: &SigningKey, alone: Duration) -> u32 {
    let began = Instant::now();
    let sign = || token.with_session(|session| key.sign(session, &crate::crypto::random())).is_ok();
    let signed = thread::scope(|scope| {
        let calls = [(); BURST].map(|()| scope.spawn(sign));
        calls.into_iter().filter_map(|call| call.join().ok()).map(u32::from).sum::<u32>()
    });
    ((alone * signed).div_duration_f64(began.elapsed()).round() as u32).clamp(1, BURST as u32)
}

fn median<T>(operation: impl Fn() -> Result<T, Fault>) -> Result<(Duration, Vec<T>), Fault> {
    let (mut times, mut results) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        let began = Instant::now();
        results.push(operation()?);
        times.push(began.elapsed());
    }
    times.sort();
    Ok((times[ROUNDS / 2], results))
}
