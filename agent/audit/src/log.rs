//! The server's handle on its audit log.

use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use futures_util::Stream;
use jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use crate::format::Chain;
use crate::format::folder::Folder;
use crate::syslog::{Shipper, SyslogSettings, SyslogStatus, Tls};
use crate::tidy::thread::Tidier;
use crate::write::chains::{Chains, claim};
use crate::write::change_log::ChangeLog;
use crate::write::checkpointer::{CheckpointSigner, Checkpointer};
use crate::write::flusher::{Flusher, TICK};
use crate::write::recorder::{Intake, REQUEST_CHAINS, Recorder};
use crate::write::retention::SMALLEST_BUDGET;
use kesbox_base::files::MIB;

/// Well within the stretch of unsigned records that `verify` accepts.
const LONGEST_CHECKPOINT_INTERVAL: Duration = Duration::from_mins(5);
/// How long shutdown waits for the disk, then for packing and pruning, and then for the HSM.
const LAST_FLUSH_TIMEOUT: Duration = Duration::from_secs(10);
const LAST_TIDYING_TIMEOUT: Duration = Duration::from_secs(3);
const LAST_CHECKPOINT_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AuditSettings {
    /// The bytes that request records and checkpoints may take on disk.
    pub budget: u64,
    pub checkpoint_interval: Duration,
    /// What queries and syslog messages call this node.
    pub host: String,
    pub syslog: Option<SyslogSettings>,
}

impl AuditSettings {
    pub fn checked(self) -> Result<Self> {
        ensure!(self.budget >= SMALLEST_BUDGET, "audit.budget must be 1MiB or more");
        ensure!(
            self.checkpoint_interval <= LONGEST_CHECKPOINT_INTERVAL,
            "audit.checkpoint must be 5m or less"
        );
        ensure!(
            (1..=255).contains(&self.host.len()) && self.host.bytes().all(|b| b.is_ascii_graphic()),
            "audit.node must be 1 to 255 ASCII characters, with no space"
        );
        Ok(self)
    }
}

impl Default for AuditSettings {
    fn default() -> Self {
        let name = nix::sys::utsname::uname().ok();
        let mut host =
            name.map_or("".into(), |name| name.nodename().to_string_lossy().into_owned());
        host.retain(|c| c.is_ascii_graphic());
        let host = if host.is_empty() { "localhost".into() } else { host };
        Self {
            budget: 1024 * MIB,
            checkpoint_interval: Duration::from_secs(10),
            host,
            syslog: None,
        }
    }
}

/// For status and metrics. Counters start at zero with the process.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct AuditStatus {
    /// Why the log cannot be written, while the node refuses requests for that reason.
    pub fault: Option<String>,
    /// Requests with a line of their own, and those that became counts.
    pub recorded: u64,
    pub counted: u64,
    /// What counts against the budget, which the chain of changes does not.
    pub used_bytes: u64,
    #[serde(default)]
    pub changes_bytes: u64,
    /// The budget in force: less than the configured one on a small disk.
    pub budget_bytes: u64,
    pub pruned_bytes: u64,
    /// Why the log is not being brought back within its budget.
    #[serde(default)]
    pub pruning_fault: Option<String>,
    /// From when on the log has every request of known identities in full.
    pub oldest_request: Option<Timestamp>,
    pub last_checkpoint: Option<Timestamp>,
    /// Why the latest attempt at a checkpoint failed.
    pub checkpoint_fault: Option<String>,
    pub subscribers: usize,
    pub lines_streamed: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub syslog: Option<SyslogStatus>,
}

#[derive(Clone)]
pub struct AuditLog(Arc<Inner>);

struct Inner {
    intake: Arc<Intake>,
    chains: Arc<Chains>,
    changes: ChangeLog,
    tidier: Arc<Tidier>,
    settings: AuditSettings,
    shipper: OnceLock<Shipper>,
    signing: Arc<Mutex<Signing>>,
    ticker: JoinHandle<()>,
    closing: Mutex<Option<JoinHandle<Result<()>>>>,
}

