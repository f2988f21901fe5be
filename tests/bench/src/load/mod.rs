//! The load generator: closed loops on one thread.
//!
//! It writes HTTP itself, from bytes made in advance, because a general client costs more for
//! each request than the server does, and would leave it idle.

mod hpack;
mod http1;
mod http2;

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use hdrhistogram::Histogram;
use kesbox_harness::{PATIENCE, Protocol};
use rustls::client::Resumption;
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, HandshakeKind};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::task::{JoinSet, LocalSet};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;

use crate::calls::{Api, Call};
use crate::scenario::Transport;
use crate::system;

const WARM_UP: Duration = Duration::from_millis(300);
const MEMORY_SAMPLING: Duration = Duration::from_millis(50);
const HANDSHAKES_AT_ONCE: usize = 8;
const PAUSE: Duration = Duration::from_millis(1);

type Stream = tokio_rustls::client::TlsStream<TcpStream>;

/// A server as its clients and the kernel see it.
#[derive(Clone)]
pub struct Endpoint {
    /// `HOST:PORT`.
    pub address: String,
    pub tls: ClientConfig,
    pub api: Api,
    /// Empty if they are unknown.
    pub pids: Vec<u32>,
}

/// One run, after its warm-up.
pub struct Sample {
    pub requests: u64,
    pub elapsed: Duration,
    pub cpu: Duration,
    pub p50: Duration,
    pub p99: Duration,
    /// The highest resident memory, and the highest anonymous part of it.
    pub peak_kib: u64,
    pub anonymous_kib: u64,
}

/// Calls that are sent in turn, over and over, and the record of their replies.
pub struct Load {
    endpoint: Endpoint,
    calls: Vec<Call>,
    /// Each call as an HTTP/1.1 request.
    http1: Vec<Vec<u8>>,
    turn: Cell<usize>,
    running: Cell<bool>,
    nanoseconds: RefCell<Histogram<u64>>,
}

impl Load {
    pub fn new(endpoint: Endpoint, calls: Vec<Call>) -> Result<Rc<Self>> {
        let http1 = calls.iter().map(|call| http1::encode(&endpoint, call)).collect();
        let nanoseconds = Histogram::new_with_max(PATIENCE.as_nanos() as u64, 3)?.into();
        Ok(Rc::new(Self {
            endpoint,
            calls,
            http1,
            turn: 0.into(),
            running: false.into(),
            nanoseconds,
        }))
    }

    /// Any wrong reply or broken connection fails the run.
    pub fn run(self: &Rc<Self>, transport: Transport, duration: Duration) -> Result<Sample> {
        self.run_until(transport, duration, |_| false)
    }

    /// Ends early once `is_done`, which is told the number of replies from the warm-up's end on.
    #[tokio::main(flavor = "current_thread")]
    pub async fn run_until(
        self: &Rc<Self>,
        transport: Transport,
        longest: Duration,
        is_done: impl FnMut(u64) -> bool,
    ) -> Result<Sample> {
        self.running.set(true);
        let run = async {
            let mut loops = JoinSet::new();
            let count = match transport {
                Transport::Http2 { .. } | Transport::Quiet => 1,
                Transport::Http1 { connections } | Transport::Trickle { connections } => {
                    connections
                }
                Transport::Handshakes { .. } => HANDSHAKES_AT_ONCE,
            };
            for _ in 0..count {
                loops.spawn_local(self.clone().repeat(transport));
            }
            let all_end = async {
                while let Some(ended) = loops.join_next().await {
                    ended??;
                }
                anyhow::Ok(())
            };
            Ok(tokio::try_join!(self.watch(longest, is_done), all_end)?.0)
        };
        let run = LocalSet::new().run_until(timeout(longest + PATIENCE, run)).await;
        run.context("the server stopped answering")?
    }

    /// The time for the next `count` calls, sent all at once on an open HTTP/2 connection.
    #[tokio::main(flavor = "current_thread")]
    pub async fn burst(&self, count: usize) -> Result<Duration> {
        let burst = async {
            let tls = self.connector(Protocol::Http2, Resumption::disabled());
            let mut stream = self.connect(&tls).await?;
            let started = Instant::now();
            http2::repeat(&mut stream, self, count).await.map(|()| started.elapsed())
        };
        timeout(PATIENCE, burst).await.context("the server stopped answering")?
    }

