//! The handle through which the rest of the program uses the HSM.

use std::ffi::OsString;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use tokio::runtime;
use tokio::sync::Semaphore;
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::TaskTracker;
use zeroize::Zeroizing;

use super::link::Launcher;
use super::operations::{self, Operation, Operations};
use super::protocol::{Bytes, Request};
use super::record::{Binding, MAX_RECORD_LEN};
use super::silence::Silence;
use super::supervisor::Supervisor;
use super::{Canary, Capabilities, HsmError, HsmSettings, KeyUri, MAX_SECRET_LEN, Wrapped};

/// One wrapping key in one token. Its futures run on any runtime and may be dropped midway.
/// The worker ends when the last clone is dropped.
#[derive(Clone)]
pub struct Hsm(Arc<Inner>);

/// Totals since the start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    pub wraps: u64,
    pub unwraps: u64,
    pub checks: u64,
    pub signatures: u64,
    /// Operations of any kind that failed.
    pub failures: u64,
    pub worker_starts: u64,
}

struct Inner {
    supervisor: Arc<Supervisor>,
    runtime: runtime::Handle,
    sessions: Arc<Semaphore>,
    /// Checks renew the leases of warm keys, so they must not queue behind cold ones.
    check_session: Arc<Semaphore>,
    silence: Silence,
    wraps: AtomicU64,
    unwraps: AtomicU64,
    checks: AtomicU64,
    signatures: AtomicU64,
    failures: AtomicU64,
    #[cfg(feature = "simulation")]
    simulated: Option<crate::simulation::cable::Cable>,
    _stop: DropGuard,
}

/// Two handles are equal if one is a clone of the other.
impl PartialEq for Hsm {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Hsm {
    /// How long a caller who has another HSM at hand waits before it asks that one too.
    pub const PROMPT: Duration = Duration::from_secs(1);

    /// Starts connecting and returns at once; operations wait for the first outcome.
    ///
    /// `worker_command` gets the arguments of [`worker::run`](super::worker::run) appended.
    pub fn start(
        settings: HsmSettings,
        worker_command: Vec<OsString>,
        state_dir: &Path,
    ) -> Result<Self, HsmError> {
        settings.validate()?;
        let stop = CancellationToken::new();
        #[cfg(feature = "simulation")]
        let simulated = super::simulated::plugged_in(&settings.key).inspect(|_| stop.cancel());
        let launcher = Launcher {
            worker: settings.worker.clone(),
            command: worker_command,
            state_dir: state_dir.to_owned(),
            stop: stop.clone(),
            tasks: TaskTracker::new(),
        };
        let sessions = Arc::new(Semaphore::new(settings.sessions));
        let supervisor = Arc::new(Supervisor::new(launcher, Operations::new(settings)));
        let runtime = run_on_own_thread(Arc::clone(&supervisor))
            .map_err(|error| HsmError::Unavailable(format!("cannot start a thread: {error}")))?;
        Ok(Self(Arc::new(Inner {
            supervisor,
            runtime,
            sessions,
            check_session: Arc::new(Semaphore::new(1)),
            silence: Silence::default(),
            wraps: AtomicU64::new(0),
            unwraps: AtomicU64::new(0),
            checks: AtomicU64::new(0),
            signatures: AtomicU64::new(0),
            failures: AtomicU64::new(0),
            #[cfg(feature = "simulation")]
            simulated,
            _stop: stop.drop_guard(),
        })))
    }

    /// For a server, which has more to do than wait: if the first login takes longer than an
    /// operation may, the HSM counts as down until it has answered.
    pub fn with_start_deadline(self) -> Self {
        self.0.runtime.spawn(Arc::clone(&self.0.supervisor).limit_first_wait());
        self
    }

    /// Creates whichever of the wrapping key and the checkpoint key the token lacks, and makes
    /// sure that neither can be extracted. Says whether the wrapping key is new.
    pub async fn create_or_adopt_keys(&self) -> Result<bool, HsmError> {
        Ok(*self.request(Request::CreateKeys).await? == [1])
    }

    /// Wraps a secret so that it opens only with the same `binding`. The record has been
    /// unwrapped and compared, and the canary checked, by the time this returns.
    pub async fn wrap(&self, secret: &[u8], binding: &[u8]) -> Result<Wrapped, HsmError> {
        if secret.len() > MAX_SECRET_LEN {
            let problem = format!("cannot wrap more than {MAX_SECRET_LEN} bytes");
            return Err(HsmError::Misconfigured(problem));
        }
        self.0.wraps.fetch_add(1, Relaxed);
        let request =
            Request::Wrap { secret: secret.to_vec().into(), binding: Binding::of(binding) };
        Ok(Wrapped::from_bytes(self.request(request).await?.to_vec()))
    }

    pub async fn unwrap(
        &self,
        wrapped: &Wrapped,
        binding: &[u8],
    ) -> Result<Zeroizing<Vec<u8>>, HsmError> {
        self.0.unwraps.fetch_add(1, Relaxed);
        self.open(wrapped, Binding::of(binding)).await
    }

    /// Makes a canary for the key, to be stored and given to [`Self::set_canary`] at each start.
    pub async fn new_canary(&self) -> Result<Canary, HsmError> {
        Ok(Canary(Wrapped::from_bytes(self.request(operations::probe()).await?.to_vec())))
    }