#[derive(Clone, Default)]
struct Signing {
    last: Option<Timestamp>,
    fault: Option<String>,
}

impl AuditLog {
    /// Opens or starts the log, and claims the state folder for this server. Call it within the
    /// runtime that is to run its timers.
    pub fn open(
        state: &Path,
        settings: AuditSettings,
        signer: impl CheckpointSigner,
    ) -> Result<Self> {
        let claim = claim(state)?;
        let changes = ChangeLog::open(state)?;
        let chains = Arc::new(Chains::open(state, &changes, settings.budget, claim)?);
        let intake = Arc::new(Intake::default());

        let flusher = Flusher::start(intake.clone(), chains.clone())?;
        let tidier = Arc::new(Tidier::new(chains.clone()));
        let flushed = keep_writing(flusher, tidier.clone())?;

        let signing = Arc::<Mutex<Signing>>::default();
        let checkpointer = Checkpointer::new(signer, chains.clone(), settings.host.clone());
        let interval = settings.checkpoint_interval;
        let closing = tokio::spawn(keep_signing(checkpointer, interval, signing.clone(), flushed));
        let ticker = tokio::spawn(keep_ticking(intake.clone()));
        let closing = Mutex::new(Some(closing));
        let shipper = OnceLock::new();
        let inner =
            Inner { intake, chains, changes, tidier, settings, shipper, signing, ticker, closing };
        Ok(Self(Arc::new(inner)))
    }

    /// Whether a server has ever run on this state folder.
    pub fn has_served(state: &Path) -> Result<bool> {
        let folder = Folder::of_state(state);
        Ok(folder.path().try_exists()? && !folder.segments(Chain::Requests)?.is_empty())
    }

    /// Lets the log use format 2. Call it once the node can no longer go back to the first release,
    /// which would take packs and carried lines for damage.
    pub fn upgrade(&self) {
        REQUEST_CHAINS.into_iter().for_each(|chain| self.0.chains.bounded(chain).upgrade());
        // A later start may have to prune before its store has answered.
        let path = self.0.changes.appender.folder.upgraded_path();
        if let Err(error) = std::fs::write(&path, "") {
            tracing::warn!("cannot write {}: {error}", path.display());
        }
    }

    /// Starts sending the log to the receiver in the settings, if they name one.
    pub fn ship(&self, tls: Tls) -> Result<()> {
        let AuditSettings { host, syslog: Some(syslog), .. } = &self.0.settings else {
            return Ok(());
        };
        let shipper = Shipper::start(self.0.changes.folder(), host, syslog, tls)?;
        self.0.shipper.set(shipper).ok().context("the log is being sent already")
    }

    pub fn recorder(&self) -> Recorder {
        self.0.intake.recorder()
    }

    pub fn changes(&self) -> &ChangeLog {
        &self.0.changes
    }

    /// While this is false the server must refuse requests, with status 503.
    pub fn is_writable(&self) -> bool {
        self.0.intake.backlog.is_writable()
    }

    /// Requests from now on as KES's lines, or `None` if there are too many subscribers.
    pub fn subscribe(&self) -> Option<impl Stream<Item = Bytes> + Send + use<>> {
        self.0.intake.subscribers.subscribe()
    }

    /// The bytes that the pruned chains may still grow by.
    pub fn unused_budget(&self) -> u64 {
        let usage = self.0.chains.total_usage();
        usage.limit.saturating_sub(usage.bytes)
    }

    pub fn status(&self) -> AuditStatus {
        let Inner { intake, chains, signing, .. } = &*self.0;
        let usage = chains.total_usage();
        let signing = signing.lock().clone();
        AuditStatus {
            fault: intake.backlog.fault(),
            recorded: intake.recorded.load(Relaxed),
            counted: intake.counted.load(Relaxed),
            used_bytes: usage.bytes,
            changes_bytes: self.0.changes.size(),
            budget_bytes: usage.limit,
            pruned_bytes: usage.pruned_bytes,
            pruning_fault: self.0.tidier.fault(),
            syslog: self.0.shipper.get().map(Shipper::status),
            oldest_request: usage.oldest,
            last_checkpoint: signing.last,
            checkpoint_fault: signing.fault,
            subscribers: intake.subscribers.count(),
            lines_streamed: intake.subscribers.lines_sent.load(Relaxed),
        }
    }

