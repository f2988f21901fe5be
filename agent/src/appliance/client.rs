//! Calling an appliance's gateway.

use std::io::Write;
use std::net::{IpAddr, SocketAddr, TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use kesbox_policy::Quoted;
use rustls::{ClientConfig, ClientConnection, StreamOwned};

use super::GATEWAY_PORT;
use super::channel::{Channel, Refusal};
use super::protocol::{Change, Code, Fingerprint, Request, Status, Verdict};
use crate::client::CredentialArgs;
use crate::inert::Inert;
use crate::tls::certificate;

const CONNECT_TIME: Duration = Duration::from_secs(10);
/// Long enough to write an update to a slow disk.
const REPLY_TIME: Duration = Duration::from_mins(15);

// Flatten this into every command that calls an appliance.
#[derive(clap::Args)]
#[command(next_help_heading = "Connection")]
pub struct ApplianceArgs {
    /// The appliance, as HOST or HOST:PORT
    #[arg(long, value_name = "ADDRESS", env = "KESBOX_APPLIANCE")]
    appliance: String,

    /// The fingerprint on its console
    #[arg(long, env = "KESBOX_FINGERPRINT")]
    fingerprint: Fingerprint,

    /// The one-time code on its console, while it is new or locked
    #[arg(long, env = "KESBOX_CODE", hide_env_values = true)]
    code: Option<Code>,

    #[command(flatten)]
    credentials: CredentialArgs,
}

#[derive(Clone)]
pub struct Appliance {
    address: String,
    fingerprint: Fingerprint,
    code: Option<Code>,
    tls: Arc<ClientConfig>,
}

impl ApplianceArgs {
    /// Reads the credentials. Each request opens a connection of its own.
    pub fn connect(&self) -> Result<Appliance> {
        Ok(Appliance {
            address: self.appliance.clone(),
            fingerprint: self.fingerprint,
            code: self.code,
            tls: self.credentials.tls_for_a_pinned_server()?.into(),
        })
    }
}

impl Appliance {
    /// The same appliance at another address.
    pub fn at(&self, address: &str) -> Self {
        Self { address: address.to_owned(), ..self.clone() }
    }

    /// Sends a request, and leaves the rest of the conversation to the caller.
    pub fn request(&self, request: &Request) -> Result<Channel> {
        let mut channel = self.open()?;
        channel.send(request)?;
        Ok(channel)
    }

    pub fn status(&self) -> Result<Status> {
        self.request(&Request::Status)?.receive()
    }

    /// Keeps calling until the appliance has confirmed the change or undone it.
    pub fn confirm(&self, change: Change, within: Duration) -> Result<()> {
        let started = Instant::now();
        loop {
            let verdict = self.request(&Request::Confirm(change)).and_then(|mut c| c.receive());
            let obstacle = match verdict {
                Ok(Verdict::Confirmed) => return Ok(()),
                Ok(Verdict::Undone(reason)) => bail!(Refusal(reason)),
                Ok(Verdict::NotYet(reason)) => Inert(reason).to_string(),
                Err(error) => format!("{error:#}"),
            };
            ensure!(
                started.elapsed() < within,
                "could not confirm the change, so the appliance undoes it: {obstacle}"
            );
            sleep(Duration::from_secs(1));
        }
    }

    /// Returns once the appliance has admitted us.
    pub fn open(&self) -> Result<Channel> {
        let address = Quoted(&self.address);
        let mut tls = self.handshake().with_context(|| format!("cannot reach {address}"))?;
        let shown = tls.conn.peer_certificates().and_then(<[_]>::first);
        let shown = certificate::identity_of(shown.context("the server showed no certificate")?)?;
        ensure!(
            Fingerprint::of(&shown) == self.fingerprint,
            "{address} does not have the fingerprint given; compare it with the console's, \
             which changes while the appliance is locked"
        );
        tls.sock.set_read_timeout(Some(REPLY_TIME))?;
        tls.sock.set_write_timeout(Some(REPLY_TIME))?;
        tls.write_all(&self.code.map_or([0; 32], |code| *code.digest().as_bytes()))?;
        let mut channel = Channel::new(tls);
        channel.receive::<()>()?;
        Ok(channel)
    }

    fn handshake(&self) -> Result<StreamOwned<ClientConnection, TcpStream>> {
        let mut attempt = Err(anyhow::anyhow!("the name has no address"));
        for address in resolve(&self.address)? {
            attempt = attempt.or_else(|_| Ok(TcpStream::connect_timeout(&address, CONNECT_TIME)?));
        }
        let mut tcp = attempt?;
        tcp.set_nodelay(true)?;
        tcp.set_read_timeout(Some(CONNECT_TIME))?;
        let mut tls = ClientConnection::new(self.tls.clone(), tcp.peer_addr()?.ip().into())?;
        while tls.is_handshaking() {
            tls.complete_io(&mut tcp)?;
        }
        Ok(StreamOwned::new(tls, tcp))
    }
}

fn resolve(address: &str) -> std::io::Result<std::vec::IntoIter<SocketAddr>> {
    let has_port = address.parse::<IpAddr>().is_err() && address.contains(':');
    if has_port { address.to_socket_addrs() } else { (address, GATEWAY_PORT).to_socket_addrs() }
}
