//! Logging a change before it is made, and its outcome after.

use std::fmt::Display;
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use jiff::Timestamp;
use serde::Serialize;
use serde_json::{Map, Value};
use tokio::sync::oneshot;

use super::appender::Appender;
use crate::change::{Change, Subject};
use crate::format::Chain;
use crate::format::batch::Kind;
use crate::format::event::Lines;
use crate::format::folder::Folder;
use crate::format::tail::start_log_if_absent;
use kesbox_base::files::MIB;

pub(crate) const SEGMENT_SIZE: u64 = 4 * MIB;
/// Records that arrive during one write share the next, up to about this many bytes.
const BATCH_SIZE: usize = 1 << 20;
const QUEUE_LIMIT: usize = 16_384;
const RETRY: Duration = Duration::from_millis(200);
const ERROR_LIMIT: usize = 1024;

/// The chain of changes. Any number of processes may hold it open beside a running server.
#[derive(Clone)]
pub struct ChangeLog {
    queue: mpsc::SyncSender<Job>,
    /// Each job holds a weak reference, by which they are counted.
    jobs: Arc<()>,
    pub(crate) appender: Arc<Appender>,
}

impl ChangeLog {
    /// Opens the log in a node's state folder, or starts one.
    pub fn open(state: &Path) -> Result<Self> {
        let folder = Folder::of_state(state);
        start_log_if_absent(&folder)?;
        let appender = Arc::new(Appender::open(&folder, Chain::Changes)?);
        let (queue, jobs) = mpsc::sync_channel(QUEUE_LIMIT);
        let for_thread = appender.clone();
        std::thread::Builder::new()
            .name("audit-changes".into())
            .spawn(move || write_jobs(&for_thread, &jobs))?;
        Ok(Self { queue, jobs: Arc::default(), appender })
    }

    /// Logs `change`, runs `work`, and logs how it went. If the outer result is an error, the log
    /// could not be written and `work` has not been run.
    pub async fn apply<T, E: Display>(
        &self,
        change: Change,
        work: impl Future<Output = Result<T, E>>,
    ) -> Result<Result<T, E>> {
        let pending = self.begin(change).await?;
        let result = work.await;
        pending.finish(&result).await;
        Ok(result)
    }

    /// Returns once the record of `change` is on the disk. Only then may the change be made.
    pub async fn begin(&self, change: Change) -> Result<PendingChange> {
        #[derive(Serialize)]
        struct Intent<'a> {
            #[serde(flatten)]
            subject: &'a Subject,
            uid: u32,
            details: &'a Map<String, Value>,
        }
        let Change { subject, details } = change;
        let uid = nix::unistd::getuid().as_raw();
        let written =
            self.submit("change", &Intent { subject: &subject, uid, details: &details })?;
        // Made before waiting, so that a caller who gives up leaves an outcome too.
        let mut pending = PendingChange {
            log: self.clone(),
            subject,
            if_dropped: Some(Outcome::Failed { error: "given up before it began".into() }),
        };
        let result = written.await.map_err(|_| "its writer has stopped".to_owned()).flatten();
        pending.if_dropped = result.is_ok().then_some(Outcome::Interrupted { found: None });
        result.map_err(|error| anyhow!(error).context("cannot write the audit log"))?;
        Ok(pending)
    }

    /// Whether no record is waiting for the disk.
    pub fn is_idle(&self) -> bool {
        Arc::weak_count(&self.jobs) == 0
    }

    /// The chain's bytes on disk.
    pub fn size(&self) -> u64 {
        self.appender.folder.size(Chain::Changes)
    }

    pub(crate) fn folder(&self) -> &Path {
        self.appender.folder.path()
    }

    /// Logs what a change from an earlier run has left in the store.
    pub(crate) async fn interrupted(&self, subject: &Subject, found: Value) -> Result<()> {
        let outcome = Outcome::Interrupted { found: Some(found) };
        // Like any outcome, it is written again until that succeeds.
        let _ = self.submit("outcome", &Ending { subject, outcome })?.await;
        Ok(())
    }

    fn submit(&self, event: &str, body: &impl Serialize) -> Result<Written> {
        let (reply, written) = oneshot::channel();
        let line = Lines::of(Timestamp::now(), event, body)?;
        let job = Job {
            line,
            is_outcome: event == "outcome",
            reply,
            _counted: Arc::downgrade(&self.jobs),
        };
        self.queue.try_send(job).ok().context("too many changes are waiting for the audit log")?;
        Ok(written)
    }
}

