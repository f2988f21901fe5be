//! The connection to one worker. It is never repaired: once closed, it is replaced.

use std::collections::HashMap;
use std::ffi::OsString;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream as StdUnixStream;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::process::{Child, Command};
use tokio::sync::{OnceCell, mpsc, oneshot};
use tokio::time::timeout;
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::TaskTracker;

use super::error::Fault;
use super::protocol::{self, Bytes, Inbox, Reply, Request};
use super::{HsmError, Worker, worker};

/// A worker this young is believed about a missing key, which paces their replacement.
const FRESH: Duration = Duration::from_secs(1);

/// Starts workers, or connects to the socket where systemd starts them.
pub struct Launcher {
    pub worker: Worker,
    pub command: Vec<OsString>,
    pub state_dir: PathBuf,
    /// Closes every link.
    pub stop: CancellationToken,
    /// Ends when every worker has been reaped.
    pub tasks: TaskTracker,
}

pub struct Link {
    outgoing: mpsc::UnboundedSender<Bytes>,
    waiting: Mutex<HashMap<u64, oneshot::Sender<Reply>>>,
    next_id: AtomicU64,
    pub logged_in: OnceLock<Instant>,
    closed: CancellationToken,
    closure: OnceLock<Closure>,
    /// Set once a throw-away record has shown which IV this connection starts with.
    pub first_iv_seen: OnceCell<()>,
    /// When the latest check after a wrap began, if it passed.
    pub canary_passed: tokio::sync::Mutex<Option<Instant>>,
}

#[derive(Clone)]
pub struct Closure {
    pub reason: String,
    /// Callers have already waited out a deadline, and should not wait for a new worker too.
    pub timed_out: bool,
}

impl Launcher {
    pub async fn launch(&self) -> Result<Arc<Link>, HsmError> {
        let (socket, child) = self.reach_worker().await.map_err(|error| {
            HsmError::Unavailable(match &self.worker {
                Worker::Child { .. } => format!("cannot start its worker: {error}"),
                Worker::Socket(path) => format!("no worker at {}: {error}", path.display()),
            })
        })?;
        let (outgoing, frames) = mpsc::unbounded_channel();
        let link = Arc::new(Link {
            outgoing,
            waiting: Mutex::default(),
            next_id: AtomicU64::new(0),
            closed: self.stop.child_token(),
            closure: OnceLock::new(),
            logged_in: OnceLock::new(),
            first_iv_seen: OnceCell::new(),
            canary_passed: None.into(),
        });
        self.tasks.spawn(Arc::clone(&link).pump(socket, frames, child));
        Ok(link)
    }

    async fn reach_worker(&self) -> io::Result<(UnixStream, Option<Child>)> {
        let (module, pin_file, env) = match &self.worker {
            Worker::Child { module, pin_file, env } => (module, pin_file, env),
            Worker::Socket(path) => return Ok((UnixStream::connect(path).await?, None)),
        };
        let (program, arguments) = self.command.split_first().ok_or(io::ErrorKind::NotFound)?;
        let (ours, theirs) = StdUnixStream::pair()?;
        ours.set_nonblocking(true)?;
        let child = Command::new(program)
            .args(arguments)
            .arg("--")
            .args([module, pin_file, &self.state_dir])
            .envs(env)
            .stdin(OwnedFd::from(theirs))
            .stdout(io::stderr())
            // Ctrl-C must not cut a login short. The worker ends when the socket closes.
            .process_group(0)
            .spawn()?;
        Ok((UnixStream::from_std(ours)?, Some(child)))
    }
}

impl Link {
    /// Sends a request. A missed deadline or a broken token closes the link.
    pub async fn call(&self, request: &Request, deadline: Duration) -> Reply {
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        let is_stale = self.logged_in.get().is_some_and(|at| at.elapsed() > FRESH);
        let (sender, reply) = oneshot::channel();
        self.waiting.lock().insert(id, sender);
        // The queue is gone only when the link is closed, which is seen below.
        let _ = self.outgoing.send(protocol::frame(id, request));
        match self.closed.run_until_cancelled(timeout(deadline, reply)).await {
            Some(Ok(Ok(Err(Fault::Broken(reason))))) => self.close(reason),
            // A new worker may see a key that was made after this one started.
            Some(Ok(Ok(Err(Fault::NoKey(reason))))) if is_stale => self.close(reason),
            Some(Ok(Ok(reply))) => return reply,
            Some(Err(_)) => {
                let reason = format!("it gave no answer within {deadline:.1?}");
                self.close_with(Closure { reason, timed_out: true });
            }
            Some(Ok(Err(_))) | None => {}
        }
        Err(Fault::Broken(self.closed().await.reason))
    }

    pub fn close(&self, reason: String) {
        self.close_with(Closure { reason, timed_out: false });
    }

    pub fn close_on_drop(&self) -> DropGuard {
        self.closed.clone().drop_guard()
    }

    pub fn is_closed(&self) -> bool {
        self.closed.is_cancelled()
    }

    /// Waits until the link is closed, and gives the first reason.
    pub async fn closed(&self) -> Closure {
        self.closed.cancelled().await;
        let stopped = || Closure { reason: "it was shut down".into(), timed_out: false };
        self.closure.get_or_init(stopped).clone()
    }

    fn close_with(&self, closure: Closure) {
        self.closure.get_or_init(|| closure);
        self.closed.cancel();
    }

    async fn pump(
        self: Arc<Self>,
        mut socket: UnixStream,
        mut frames: mpsc::UnboundedReceiver<Bytes>,
        child: Option<Child>,
    ) {
        let (mut reader, mut writer) = socket.split();
        let deliver_replies = async {
            let mut inbox = Inbox::new();
            loop {
                let count = reader.read(inbox.room()).await?;
                inbox.filled(count)?;
                while let Some((id, reply)) = inbox.take()? {
                    if let Some(caller) = self.waiting.lock().remove(&id) {
                        let _ = caller.send(reply);
                    }
                }
            }
        };
        let send_requests = async {
            let mut due = Vec::new();
            while frames.recv_many(&mut due, usize::MAX).await > 0 {
                let together = Vec::from_iter(due.iter().map(|frame| &frame[..])).concat();
                due.clear();
                writer.write_all(&Bytes::new(together)).await?;
            }
            Ok(())
        };
        let end: io::Result<()> = tokio::select! {
            end = deliver_replies => end,
            end = send_requests => end,
            () = self.closed.cancelled() => Ok(()),
        };
        if let Err(error) = end {
            self.close(format!("its worker has gone ({error})"));
        }
        drop(socket);
        if let Some(mut child) = child
            && timeout(2 * worker::EXIT_GRACE, child.wait()).await.is_err()
        {
            let _ = child.kill().await;
        }
    }
}
