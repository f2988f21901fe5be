//! Keeps one logged-in worker that has passed the canary, or knows why there is none.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};

use super::link::{Launcher, Link};
use super::operations::Operations;
use super::protocol::{self, Bytes, Request};
use super::{HsmError, HsmSettings};

/// From the start of one attempt to the start of the next, during an outage.
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// SoftHSM hides a token for a moment while another process logs in to it.
const START_RETRIES: usize = 8;
const START_RETRY_PAUSE: Duration = Duration::from_millis(50);
/// How much longer than an operation the first login, of unknown cost, may take.
const FIRST_LOGIN_FACTOR: u32 = 5;

pub struct Supervisor {
    launcher: Launcher,
    state: watch::Sender<State>,
    pub operations: Operations,
    pub worker_starts: AtomicU64,
}

#[derive(Clone)]
enum State {
    /// Callers wait for the outcome.
    Connecting,
    Up(Arc<Link>),
    /// Callers fail at once.
    Down(HsmError),
}

impl Supervisor {
    pub fn new(launcher: Launcher, operations: Operations) -> Self {
        let state = watch::Sender::new(State::Connecting);
        Self { launcher, state, operations, worker_starts: AtomicU64::new(0) }
    }

    /// Runs until the launcher is told to stop and its workers have ended.
    pub async fn run(&self) {
        // The stop comes first: it closes the link too, which must not be logged as a fault.
        tokio::select! {
            biased;
            () = self.launcher.stop.cancelled() => {}
            _ = self.keep_connected() => {}
        }
        self.launcher.tasks.close();
        self.launcher.tasks.wait().await;
    }

    pub async fn link(&self) -> Result<Arc<Link>, HsmError> {
        let mut states = self.state.subscribe();
        loop {
            match &*states.borrow_and_update() {
                State::Up(link) if !link.is_closed() => return Ok(Arc::clone(link)),
                State::Down(error) => return Err(error.clone()),
                State::Up(_) | State::Connecting => {}
            }
            states.changed().await.expect("we hold the sender");
        }
    }

    /// Makes callers fail if the first login outlasts an operation's deadline. The login goes on.
    pub async fn limit_first_wait(self: Arc<Self>) {
        let patience = self.operations.settings.timeout;
        if tokio::time::timeout(patience, self.link()).await.is_err() {
            self.go_down(HsmError::Unavailable(format!("it has not answered in {patience:.1?}")));
        }
    }

    pub fn health(&self) -> Result<(), HsmError> {
        match &*self.state.borrow() {
            State::Up(link) if !link.is_closed() => Ok(()),
            State::Down(error) => Err(error.clone()),
            State::Up(_) | State::Connecting => Err(HsmError::Unavailable("connecting".into())),
        }
    }

    async fn keep_connected(&self) {
        let timeout = self.operations.settings.timeout;
        let mut login_deadline = FIRST_LOGIN_FACTOR * timeout;
        let mut ticket = Bytes::default();
        let mut start_retries = START_RETRIES;
        loop {
            let began = Instant::now();
            match self.connect(login_deadline, &mut ticket).await {
                Ok(link) => {
                    // Short enough to get past a hung attempt soon, yet never too short for an
                    // HSM whose login is slow.
                    login_deadline = (3 * began.elapsed()).clamp(timeout, login_deadline);
                    start_retries = 0;
                    self.serve(link).await;
                }
                Err(HsmError::Unavailable(_)) if start_retries > 0 && began.elapsed() < timeout => {
                    start_retries -= 1;
                    sleep(START_RETRY_PAUSE).await;
                }
                Err(error) => {
                    start_retries = 0;
                    self.go_down(error);
                    sleep_until(began + RETRY_INTERVAL).await;
                }
            }
        }
    }

    async fn connect(&self, deadline: Duration, ticket: &mut Bytes) -> Result<Arc<Link>, HsmError> {
        // A slow HSM needs the whole deadline, but one that hung may be back long before its end.
        let link = tokio::select! {
            link = self.find_token(deadline) => link?,
            link = self.find_token_afresh(), if deadline > self.operations.settings.timeout => link,
        };
        let log_in = async {
            *ticket = link.call(&Request::LogIn { ticket: ticket.clone() }, deadline).await?;
            self.operations.check_canary(&link).await
        };
        log_in.await.inspect_err(|error| link.close(error.to_string()))?;
        link.logged_in.get_or_init(std::time::Instant::now);
        Ok(link)
    }

    /// Starts a worker, which ends unless it finds the token.
    async fn find_token(&self, deadline: Duration) -> Result<Arc<Link>, HsmError> {
        self.worker_starts.fetch_add(1, Ordering::Relaxed);
        let link = self.launcher.launch().await?;
        let unwanted = link.close_on_drop();
        link.call(&Request::Hello { version: protocol::VERSION }, deadline).await?;
        let HsmSettings { key, mechanism, is_exportable, .. } = &self.operations.settings;
        let find = Request::FindToken {
            key: key.to_string(),
            mechanism: *mechanism,
            is_exportable: *is_exportable,
        };
        link.call(&find, deadline).await?;
        unwanted.disarm();
        Ok(link)
    }

    /// Tries other workers beside one that is overdue. Their failures may be its doing, and say
    /// nothing of the HSM.
    async fn find_token_afresh(&self) -> Arc<Link> {
        let timeout = self.operations.settings.timeout;
        let mut next = Instant::now() + timeout;
        loop {
            sleep_until(next).await;
            next = Instant::now() + RETRY_INTERVAL;
            if let Ok(link) = self.find_token(timeout).await {
                return link;
            }
        }
    }

    async fn serve(&self, link: Arc<Link>) {
        if let State::Down(_) = self.state.send_replace(State::Up(Arc::clone(&link))) {
            tracing::info!(key = %self.operations.settings.key, "the HSM is back");
        }
        let closure = link.closed().await;
        if closure.timed_out {
            self.go_down(HsmError::Unavailable(closure.reason));
        } else {
            // An expired session or a crashed library need not fail a single request.
            tracing::warn!("replacing the HSM worker: {}", closure.reason);
            self.state.send_replace(State::Connecting);
        }
    }

    fn go_down(&self, error: HsmError) {
        let before = self.state.send_replace(State::Down(error.clone()));
        if !matches!(before, State::Down(known) if known == error) {
            tracing::error!(key = %self.operations.settings.key, "{error}");
        }
    }
}