    /// Whether this is the key that made `canary`.
    pub async fn opens(&self, canary: &Canary) -> Result<bool, HsmError> {
        match self.open(&canary.0, Binding::CANARY).await {
            Ok(answer) => Ok(*answer == Canary::ANSWER),
            Err(HsmError::RecordRefused) => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// From now on, a token that does not open `canary` counts as down.
    pub fn set_canary(&self, canary: Canary) {
        *self.0.supervisor.operations.canary.lock() = Some(canary);
    }

    /// Lets the token come back with another key, once the store has no use for the one it had.
    pub fn forget_canary(&self) {
        *self.0.supervisor.operations.canary.lock() = None;
    }

    /// Opens the canary or, before there is one, wraps and unwraps a known value.
    pub async fn check(&self) -> Result<(), HsmError> {
        self.0.checks.fetch_add(1, Relaxed);
        self.perform(&self.0.check_session, Operation::Check).await.map(drop)
    }

    /// Signs `digest` as the hash with the token's P-256 checkpoint key, giving r then a low s.
    pub async fn sign_checkpoint(&self, digest: [u8; 32]) -> Result<[u8; 64], HsmError> {
        self.0.signatures.fetch_add(1, Relaxed);
        let signature = self.request(Request::SignCheckpoint { digest }).await?;
        signature.as_slice().try_into().map_err(|_| malformed_reply())
    }

    /// The checkpoint key as a DER SubjectPublicKeyInfo. A token has one, whatever key wraps.
    pub async fn checkpoint_public_key(&self) -> Result<Vec<u8>, HsmError> {
        Ok(self.request(Request::CheckpointPublicKey).await?.to_vec())
    }

    /// Tries every mechanism on scratch keys, which are destroyed afterwards.
    pub async fn capabilities(&self) -> Result<Capabilities, HsmError> {
        postcard::from_bytes(&self.request(Request::Capabilities).await?)
            .map_err(|_| malformed_reply())
    }

    /// What is known from the latest operation; it does not ask the token.
    pub fn health(&self) -> Result<(), HsmError> {
        #[cfg(feature = "simulation")]
        if self.0.simulated.is_some() {
            return Ok(());
        }
        self.0.supervisor.health()
    }

    /// For how long it has had calls in flight and ended none. A hang shows here before its deadline.
    pub fn silence(&self) -> Duration {
        self.0.silence.length()
    }

    /// Whether it is worth asking first. It does not ask the token.
    pub fn is_prompt(&self) -> bool {
        self.health().is_ok() && self.silence() < Self::PROMPT
    }

    pub fn key(&self) -> &KeyUri {
        &self.0.supervisor.operations.settings.key
    }

    pub fn counters(&self) -> Counters {
        Counters {
            wraps: self.0.wraps.load(Relaxed),
            unwraps: self.0.unwraps.load(Relaxed),
            checks: self.0.checks.load(Relaxed),
            signatures: self.0.signatures.load(Relaxed),
            failures: self.0.failures.load(Relaxed),
            worker_starts: self.0.supervisor.worker_starts.load(Relaxed),
        }
    }

    async fn open(&self, wrapped: &Wrapped, binding: Binding) -> Result<Bytes, HsmError> {
        if wrapped.as_bytes().len() > MAX_RECORD_LEN {
            return Err(HsmError::RecordRefused);
        }
        self.request(Request::Unwrap { wrapped: wrapped.clone(), binding }).await
    }

    async fn request(&self, request: Request) -> Result<Bytes, HsmError> {
        self.perform(&self.0.sessions, Operation::Request(request)).await
    }

    async fn perform(
        &self,
        sessions: &Arc<Semaphore>,
        operation: Operation,
    ) -> Result<Bytes, HsmError> {
        #[cfg(feature = "simulation")]
        if let Some(cable) = &self.0.simulated {
            return super::simulated::perform(cable, self.key(), operation).await;
        }
        // Queueing here keeps the wait for a session out of the deadline.
        let session = Arc::clone(sessions).acquire_owned().await.expect("it is never closed");
        let supervisor = Arc::clone(&self.0.supervisor);
        let in_flight = self.0.silence.begin_call();
        // A task of its own, so that the deadline still holds when the caller has gone.
        let task = self.0.runtime.spawn(async move {
            let _held = (session, in_flight);
            let link = supervisor.link().await?;
            let result = supervisor.operations.perform(&link, &operation).await;
            if result.is_err() && link.is_closed() && operation.may_be_repeated() {
                let link = supervisor.link().await?;
                return supervisor.operations.perform(&link, &operation).await;
            }
            result
        });
        let result = task.await.unwrap_or_else(|end| Err(HsmError::Unavailable(end.to_string())));
        self.0.failures.fetch_add(result.is_err().into(), Relaxed);
        result
    }
}

/// On a caller's runtime, other work that blocks would make a healthy HSM miss its deadlines.
fn run_on_own_thread(supervisor: Arc<Supervisor>) -> std::io::Result<runtime::Handle> {
    let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
    let handle = runtime.handle().clone();
    let thread = std::thread::Builder::new().name("hsm".into());
    thread.spawn(move || runtime.block_on(supervisor.run()))?;
    Ok(handle)
}

fn malformed_reply() -> HsmError {
    HsmError::Unavailable("its worker sent a malformed reply".into())
}
