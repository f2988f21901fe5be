//! What a client must prove in the handshake.

use std::sync::Arc;

use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms};
use rustls::pki_types::{CertificateDer, SubjectPublicKeyInfoDer, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, Error, RootCertStore,
    SignatureScheme,
};

use super::certificate;

/// Always demands possession of the first certificate's key; with authorities, also a chain.
#[derive(Debug)]
pub(super) struct ClientVerifier {
    authorities: Option<Authorities>,
    certificate_required: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

#[derive(Debug)]
struct Authorities {
    certificates: Vec<CertificateDer<'static>>,
    chains: Arc<dyn ClientCertVerifier>,
}

impl ClientVerifier {
    pub(super) fn new(
        authorities: Option<Vec<CertificateDer<'static>>>,
        certificate_required: bool,
        provider: &Arc<CryptoProvider>,
    ) -> anyhow::Result<Self> {
        let authorities = authorities.map(|certificates| {
            let mut roots = RootCertStore::empty();
            certificates.iter().try_for_each(|certificate| roots.add(certificate.clone()))?;
            let chains =
                WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
            anyhow::Ok(Authorities { certificates, chains: chains.build()? })
        });
        Ok(Self {
            authorities: authorities.transpose()?,
            certificate_required,
            algorithms: provider.signature_verification_algorithms,
        })
    }
}

impl ClientCertVerifier for ClientVerifier {
    fn client_auth_mandatory(&self) -> bool {
        self.certificate_required
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        self.authorities.as_ref().map_or(&[], |trusted| trusted.chains.root_hint_subjects())
    }

    fn verify_client_cert(
        &self,
        first: &CertificateDer<'_>,
        rest: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        let Some(trusted) = &self.authorities else { return Ok(ClientCertVerified::assertion()) };
        // A self-signed certificate listed in `tls.ca` is its own chain, even when it is marked
        // as an authority, as OpenSSL marks them by default.
        if trusted.certificates.contains(first)
            && certificate::suits_a_client_now(first).unwrap_or(false)
        {
            return Ok(ClientCertVerified::assertion());
        }
        trusted.chains.verify_client_cert(first, rest, now)
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        first: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let public_key = public_key(first)?;
        let key = webpki::RawPublicKeyEntity::try_from(&public_key)
            .map_err(|_| CertificateError::BadEncoding)?;
        // In TLS 1.2 a scheme does not fix the curve, so it stands for several algorithms.
        let schemes = self.algorithms.mapping.iter().filter(|(scheme, _)| *scheme == signed.scheme);
        schemes
            .flat_map(|(_, algorithms)| algorithms.iter())
            .any(|algorithm| key.verify_signature(*algorithm, message, signed.signature()).is_ok())
            .then(HandshakeSignatureValid::assertion)
            .ok_or(CertificateError::BadSignature.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        first: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let key = public_key(first)?;
        rustls::crypto::verify_tls13_signature_with_raw_key(message, &key, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

/// Signatures are checked against the very bytes that the identity hashes.
fn public_key<'a>(first: &'a CertificateDer) -> Result<SubjectPublicKeyInfoDer<'a>, Error> {
    certificate::public_key_of(first).map_err(|_| CertificateError::BadEncoding.into())
}
