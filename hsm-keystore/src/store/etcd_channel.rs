//! The connection to one member of etcd, over the caller's own TLS set-up.

use std::error::Error;
use std::net::IpAddr;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;
use std::{fmt, io};

use futures_util::future::BoxFuture;
use http::Uri;
use hyper_util::rt::TokioIo;
use rustls::ClientConfig;
use rustls::pki_types::{CertificateDer, ServerName};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tonic::transport::{Channel, Endpoint};

/// etcd hangs up on clients that ping more often than every five seconds.
const PING: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct EtcdTls {
    pub config: Arc<ClientConfig>,
    /// Those that `config` trusts and those that it presents, by which two set-ups are compared.
    pub certificates: [Vec<CertificateDer<'static>>; 2],
    /// Puts a failed handshake into words.
    pub explain: fn(&(dyn Error + 'static)) -> String,
}

#[derive(Clone)]
struct Connector {
    tls: EtcdTls,
    name: ServerName<'static>,
    port: u16,
}

/// Checks the endpoint. It connects at the first call, and again whenever it has to.
pub(super) fn to(
    endpoint: &str,
    tls: Option<&EtcdTls>,
    patience: Duration,
) -> Result<Channel, String> {
    const FORM: &str = "it must have the form https://HOST:PORT";
    let uri: Uri = endpoint.parse().map_err(|_| FORM)?;
    let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
    let is_loopback = host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
    let endpoint = Endpoint::from(uri.clone())
        .connect_timeout(patience)
        .keep_alive_while_idle(true)
        .http2_keep_alive_interval(PING)
        .keep_alive_timeout(patience);
    match (uri.scheme_str(), tls) {
        (Some("https"), Some(tls)) => {
            let mut tls = tls.clone();
            Arc::make_mut(&mut tls.config).alpn_protocols = vec![b"h2".to_vec()];
            let name = host.to_owned().try_into().map_err(|_| FORM)?;
            let port = uri.port_u16().unwrap_or(443);
            Ok(endpoint.connect_with_connector_lazy(Connector { tls, name, port }))
        }
        (Some("https"), None) => Err("https:// needs keystore.etcd.tls.ca".into()),
        (Some("http"), None) if is_loopback => Ok(endpoint.connect_lazy()),
        (Some("http"), None) => Err("http:// is for loopback only; use https://".into()),
        (Some("http"), Some(_)) => Err("keystore.etcd.tls is set, so it must be https://".into()),
        _ => Err(FORM.into()),
    }
}

impl tower::Service<Uri> for Connector {
    type Response = TokioIo<TlsStream<TcpStream>>;
    type Error = io::Error;
    type Future = BoxFuture<'static, io::Result<Self::Response>>;

    fn poll_ready(&mut self, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Uri) -> Self::Future {
        let Self { tls, name, port } = self.clone();
        Box::pin(async move {
            let tcp = TcpStream::connect((&*name.to_str(), port)).await?;
            tcp.set_nodelay(true)?;
            let stream = TlsConnector::from(tls.config).connect(name, tcp).await;
            stream.map(TokioIo::new).map_err(|error| io::Error::other((tls.explain)(&error)))
        })
    }
}

impl PartialEq for EtcdTls {
    fn eq(&self, other: &Self) -> bool {
        self.certificates == other.certificates
    }
}

impl Eq for EtcdTls {}

impl fmt::Debug for EtcdTls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EtcdTls").finish_non_exhaustive()
    }
}
