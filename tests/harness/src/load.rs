//! Steady traffic in the background, to show that a change disturbs no client.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::{Client, Method, eventually};

const MOST_ROUNDS: usize = 200_000;
const LONGEST: Duration = Duration::from_secs(600);
/// Leaves the CPU to the thing being tested.
const PAUSE: Duration = Duration::from_millis(2);

/// One thread that repeats a round until it is finished, dropped or reaches its bounds.
pub struct Load {
    progress: Arc<Progress>,
    thread: Option<JoinHandle<Vec<String>>>,
}

#[derive(Debug)]
pub struct Tally {
    pub succeeded: usize,
    pub failures: Vec<String>,
}

#[derive(Default)]
struct Progress {
    rounds: AtomicUsize,
    stop: AtomicBool,
}

impl Load {
    /// Generates data keys under `key`, and checks that each decrypts again.
    pub fn round_trips(client: Client, key: &str) -> Self {
        let key = key.to_owned();
        Self::start(move || {
            let made = call(&client, &format!("/v1/key/generate/{key}"), json!({}))?;
            let sealed = json!({"ciphertext": made["ciphertext"]});
            let opened = call(&client, &format!("/v1/key/decrypt/{key}"), sealed)?;
            let same = opened["plaintext"] == made["plaintext"];
            same.then_some(()).ok_or_else(|| "decrypt gave another plaintext".into())
        })
    }

    /// Returns once the first round has run.
    pub fn start(mut round: impl FnMut() -> Result<(), String> + Send + 'static) -> Self {
        let progress = Arc::new(Progress::default());
        let shared = progress.clone();
        let thread = thread::spawn(move || {
            let (started, mut failures) = (Instant::now(), Vec::new());
            while !shared.stop.load(Relaxed) {
                let within_bounds =
                    shared.rounds.load(Relaxed) < MOST_ROUNDS && started.elapsed() < LONGEST;
                assert!(within_bounds, "the load ran out before the test was over");
                failures.extend(round().err());
                shared.rounds.fetch_add(1, Relaxed);
                thread::sleep(PAUSE);
            }
            failures
        });
        let load = Self { progress, thread: Some(thread) };
        load.wait_for_rounds(1);
        load
    }

    /// Waits until `count` more rounds have ended.
    pub fn wait_for_rounds(&self, count: usize) {
        let goal = self.progress.rounds.load(Relaxed) + count;
        eventually("the load makes progress", || self.progress.rounds.load(Relaxed) >= goal);
    }

    /// Stops after a whole round that began after this call.
    pub fn finish(mut self) -> Tally {
        self.wait_for_rounds(2);
        self.progress.stop.store(true, Relaxed);
        let failures = self.thread.take().unwrap().join().expect("the load panicked");
        Tally { succeeded: self.progress.rounds.load(Relaxed) - failures.len(), failures }
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.progress.stop.store(true, Relaxed);
    }
}

impl Tally {
    #[track_caller]
    pub fn assert_no_failures(&self) {
        let (failed, first) = (self.failures.len(), self.failures.first());
        assert_eq!(failed, 0, "{} rounds succeeded; the first failure: {first:?}", self.succeeded);
    }
}

fn call(client: &Client, path: &str, body: Value) -> Result<Value, String> {
    match client.try_send(Method::POST, path, body.to_string()) {
        Ok(reply) if reply.status == 200 => Ok(reply.json()),
        Ok(reply) => Err(format!("{path}: {} {}", reply.status, reply.text.trim_end())),
        Err(error) => Err(format!("{path}: {error:?}")),
    }
}
