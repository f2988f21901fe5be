//! The life of one connection: handshake, admission, service, and its end.

use std::cell::{Cell, OnceCell};
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use kesbox_node::gate::Caller;
use kesbox_node::tls;
use kesbox_policy::Identity;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};
use tokio_rustls::server::TlsStream;
use tokio_util::task::AbortOnDropHandle;

use super::connection::{Connection, Core, LongBodies};
use super::fair_limit::Seat;
use super::ledger::Holder;
use super::service::Service;
use super::socket::{Socket, close_after_reply};
use super::{account, http1, http2};

const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
/// A reply that has waited to be sent for one to two of these closes its connection.
const TICK: Duration = Duration::from_secs(15);
/// A connection that starts no request for one to two times this many ticks is closed.
const IDLE_TICKS: usize = 6;
/// How long requests in progress get to finish when their connection is to close.
const DRAIN_TIME: Duration = Duration::from_secs(15);

pub(super) struct Arrival {
    pub(super) tcp: std::net::TcpStream,
    pub(super) address: SocketAddr,
    pub(super) seat: Seat<IpAddr>,
}

pub(super) async fn serve<S: Service>(core: Rc<Core>, arrival: Arrival) {
    let address = arrival.address.ip().to_canonical();
    if let Err(error) = establish_and_serve::<S>(core.clone(), arrival, address).await {
        core.gate.metrics().count_failed_connection();
        if core.gate.node().log_limit.allows() {
            tracing::info!(req.ip = %address, "connection refused: {error:#}");
        }
    }
}

async fn establish_and_serve<S: Service>(
    core: Rc<Core>,
    arrival: Arrival,
    address: IpAddr,
) -> Result<()> {
    let node = core.gate.node().clone();
    let Arrival { tcp, mut seat, .. } = arrival;
    // Boxed so that an idle connection does not carry the handshake's state.
    let handshake = Box::pin(timeout(HANDSHAKE_TIME, handshake(&core, tcp)));
    let established = tokio::select! {
        established = handshake => established.context("the TLS handshake took too long")??,
        () = seat.evicted() => bail!("too many TLS handshakes are in progress"),
        () = node.stopping.cancelled() => None,
    };
    drop(seat);
    let Some((mut stream, identity)) = established else { return Ok(()) };

    let chain = stream.get_ref().1.peer_certificates().unwrap_or_default().to_vec();
    let caller = Caller::with_chain(identity, chain, address);
    let known = node.known_as(&caller);
    let mut seat = core.admission.admit(known.map_or(Holder::Stranger(address), Holder::Client))?;
    let _counted = core.gate.metrics().open_connection();
    let is_known = known.is_some();
    stream.get_mut().0.may_read_ahead = is_known;
    let connection = Rc::new(Connection {
        core,
        caller,
        was_used: Cell::new(false),
        streams: Arc::default(),
        is_known,
        is_distrusted: Cell::new(false),
        address,
        meter: stream.get_ref().0.meter.clone(),
        long_bodies: LongBodies::default(),
        task: OnceCell::new(),
    });

    // The protocol has a task of its own, so that a request wakes none of the waits below.
    let (close, closing) = oneshot::channel();
    let mut protocol = AbortOnDropHandle::new(match stream.get_ref().1.alpn_protocol() {
        Some(tls::HTTP2) => spawn(&connection, |own| http2::serve::<S>(own, stream, closing)),
        _ => spawn(&connection, |own| http1::serve::<S>(own, stream, closing)),
    });
    tokio::select! {
        _ = &mut protocol => return Ok(()),
        () = seat.evicted() => return Ok(()),
        idle = connection.until_idle() => if let Err(why) = idle {
            connection.log_closing(why);
            return Ok(());
        },
        why = tls::Acceptor::until_distrusted(connection.caller.chain(), || node.acceptor()) => {
            connection.is_distrusted.set(true);
            connection.log_closing(why);
        }
        () = node.until_renewal_is_due(&connection.caller) => {}
        () = node.stopping.cancelled() => {}
    }
    let _ = close.send(());
    let _ = timeout(
        if is_known && !connection.is_distrusted.get() {
            DRAIN_TIME
        } else {
            Duration::from_secs(1)
        },
        protocol,
    )
    .await;
    Ok(())
}

fn spawn<F: Future<Output = ()> + 'static>(
    connection: &Rc<Connection>,
    protocol: impl FnOnce(Rc<Connection>) -> F + 'static,
) -> tokio::task::JoinHandle<()> {
    let task = tokio::task::spawn_local(account::charged(connection.clone(), protocol));
    let _ = connection.task.set(task.abort_handle());
    task
}

type Established = (TlsStream<Socket>, Option<Identity>);

/// Gives nothing for a peer that leaves without a word, as load balancers' checks do.
async fn handshake(core: &Core, tcp: std::net::TcpStream) -> Result<Option<Established>> {
    let mut tcp = TcpStream::from_std(tcp)?;
    tcp.set_nodelay(true)?;
    let mut first = [0];
    if tcp.peek(&mut first).await.unwrap_or(0) == 0 {
        return Ok(None);
    }
    if first[0].is_ascii_uppercase() {
        tcp.write_all(CLEARTEXT_REPLY).await?;
        close_after_reply(&mut tcp).await;
        bail!("the client used http:// instead of https://");
    }
    let acceptor = core.gate.node().acceptor();
    Ok(Some(acceptor.accept(Socket::new(tcp)?).await.context("the TLS handshake failed")?))
}

const CLEARTEXT_REPLY: &[u8] = b"HTTP/1.1 400 Bad Request\r\nContent-Type: text/plain\r\n\
    Content-Length: 29\r\nConnection: close\r\n\r\nThis port serves HTTPS only.\n";

impl Connection {
    fn log_closing(&self, why: anyhow::Error) {
        if self.core.gate.node().log_limit.allows() {
            tracing::info!(req.ip = %self.address, "connection closed: {why:#}");
        }
    }

    /// Fails if the client leaves a reply unread.
    async fn until_idle(&self) -> Result<()> {
        loop {
            for _ in 0..IDLE_TICKS {
                sleep(TICK).await;
                if self.meter.tick_finds_overdue() {
                    bail!("{} did not read a reply in time", self.holder());
                }
            }
            if !self.was_used.take() && Arc::strong_count(&self.streams) == 1 {
                return Ok(());
            }
        }
    }
}
