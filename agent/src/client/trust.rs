//! Which server certificates a client accepts.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, aws_lc_rs};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::sign::SingleCertAndKey;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
};

use super::credentials::Credentials;
use crate::tls::{certificate, pem};

#[derive(Debug)]
pub(super) enum Trust {
    /// `--insecure`.
    Anyone,
    Authorities {
        certificates: Vec<CertificateDer<'static>>,
        roots: RootCertStore,
    },
}

impl Trust {
    /// The certificates in a file or folder and no others, or without one the system's.
    pub fn authorities(path: Option<&Path>) -> Result<Self> {
        let certificates = match path {
            Some(path) => pem::read_authorities(path)?,
            None => rustls_native_certs::load_native_certs().certs,
        };
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(certificates.iter().cloned());
        Ok(Self::Authorities { certificates, roots })
    }

    pub fn into_tls(self, credentials: &Credentials) -> Result<ClientConfig> {
        let provider = aws_lc_rs::default_provider();
        let verifier =
            Verifier { trust: self, algorithms: provider.signature_verification_algorithms };
        let own = SingleCertAndKey::from(credentials.certified_key.clone());
        Ok(ClientConfig::builder_with_provider(provider.into())
            .with_safe_default_protocol_versions()?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier))
            .with_client_cert_resolver(Arc::new(own)))
    }
}

#[derive(Debug)]
struct Verifier {
    trust: Trust,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        first: &CertificateDer<'_>,
        rest: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let Trust::Authorities { certificates, roots } = &self.trust else {
            return Ok(ServerCertVerified::assertion());
        };
        let parsed = ParsedCertificate::try_from(first)?;
        if certificates.contains(first) {
            // A trusted certificate needs no chain. Building one would refuse the self-signed
            // certificates that OpenSSL marks as authorities, which KES servers often have.
            let expiry =
                certificate::expiry_of(first).map_err(|_| CertificateError::BadEncoding)?;
            if expiry.as_second() < now.as_secs() as i64 {
                return Err(CertificateError::Expired.into());
            }
        } else {
            verify_server_cert_signed_by_trust_anchor(
                &parsed,
                roots,
                rest,
                now,
                self.algorithms.all,
            )?;
        }
        verify_server_name(&parsed, name)?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        first: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        rustls::crypto::verify_tls12_signature(message, first, signed, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        first: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        rustls::crypto::verify_tls13_signature(message, first, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
