//! The server: its start and its end.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use kesbox_base::console::{self, Console};
use kesbox_node::reload::Reloader;
use kesbox_node::{Node, VERSION, background};
use sd_notify::NotifyState;
use tokio::net::{TcpListener, TcpSocket};
use tokio::signal::unix::{SignalKind, signal};

use crate::config::Overrides;

/// Serves until SIGTERM or SIGINT. `on_listening` is told the address once requests are answered.
pub fn run(config: &Path, flags: Overrides, on_listening: impl FnOnce(SocketAddr)) -> Result<()> {
    kesbox_keystore::secret::harden_process().context("cannot turn off core dumps")?;
    kesbox_base::scheduling::set_may_interrupt(false);
    let _console = Console::install()?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(serve(config, flags, on_listening));
    runtime.shutdown_background();
    outcome
}

async fn serve(path: &Path, flags: Overrides, on_listening: impl FnOnce(SocketAddr)) -> Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let hangup = signal(SignalKind::hangup())?;

    let (reloader, config) = Reloader::first_load(path, flags)?;
    console::set_levels(config.log.error, config.log.audit);
    let node = Arc::new(Node::open(&config).await?);
    background::close_interrupted(node.clone());
    let listener =
        listen(config.address).with_context(|| format!("cannot listen on {}", config.address))?;
    let address = listener.local_addr()?;
    let cores = kesbox_doors::start(&node)?;
    let following = background::follow_rules(&node);
    tokio::join!(background::apply(&node, &config), background::warm_up(&node));

    // Not a log line: scripts wait for it, whatever `log.error` says.
    eprintln!("kesbox {VERSION} listening on https://{address}");
    // systemd's "ready" means only that we listen, and its errno starts at 0, which means ready.
    let _ = sd_notify::notify(&[NotifyState::Errno(background::NOT_READY), NotifyState::Ready]);
    on_listening(address);
    tokio::select! {
        () = cores.accept_from(listener) => {}
        () = reloader.run(&node, config, hangup) => {}
        () = background::run(&node) => {}
        () = return_free_memory() => {}
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }

    let _ = sd_notify::notify(&[NotifyState::Stopping]);
    tracing::info!("stopping once the requests in progress are answered");
    node.stopping.cancel();
    cores.drained().await;
    following.abort();
    node.close().await
}

/// Never returns. The allocator does this only as it allocates, so a node that goes quiet would keep its peak.
async fn return_free_memory() {
    loop {
        tokio::time::sleep(Duration::from_secs(1)).await;
        mimalloc::collect(true);
    }
}

fn listen(address: SocketAddr) -> std::io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    // Connections inherit this, which frees those of log subscribers that have vanished.
    socket.set_keepalive(true)?;
    socket.bind(address)?;
    socket.listen(4096)
}
