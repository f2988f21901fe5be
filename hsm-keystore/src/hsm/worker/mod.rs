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
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream as StdUnixStream;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::UnixStream;
use tokio::sync::{Semaphore, mpsc};
use tokio::task::spawn_blocking;

use self::service::Service;
use super::{HsmSettings, protocol};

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
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(serve(socket, Service::new(paths)))?;
    exit::now()
}

/// Moves the socket out of reach of libraries that prompt on standard input or log to standard
/// output, which systemd also connects to it.
fn take_socket() -> io::Result<StdUnixStream> {
    let socket = StdUnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    socket.local_addr().map_err(|_| {
        io::Error::other("standard input is not a Unix socket; kesbox or systemd starts the worker")
    })?;
    nix::unistd::dup2_stdin(File::open("/dev/null")?)?;
    nix::unistd::dup2_stdout(io::stderr())?;
    socket.set_nonblocking(true)?;
    Ok(socket)
}

async fn serve(socket: StdUnixStream, service: Service) -> io::Result<()> {
    let (mut reader, mut writer) = UnixStream::from_std(socket)?.into_split();
    let (replies, frames) = mpsc::unbounded_channel();
    let service = Arc::new(service);
    let calls = Arc::new(Semaphore::new(MAX_CALLS as usize));
    let dispatch = async {
        while let Ok((id, request)) = protocol::read(&mut reader).await {
            let Ok(call) = Arc::clone(&calls).try_acquire_owned() else { break };
            let (service, replies) = (Arc::clone(&service), replies.clone());
            spawn_blocking(move || {
                let reply = service.answer(request);
                drop((service, call));
                let _ = replies.send(protocol::frame(id, &reply));
            });
        }
    };
    tokio::select! {
        () = dispatch => {}
        _ = protocol::write_all(&mut writer, frames) => {}
    }
    let leave_tidily = async {
        let _idle = calls.acquire_many(MAX_CALLS).await;
        let _ = spawn_blocking(|| Arc::into_inner(service).map(Service::finalize)).await;
    };
    let _ = tokio::time::timeout(EXIT_GRACE, leave_tidily).await;
    Ok(())
}
