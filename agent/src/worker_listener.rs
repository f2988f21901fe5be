//! Starts an HSM worker for each connection to a socket, where there is no systemd to do that.

use std::collections::HashSet;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use kesbox_keystore::hsm::worker::WorkerPaths;
use nix::sys::stat::{Mode, umask};
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::Pid;
use tokio::net::UnixStream;
use tokio::signal::unix::{SignalKind, signal};

use crate::console::Console;
use crate::files;
use crate::kms::socket::Socket;

/// As in kesbox-hsm.socket.
const MOST_WORKERS: usize = 16;
/// A container's processes are killed when its first one ends, which must not cut a login short.
const LAST_WAIT: Duration = Duration::from_secs(2);

/// Listens until SIGTERM or SIGINT. It reads no PIN and loads no library itself.
pub fn run(socket: &Path, paths: &WorkerPaths) -> Result<()> {
    let _console = Console::install()?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(listen(socket, paths))
}

async fn listen(path: &Path, paths: &WorkerPaths) -> Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut child_ended = signal(SignalKind::child())?;
    files::create_private_folder(files::folder_of(path))?;
    let socket = Socket::bind(path)?;
    // The mask that binding leaves would close the workers' own folders to them.
    umask(Mode::S_IRWXG | Mode::S_IRWXO);
    eprintln!("kesbox hsm worker listening on {}", path.display());

    let mut workers = HashSet::new();
    loop {
        tokio::select! {
            connection = socket.accept() => match connection? {
                _ if workers.len() >= MOST_WORKERS => {
                    tracing::warn!("turned a connection away: {MOST_WORKERS} workers are running");
                }
                connection => match start(connection, paths) {
                    Ok(worker) => drop(workers.insert(worker)),
                    Err(error) => tracing::error!("cannot start a worker: {error}"),
                },
            },
            _ = child_ended.recv() => reap(&mut workers),
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
        }
    }

    drop(socket);
    let all_ended = async {
        while !workers.is_empty() {
            child_ended.recv().await;
            reap(&mut workers);
        }
    };
    let _ = tokio::time::timeout(LAST_WAIT, all_ended).await;
    Ok(())
}

fn start(connection: UnixStream, paths: &WorkerPaths) -> std::io::Result<Pid> {
    let worker = Command::new("/proc/self/exe")
        .args(["hsm", "worker", "--"])
        .args([&paths.module, &paths.pin_file, &paths.state_dir])
        .stdin(OwnedFd::from(connection.into_std()?))
        // Ctrl-C must not cut a login short. The worker ends when its connection closes.
        .process_group(0)
        .spawn()?;
    Ok(Pid::from_raw(worker.id() as i32))
}

/// Takes any child, since a container's first process inherits what a vendor's library started.
fn reap(workers: &mut HashSet<Pid>) {
    while let Some(ended) = waitpid(None, Some(WaitPidFlag::WNOHANG)).ok().and_then(|it| it.pid()) {
        workers.remove(&ended);
    }
}