    /// Writes what is left and has it signed. Call it after the last request, while the HSM is
    /// still there. An error means that records have been lost.
    pub async fn shutdown(&self) -> Result<()> {
        self.0.stop();
        let Some(closing) = self.0.closing.lock().take() else { return Ok(()) };
        let closed =
            timeout(LAST_FLUSH_TIMEOUT + LAST_TIDYING_TIMEOUT + LAST_CHECKPOINT_TIMEOUT, closing)
                .await;
        closed
            .context("the disk has stalled")
            .and_then(|joined| joined?)
            .context("the last requests are missing from the audit log")
    }
}

impl Inner {
    fn stop(&self) {
        self.intake.backlog.stop();
        self.intake.subscribers.close();
        self.ticker.abort();
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.stop();
    }
}

/// Starts the threads that flush and tidy. The receiver gets the result of the last flush.
fn keep_writing(flusher: Flusher, tidier: Arc<Tidier>) -> Result<oneshot::Receiver<Result<()>>> {
    let thread = |name: &str| std::thread::Builder::new().name(name.into());
    // Neither carries a message: each ends when its sender is dropped.
    let (flushing, has_flushed) = mpsc::channel::<()>();
    let (tidying, has_tidied) = mpsc::channel::<()>();
    let for_thread = tidier.clone();
    thread("audit-tidying").spawn(move || {
        for_thread
            .run(TICK, |wait| has_flushed.recv_timeout(wait) == Err(RecvTimeoutError::Timeout));
        drop((for_thread, tidying));
    })?;
    let (report, flushed) = oneshot::channel();
    thread("audit-requests").spawn(move || {
        let mut least = Default::default();
        let result = flusher.run(|| tidier.catch_up(&mut least));
        drop((tidier, flushing));
        // Tidying may be cut short at any point, and the next server goes on with it.
        let _ = has_tidied.recv_timeout(LAST_TIDYING_TIMEOUT);
        report.send(result)
    })?;
    Ok(flushed)
}

async fn keep_ticking(intake: Arc<Intake>) {
    let mut reported = None;
    let mut ticks = tokio::time::interval(TICK);
    loop {
        ticks.tick().await;
        intake.tick(TICK);
        // Asking is also what notices a stalled disk.
        let fault = intake.backlog.fault();
        match (&reported, &fault) {
            (None, Some(fault)) => {
                tracing::error!("refusing requests until the audit log can be written: {fault}");
            }
            (Some(_), None) => tracing::info!("the audit log can be written again"),
            _ => {}
        }
        reported = fault;
    }
}

/// Signs at intervals, and once more when the flusher has finished, whose result it returns.
async fn keep_signing(
    mut checkpointer: Checkpointer<impl CheckpointSigner>,
    interval: Duration,
    signing: Arc<Mutex<Signing>>,
    flushed: oneshot::Receiver<Result<()>>,
) -> Result<()> {
    let mut sign = async || {
        let result = checkpointer.sign_news().await;
        let mut signing = signing.lock();
        match result {
            Ok(time) => *signing = Signing { last: time.or(signing.last), fault: None },
            Err(error) => {
                if signing.fault.replace(format!("{error:#}")).is_none() {
                    tracing::warn!("audit checkpoints are delayed: {error:#}");
                }
            }
        }
    };
    let at_intervals = async {
        loop {
            sign().await;
            sleep(interval).await;
        }
    };
    let flushed = tokio::select! {
        flushed = flushed => flushed?,
        () = at_intervals => unreachable!("it loops for ever"),
    };
    if timeout(LAST_CHECKPOINT_TIMEOUT, sign()).await.is_err() {
        tracing::warn!("the end of the audit log stays unsigned until the next start");
    }
    flushed
}
