//! The server's side of the handshake, which ends with the client's identity.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use jiff::{SignedDuration, Timestamp};
use kesbox_policy::Identity;
use rustls::crypto::aws_lc_rs;
use rustls::pki_types::UnixTime;
use rustls::server::danger::ClientCertVerifier;
use rustls::{HandshakeKind, ServerConfig};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;
use zeroize::Zeroizing;

use super::verifier::ClientVerifier;
use super::{certificate, pem};

pub const HTTP2: &[u8] = b"h2";
/// How long before a certificate's end the warnings begin.
pub const EXPIRY_WARNING: SignedDuration = SignedDuration::from_hours(30 * 24);

pub struct TlsSettings {
    pub key: PathBuf,
    pub cert: PathBuf,
    pub password: Option<Zeroizing<String>>,
    /// Where clients' chains must lead. `None` is `tls.auth: off`.
    pub client_ca: Option<PathBuf>,
    /// False when some route is open to probes that have no certificate.
    pub certificate_required: bool,
}

/// A new acceptor has new ticket keys, so no session outlives the settings that admitted it.
pub struct Acceptor {
    tls: TlsAcceptor,
    verifier: Arc<ClientVerifier>,
    /// When the first certificate in the server's chain expires.
    pub expiry: Timestamp,
    /// When the last of the client authorities expires.
    pub ca_expiry: Option<Timestamp>,
    /// The client authorities' public keys, for the audit log. `None` is `tls.auth: off`.
    pub authorities: Option<Vec<Identity>>,
}

impl Acceptor {
    pub fn load(settings: &TlsSettings) -> Result<Self> {
        let cert = settings.cert.display();
        let chain = pem::read_certificates(&settings.cert).context("tls.cert")?;
        ensure!(
            certificate::names_a_host(&chain[0]).with_context(|| format!("tls.cert: {cert}"))?,
            "tls.cert: the first certificate in {cert} has no DNS or IP subject alternative name; \
             put the server's own certificate first, or reissue it with its names"
        );
        let password =
            || settings.password.clone().context("the key is encrypted; set tls.password");
        let key = pem::read_private_key(&settings.key, password).context("tls.key")?;
        let authorities = settings.client_ca.as_deref().map(pem::read_authorities);
        let authorities = authorities.transpose().context("tls.ca")?;

        let expiries = |certificates: &[_]| {
            certificates.iter().map(certificate::expiry_of).collect::<Result<Vec<_>>>()
        };
        let expiry =
            expiries(&chain).context("tls.cert")?.into_iter().fold(Timestamp::MAX, Ord::min);
        let ca_expiry = expiries(authorities.as_deref().unwrap_or_default()).context("tls.ca")?;
        let identities = |all: &[_]| all.iter().map(certificate::identity_of).collect();
        let identities: Option<Result<_>> = authorities.as_deref().map(identities);

        let provider = Arc::new(aws_lc_rs::default_provider());
        let verifier = ClientVerifier::new(authorities, settings.certificate_required, &provider);
        let verifier = Arc::new(verifier.context("tls.ca")?);
        let mut config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(verifier.clone())
            .with_single_cert(chain, key)
            .with_context(|| {
                format!("tls.key: {} is not the key of {cert}", settings.key.display())
            })?;
        config.alpn_protocols = vec![HTTP2.to_vec(), b"http/1.1".to_vec()];
        config.ticketer = aws_lc_rs::Ticketer::new()?;
        let tls = Arc::new(config).into();
        let (ca_expiry, authorities) = (ca_expiry.into_iter().max(), identities.transpose()?);
        Ok(Self { tls, verifier, expiry, ca_expiry, authorities })
    }

    /// When the certificates end, each with the name of its setting.
    pub fn expiries(&self) -> impl Iterator<Item = (&'static str, Timestamp)> + use<> {
        [("tls.cert", self.expiry)].into_iter().chain(self.ca_expiry.map(|end| ("tls.ca", end)))
    }

    /// Completes the handshake. There is no identity when a probe sent no certificate.
    pub async fn accept<Tcp: AsyncRead + AsyncWrite + Unpin>(
        &self,
        tcp: Tcp,
    ) -> Result<(TlsStream<Tcp>, Option<Identity>)> {
        let stream = self.tls.accept(tcp).await?;
        let session = stream.get_ref().1;
        let Some([first, rest @ ..]) = session.peer_certificates() else {
            return Ok((stream, None));
        };
        // Each resumption earns a new ticket, which could carry a certificate past its expiry.
        if session.handshake_kind() == Some(HandshakeKind::Resumed) {
            self.verifier.verify_client_cert(first, rest, UnixTime::now())?;
        }
        let identity = certificate::identity_of(first)?;
        Ok((stream, Some(identity)))
    }
}