/// A change that has been logged and may now be made. Dropping it logs that it was interrupted.
#[must_use]
pub struct PendingChange {
    log: ChangeLog,
    subject: Subject,
    if_dropped: Option<Outcome>,
}

impl PendingChange {
    /// Logs the outcome and waits for the disk. The change stands even if that fails, so a
    /// failure is not the caller's: the write is tried again for as long as the process lives.
    pub fn finish<T, E: Display>(
        mut self,
        result: &Result<T, E>,
    ) -> impl Future<Output = ()> + Send + use<T, E> {
        let outcome = result.as_ref().err().map_or(Outcome::Done, |error| {
            let mut error = format!("{error:#}");
            error.truncate(error.floor_char_boundary(ERROR_LIMIT));
            Outcome::Failed { error }
        });
        self.if_dropped = None;
        let written = self.submit(outcome);
        async move {
            if let Some(written) = written {
                let _ = written.await;
            }
        }
    }

    fn submit(&self, outcome: Outcome) -> Option<Written> {
        self.log
            .submit("outcome", &Ending { subject: &self.subject, outcome })
            .inspect_err(|error| tracing::error!("the outcome of a change is lost: {error:#}"))
            .ok()
    }
}

impl Drop for PendingChange {
    fn drop(&mut self) {
        if let Some(outcome) = self.if_dropped.take() {
            self.submit(outcome);
        }
    }
}

#[derive(Serialize)]
struct Ending<'a> {
    #[serde(flatten)]
    subject: &'a Subject,
    #[serde(flatten)]
    outcome: Outcome,
}

#[derive(Serialize)]
#[serde(tag = "outcome", rename_all = "lowercase")]
enum Outcome {
    Done,
    Failed {
        error: String,
    },
    Interrupted {
        #[serde(skip_serializing_if = "Option::is_none")]
        found: Option<Value>,
    },
}

type Written = oneshot::Receiver<Result<(), String>>;

struct Job {
    line: Lines,
    is_outcome: bool,
    reply: oneshot::Sender<Result<(), String>>,
    _counted: Weak<()>,
}

/// Runs until every handle is gone.
fn write_jobs(appender: &Appender, queue: &mpsc::Receiver<Job>) {
    // No change begins while writes fail, so these are at most the ones that were in flight.
    let mut owed = Lines::default();
    loop {
        let patience = if owed.text.is_empty() { Duration::MAX } else { RETRY };
        let first = match queue.recv_timeout(patience) {
            Err(RecvTimeoutError::Disconnected) => return,
            first => first.ok(),
        };
        let mut batch = owed.clone();
        let mut jobs = Vec::new();
        for job in first.into_iter().chain(queue.try_iter()) {
            batch.append(&job.line);
            jobs.push(job);
            if batch.text.len() >= BATCH_SIZE {
                break;
            }
        }
        let result =
            batch.compress().and_then(|it| appender.append(Kind::Records, &it, SEGMENT_SIZE));
        let result = result.map(drop).map_err(|error| format!("{error:#}"));
        if result.is_ok() {
            owed = Lines::default();
        }
        for job in jobs {
            if let (Err(error), true) = (&result, job.is_outcome) {
                tracing::error!("the outcome of a change is not in the audit log yet: {error}");
                owed.append(&job.line);
            }
            let _ = job.reply.send(result.clone());
        }
    }
}
