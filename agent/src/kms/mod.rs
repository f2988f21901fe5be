//! Kubernetes's KMS v2 on a Unix socket. The plugin holds no key: it is a client like any other.

mod grpc;
mod history;
#[doc(hidden)] // Public for tests/fuzz, like the next.
pub mod key_id;
#[doc(hidden)]
pub mod messages;
mod servers;
mod service;
pub(crate) mod socket;

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use kesbox_node::VERSION;
use kesbox_policy::{Quoted, is_valid_name};
use sd_notify::NotifyState;
use tokio::signal::unix::{SignalKind, signal};

use self::history::History;
use self::servers::Servers;
use self::service::Service;
use self::socket::Socket;
use crate::client::ConnectionArgs;
use crate::console::Console;
use crate::inert::Inert;

/// Serves until SIGTERM or SIGINT. It starts even if no server answers.
pub fn run(path: &Path, key: String, connection: ConnectionArgs) -> Result<()> {
    ensure!(is_valid_name(&key), "{} is not a key's name", Quoted(&key));
    kesbox_keystore::secret::harden_process().context("cannot turn off core dumps")?;
    let _console = Console::install()?;
    let servers = Servers::connect(connection)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(async {
        let mut terminate = signal(SignalKind::terminate())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        // The socket first: whoever holds it is the only writer of the history.
        let socket = Socket::bind(path)?;
        let history = History::open(path.with_added_extension("history"))?;
        let service = Arc::new(Service::new(key, servers, history));
        eprintln!("kesbox {VERSION} listening on unix://{}", Inert(path.display()));
        let _ = sd_notify::notify(&[NotifyState::Ready]);
        loop {
            tokio::select! {
                stream = socket.accept() => tokio::spawn(grpc::serve(stream?, service.clone())),
                _ = terminate.recv() => return Ok(()),
                _ = interrupt.recv() => return Ok(()),
            };
        }
    });
    runtime.shutdown_background();
    outcome
}
