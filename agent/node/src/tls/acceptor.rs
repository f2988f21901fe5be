//! The server's side of the handshake, which ends with the client's identity.

use std::cell::Cell;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use jiff::{SignedDuration, Timestamp};
use kesbox_policy::Identity;
use rustls::ServerConfig;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::NoServerSessionStorage;
use rustls::server::danger::ClientCertVerifier;
use rustls::sign::SingleCertAndKey;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;
use tokio_util::sync::CancellationToken;
use zeroize::Zeroizing;

use super::authorities::{Authorities, Distrust, DistrustKind};
use super::provider::{provider, ticketer};
use super::tickets::{RESUMABLE_UNTIL, Tickets};
use super::verifier::{ClientVerifier, REFUSAL};
use super::{Term, certificate, client, key_pair, pem};

pub const HTTP2: &[u8] = b"h2";

/// Timers stand still while the machine is suspended, and do not follow a clock that is set.
const LOOK_AT_THE_CLOCK: Duration = Duration::from_secs(15);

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
    retired: CancellationToken,
    /// When the first certificate in the server's chain expires.
    pub expiry: Timestamp,
    /// When the last of the client authorities expires.
    pub ca_expiry: Option<Timestamp>,
    pub ca_flaws: Vec<String>,
    /// The client authorities' public keys, for the audit log. `None` is `tls.auth: off`.
    pub authorities: Option<Vec<Identity>>,
    /// The same keys with their certificates' terms, since some may be clients' own.
    pub(crate) terms: Vec<(Identity, Term)>,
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
        let key =
            Zeroizing::new(pem::read_private_key(&settings.key, password).context("tls.key")?);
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

        let term = |own| certificate::identity_of(own).ok().zip(Term::of(own).ok());
        let terms = authorities.iter().flatten().filter_map(term).collect();

        let own = key_pair::new(chain, &key)
            .with_context(|| format!("tls.key: {} and {cert}", settings.key.display()))?;
        let trusted = authorities.map(Authorities::new).transpose().context("tls.ca")?;
        let ca_flaws = trusted.iter().flat_map(Authorities::flaws).collect();
        let verifier = Arc::new(ClientVerifier::new(trusted, settings.certificate_required));
        let mut config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(verifier.clone())
            .with_cert_resolver(Arc::new(SingleCertAndKey::from(own)));
        config.alpn_protocols = vec![HTTP2.to_vec(), b"http/1.1".to_vec()];
        config.ticketer = Arc::new(Tickets(ticketer()?));
        // Each handshake earns the next, and a second would add a twentieth to its cost.
        config.send_tls13_tickets = 1;
        // A session that is resumed by its ID would escape the tickets' limit.
        config.session_storage = Arc::new(NoServerSessionStorage {});
        let tls = Arc::new(config).into();
        let (ca_expiry, authorities) = (ca_expiry.into_iter().max(), identities.transpose()?);
        Ok(Self {
            tls,
            verifier,
            retired: CancellationToken::new(),
            expiry,
            ca_expiry,
            ca_flaws,
            authorities,
            terms,
        })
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
        let handshake = async {
            self.tls.accept(tcp).await.map_err(|error| match REFUSAL.with(Cell::take) {
                Some(distrust) => with_remedy(distrust),
                None => anyhow!(client::explain(&error)),
            })
        };
        let handshake = RESUMABLE_UNTIL.scope(i64::MAX.into(), handshake);
        let stream = REFUSAL.scope(Cell::default(), handshake).await?;
        let chain = stream.get_ref().1.peer_certificates().unwrap_or_default();
        // A resumed session has had no check, and its ticket may outlive a CA on the path.
        self.trusted_until(chain)?;
        let identity = chain.first().map(certificate::identity_of).transpose()?;
        Ok((stream, identity))
    }

    /// Waits until the chain of an open connection is no longer trusted, and says why. `current`
    /// gives the acceptor that is in force.
    pub async fn until_distrusted(
        chain: &[CertificateDer<'_>],
        current: impl Fn() -> Arc<Self>,
    ) -> anyhow::Error {
        loop {
            let acceptor = current();
            let end = match acceptor.trusted_until(chain) {
                Ok(end) => end,
                Err(why) => return why,
            };
            let expiry = async {
                // A certificate is valid through its last second.
                let left = || end.duration_since(Timestamp::now()) + SignedDuration::from_secs(1);
                while let Ok(left) = Duration::try_from(left()) {
                    tokio::time::sleep(left.min(LOOK_AT_THE_CLOCK)).await;
                }
            };
            acceptor.retired.run_until_cancelled(expiry).await;
        }
    }

    /// Has every open connection checked again. Call it once another acceptor is in force.
    pub fn retire(&self) {
        self.retired.cancel();
    }

    pub(crate) fn trusted_until(&self, chain: &[CertificateDer]) -> Result<Timestamp> {
        let [first, rest @ ..] = chain else {
            ensure!(!self.verifier.client_auth_mandatory(), "the client sent no certificate");
            return Ok(Timestamp::MAX);
        };
        self.verifier.trusted_until(first, rest, UnixTime::now()).map_err(with_remedy)
    }
}

fn with_remedy(distrust: Distrust) -> anyhow::Error {
    match distrust.kind {
        DistrustKind::UnknownIssuer => anyhow!(
            "{distrust}; `tls.auth: on` admits only what `tls.ca` holds or has signed, \
             and an API key needs `tls.auth: off`"
        ),
        _ => distrust.into(),
    }
}
