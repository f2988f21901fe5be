//! The one TLS set-up of every client: the command line, Vault, etcd, S3 and HTTPS.

use std::error::Error as StdError;
use std::io;
use std::iter::successors;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{AlertDescription as Alert, ClientConfig, DigitallySignedStruct, Error};
use rustls::{OtherError, SignatureScheme};

use super::authorities::{Authorities, Distrust, DistrustKind, Usage};
use super::provider::provider;
use super::{aws_lc, certificate, pem, signatures};

/// Which server certificates a client accepts.
#[derive(Debug)]
pub enum Trust {
    /// `--insecure`.
    Anyone,
    Authorities {
        authorities: Authorities,
        /// Expected in place of the name that is connected to.
        name: Option<ServerName<'static>>,
    },
}

impl Trust {
    /// The certificates in a file or folder and no others, or without one the system's.
    pub fn authorities(path: Option<&Path>) -> Result<Self> {
        let authorities = match path {
            Some(path) => Authorities::new(pem::read_authorities(path)?)?,
            None => Authorities::of_the_system(),
        };
        Ok(Self::Authorities { authorities, name: None })
    }

    /// It offers no protocol by ALPN.
    pub fn into_tls(self, own: Option<Arc<CertifiedKey>>) -> Result<ClientConfig> {
        let builder = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(self));
        Ok(match own {
            Some(own) => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(own))),
            None => builder.with_no_client_auth(),
        })
    }
}

impl ServerCertVerifier for Trust {
    fn verify_server_cert(
        &self,
        first: &CertificateDer<'_>,
        rest: &[CertificateDer<'_>],
        connected_to: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let Self::Authorities { authorities, name } = self else {
            return Ok(ServerCertVerified::assertion());
        };
        let refuse = |distrust| Error::Other(OtherError(Arc::new(distrust)));
        authorities.verify(first, rest, Usage::Server, now).map_err(refuse)?;
        let name = name.as_ref().unwrap_or(connected_to);
        if !aws_lc::is_for(first, name) {
            let why = format!(
                "none of its names [{}] covers {}",
                certificate::hosts_of(first),
                name.to_str()
            );
            return Err(refuse(Distrust::of(first, DistrustKind::WrongName, &why)));
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        first: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        signatures::verify_tls12(message, first, signed)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        first: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        signatures::verify_tls13(message, first, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        signatures::schemes()
    }
}

/// The error at the bottom of a chain of causes.
pub fn root_cause<'a>(error: &'a (dyn StdError + 'static)) -> &'a (dyn StdError + 'static) {
    let causes = successors(Some(error), |&error| {
        match (error.downcast_ref::<io::Error>(), error.downcast_ref()) {
            // The `source` of these two skips the error that they wrap.
            (Some(error), _) => error.get_ref().map(|inner| inner as _),
            (_, Some(Error::Other(OtherError(inner)))) => Some(&**inner as _),
            _ => error.source(),
        }
    });
    causes.last().unwrap_or(error)
}

/// Why a connection failed, from either side, in words that name no library's types.
pub fn explain(error: &(dyn StdError + 'static)) -> String {
    let cause = root_cause(error);
    let mut failures =
        successors(Some(error), |&error| error.source()).filter_map(|one| one.downcast_ref());
    if failures.any(|failure: &io::Error| failure.kind() == io::ErrorKind::UnexpectedEof) {
        return "the other side hung up early; if it always does, it may not speak TLS".into();
    }
    let Some(error) = cause.downcast_ref::<Error>() else { return cause.to_string() };
    match error {
        Error::NoCertificatesPresented => "the client sent no certificate",
        Error::AlertReceived(Alert::CertificateRequired) => "the server demands a client certificate",
        Error::AlertReceived(Alert::UnknownCA) => {
            "the other side does not trust the CA of this side's certificate"
        }
        Error::AlertReceived(Alert::CertificateExpired) => {
            "by the other side's clock, this side's certificate or its CA is out of date"
        }
        Error::AlertReceived(
            Alert::BadCertificate
            | Alert::CertificateUnknown
            | Alert::UnsupportedCertificate
            | Alert::CertificateRevoked
            | Alert::DecodeError
            | Alert::DecryptError
            | Alert::AccessDenied,
        ) => "the other side refused this side's certificate; its log may say why",
        Error::AlertReceived(Alert::HandshakeFailure | Alert::ProtocolVersion)
        | Error::PeerIncompatible(_) => {
            "the two sides share no TLS version, cipher or kind of key, or a certificate is missing; \
             kesbox needs TLS 1.3, or 1.2 with ECDHE and GCM or ChaCha20"
        }
        Error::InvalidCertificate(_) => {
            "the other side did not prove that it holds an Ed25519, P-256, P-384, P-521 or RSA key \
             of 2048 to 8192 bits that matches its certificate"
        }
        Error::InvalidMessage(_) => "the other side does not speak TLS on this port",
        Error::NoApplicationProtocol | Error::AlertReceived(Alert::NoApplicationProtocol) => {
            "the two sides share no version of HTTP; etcd needs HTTP/2, also through a proxy"
        }
        Error::AlertReceived(Alert::UnrecognisedName) => "the server has no certificate for this name",
        Error::DecryptError | Error::AlertReceived(Alert::BadRecordMac) => "a message was changed on its way",
        Error::AlertReceived(alert) => {
            return format!("the other side gave up with TLS alert {}; its log may say why", u8::from(*alert));
        }
        _ => return error.to_string(),
    }
    .to_owned()
}
