//! The one process that faces operators. It ends TLS, says who called, and passes bytes on.

use std::net::{Ipv6Addr, SocketAddr};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use sd_notify::NotifyState;
use tokio::io::{self, AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UnixStream};
use tokio::time::{sleep, timeout};
use tokio_rustls::server::TlsStream;

use super::{CONTROL_SOCKET, GATEWAY_PORT};
use crate::tls::{Acceptor, TlsSettings};
use kesbox_doors::FairLimit;

const HANDSHAKES: usize = 256;
const HANDSHAKE_TIME: Duration = Duration::from_secs(30);

/// Serves for ever, with the key and certificate in one PEM file.
pub fn run(pem: &Path) -> Result<()> {
    let acceptor = Acceptor::load(&TlsSettings {
        key: pem.into(),
        cert: pem.into(),
        password: None,
        // Operators are known by their keys, so no expired authority can lock them out.
        client_ca: None,
        certificate_required: true,
    })?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(listen(acceptor.into()))
}

async fn listen(acceptor: Arc<Acceptor>) -> Result<()> {
    let listener =
        TcpListener::bind(SocketAddr::from((Ipv6Addr::UNSPECIFIED, GATEWAY_PORT))).await?;
    let lobby = FairLimit::new(HANDSHAKES);
    sd_notify::notify(&[NotifyState::Ready])?;
    loop {
        let Ok((tcp, peer)) = listener.accept().await else {
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        let (mut seat, acceptor) = (lobby.enter(peer.ip()), acceptor.clone());
        tokio::spawn(async move {
            let introduced = tokio::select! {
                introduced = timeout(HANDSHAKE_TIME, introduce(&acceptor, tcp)) => introduced,
                () = seat.evicted() => return,
            };
            drop(seat);
            if let Ok(Ok((client, control))) = introduced {
                relay(client, control).await;
            }
        });
    }
}

/// Control hears of a caller only now, and in 64 bytes, so no stranger keeps root waiting.
async fn introduce(
    acceptor: &Acceptor,
    tcp: TcpStream,
) -> Result<(TlsStream<TcpStream>, UnixStream)> {
    tcp.set_nodelay(true)?;
    let (mut client, identity) = acceptor.accept(tcp).await?;
    let identity = identity.context("no certificate")?;
    let mut code = [0; 32];
    client.read_exact(&mut code).await?;
    let mut control = UnixStream::connect(CONTROL_SOCKET).await?;
    control.write_all(&[*identity.as_bytes(), code].concat()).await?;
    Ok((client, control))
}

/// Lasts until control has had its say, whether or not the client still sends.
async fn relay(client: TlsStream<TcpStream>, mut control: UnixStream) {
    let (mut from_client, mut to_client) = io::split(client);
    let (mut from_control, mut to_control) = control.split();
    let requests = async {
        let _ = io::copy(&mut from_client, &mut to_control).await;
        let _ = to_control.shutdown().await;
        std::future::pending().await
    };
    let replies = async {
        let _ = io::copy(&mut from_control, &mut to_client).await;
        let _ = to_client.shutdown().await;
    };
    tokio::select! {
        () = requests => {}
        () = replies => {}
    }
}