    /// The memory, in KiB, of a connection that has made one request: on HTTP/1.1, on HTTP/2.
    #[tokio::main(flavor = "current_thread")]
    pub async fn idle_cost(&self, connections: usize) -> Result<[f64; 2]> {
        // All stay open to the end, so that none takes over the memory of another.
        let mut open = Vec::new();
        let mut costs = [0.0; 2];
        for (protocol, cost) in [Protocol::Http1, Protocol::Http2].into_iter().zip(&mut costs) {
            let before = system::resident_kib(&self.endpoint.pids)?;
            let tls = self.connector(protocol, Resumption::disabled());
            for _ in 0..connections {
                let request = async {
                    let mut stream = self.connect(&tls).await?;
                    match protocol {
                        Protocol::Http1 => {
                            http1::exchange(&mut stream, self, &mut Vec::new()).await?
                        }
                        Protocol::Http2 => http2::repeat(&mut stream, self, 1).await?,
                    }
                    anyhow::Ok(stream)
                };
                open.push(
                    timeout(PATIENCE, request).await.context("the server stopped answering")??,
                );
            }
            let grown = system::resident_kib(&self.endpoint.pids)?.saturating_sub(before);
            *cost = grown as f64 / connections as f64;
        }
        Ok(costs)
    }

    async fn watch(
        &self,
        longest: Duration,
        mut is_done: impl FnMut(u64) -> bool,
    ) -> Result<Sample> {
        let pids = &self.endpoint.pids;
        sleep(WARM_UP).await;
        self.nanoseconds.borrow_mut().reset();
        let (started, cpu_before) = (Instant::now(), system::cpu_time(pids)?);
        let (mut peak_kib, mut anonymous_kib) = (0, 0);
        let replies = || self.nanoseconds.borrow().len();
        while !(is_done(replies()) || started.elapsed() >= longest) || replies() == 0 {
            sleep(MEMORY_SAMPLING).await;
            peak_kib = peak_kib.max(system::resident_kib(pids)?);
            anonymous_kib = anonymous_kib.max(system::anonymous_kib(pids)?);
        }
        let (elapsed, cpu) = (started.elapsed(), system::cpu_time(pids)? - cpu_before);
        self.running.set(false);
        let times = self.nanoseconds.borrow();
        let [p50, p99] =
            [0.5, 0.99].map(|share| Duration::from_nanos(times.value_at_quantile(share)));
        Ok(Sample { requests: times.len(), elapsed, cpu, p50, p99, peak_kib, anonymous_kib })
    }

    async fn repeat(self: Rc<Self>, transport: Transport) -> Result<()> {
        let protocol = match transport {
            Transport::Http2 { .. } => Protocol::Http2,
            _ => Protocol::Http1,
        };
        let resumed = transport == Transport::Handshakes { resumed: true };
        let sessions = if resumed { Resumption::default() } else { Resumption::disabled() };
        let tls = self.connector(protocol, sessions);
        let mut stream = self.connect(&tls).await?;
        if let Transport::Http2 { streams } = transport {
            return http2::repeat(&mut stream, &self, streams).await;
        }
        let mut buffer = Vec::new();
        // Tickets for resuming arrive with the first reply.
        http1::exchange(&mut stream, &self, &mut buffer).await?;
        while self.running.get() {
            if transport == Transport::Quiet {
                sleep(PAUSE).await;
            }
            let started = Instant::now();
            if let Transport::Handshakes { .. } = transport {
                stream.shutdown().await?;
                stream = self.connect(&tls).await?;
                let kind = stream.get_ref().1.handshake_kind();
                ensure!(
                    resumed == (kind == Some(HandshakeKind::Resumed)),
                    "the handshake was {kind:?}"
                );
            }
            match transport {
                Transport::Trickle { .. } => {
                    http1::trickle(&mut stream, &self, &mut buffer).await?
                }
                _ => http1::exchange(&mut stream, &self, &mut buffer).await?,
            }
            self.record(started);
        }
        Ok(stream.shutdown().await?)
    }

    fn connector(&self, protocol: Protocol, sessions: Resumption) -> TlsConnector {
        let mut tls = self.endpoint.tls.clone();
        tls.alpn_protocols = vec![protocol.alpn().to_vec()];
        tls.resumption = sessions;
        Arc::new(tls).into()
    }

    async fn connect(&self, tls: &TlsConnector) -> Result<Stream> {
        let address = &self.endpoint.address;
        let host = address.rsplit_once(':').context("the address has no port")?.0;
        let name = ServerName::try_from(host.trim_matches(['[', ']']).to_owned())?;
        let tcp = TcpStream::connect(address).await?;
        tcp.set_nodelay(true)?;
        Ok(tls.connect(name, tcp).await?)
    }

    /// The index of the call whose turn it is.
    fn next_call(&self) -> usize {
        self.turn.replace((self.turn.get() + 1) % self.calls.len())
    }

    fn record(&self, started: Instant) {
        self.nanoseconds.borrow_mut().saturating_record(started.elapsed().as_nanos() as u64);
    }
}
