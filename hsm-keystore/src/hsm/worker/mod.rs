//! The process that loads the vendor's library and holds the PIN.
//!
//! Its standard input is a socket, from the agent that started it or from systemd (`Accept=yes`).
//! It serves that one connection and ends when it closes, even in the middle of a call that hangs.

mod capabilities;
mod exit;
mod login_record;
mod service;

use std::convert::Infallible;
use std::fs::File;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use self::service::Service;
use super::HsmSettings;
use super::protocol::{self, Inbox};

/// How long calls in flight get to finish. SoftHSM rewrites its token file during a login, and
/// the outcome of a login must be recorded.
pub(super) const EXIT_GRACE: Duration = Duration::from_secs(1);
/// Every session, and the one kept for checks.
const MAX_CALLS: u32 = HsmSettings::MAX_SESSIONS as u32 + 1;

/// What only the worker is told, in the order of its arguments.
pub struct WorkerPaths {
    /// A path, or a name in the system's usual module folders.
    pub module: PathBuf,
    pub pin_file: PathBuf,
    /// Where login attempts are recorded, in a folder named `hsm`.
    pub state_dir: PathBuf,
}

/// Serves the socket on standard input, then ends the process.
pub fn run(paths: WorkerPaths) -> io::Result<Infallible> {
    crate::secret::harden_process()?;
    nix::sys::prctl::set_name(c"kesbox-hsm")?;
    let socket = take_socket()?;
    let pool = Builder::new_current_thread().enable_time().build()?;
    let (service, calls) =
        (Arc::new(Service::new(paths)), Arc::new(Semaphore::new(MAX_CALLS as usize)));
    let Err(_) = answer_calls(&socket, &pool, &service, &calls);
    // The agent learns at once that no more answers will come.
    let _ = socket.shutdown(Shutdown::Both);
    let _ = pool.block_on(async { timeout(EXIT_GRACE, leave_tidily(service, &calls)).await });
    exit::now()
}

/// Moves the socket out of reach of libraries that prompt on standard input or log to standard
/// output, which systemd also connects to it.
fn take_socket() -> io::Result<UnixStream> {
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    socket.local_addr().map_err(|_| {
        io::Error::other("standard input is not a Unix socket; kesbox or systemd starts the worker")
    })?;
    nix::unistd::dup2_stdin(File::open("/dev/null")?)?;
    nix::unistd::dup2_stdout(io::stderr())?;
    socket.set_nonblocking(false)?;
    Ok(socket)
}

/// Each call has a thread of `pool`, which also sends its reply.
fn answer_calls(
    mut socket: &UnixStream,
    pool: &Runtime,
    service: &Arc<Service>,
    calls: &Arc<Semaphore>,
) -> io::Result<Infallible> {
    let (mut inbox, replies) = (Inbox::new(), Arc::new(Mutex::new(socket.try_clone()?)));
    loop {
        match socket.read(inbox.room()) {
            // A vendor's library may have signals of its own.
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            count => inbox.filled(count?)?,
        }
        while let Some((id, request)) = inbox.take()? {
            let call = Arc::clone(calls).try_acquire_owned().map_err(io::Error::other)?;
            let (service, replies) = (Arc::clone(service), Arc::clone(&replies));
            pool.spawn_blocking(move || {
                let reply = protocol::frame(id, &service.answer(request));
                drop((service, call));
                // If the agent has gone, reading fails too.
                let _ = replies.lock().write_all(&reply);
            });
        }
    }
}

async fn leave_tidily(service: Arc<Service>, calls: &Semaphore) {
    let _idle = calls.acquire_many(MAX_CALLS).await;
    let _ = spawn_blocking(|| Arc::into_inner(service).map(Service::finalize)).await;
}
