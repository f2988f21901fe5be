//! A peer's proof that it holds its certificate's key.
//!
//! It is checked against the very bytes that the identity hashes. rustls's own functions would
//! parse the certificate again, and refuse version 1 and critical policies.

use rustls::client::danger::HandshakeSignatureValid;
use rustls::pki_types::{CertificateDer, SubjectPublicKeyInfoDer};
use rustls::{CertificateError, DigitallySignedStruct, Error, SignatureScheme};

use super::certificate;
use super::provider::provider;

pub(super) fn verify_tls12(
    message: &[u8],
    first: &CertificateDer,
    signed: &DigitallySignedStruct,
) -> Result<HandshakeSignatureValid, Error> {
    let public_key = public_key(first)?;
    let key = webpki::RawPublicKeyEntity::try_from(&public_key)
        .map_err(|_| CertificateError::BadEncoding)?;
    // In TLS 1.2 a scheme does not fix the curve, so it stands for several algorithms.
    let schemes = provider().signature_verification_algorithms.mapping.iter();
    schemes
        .filter(|(scheme, _)| *scheme == signed.scheme)
        .flat_map(|(_, algorithms)| algorithms.iter())
        .any(|algorithm| key.verify_signature(*algorithm, message, signed.signature()).is_ok())
        .then(HandshakeSignatureValid::assertion)
        .ok_or(CertificateError::BadSignature.into())
}

pub(super) fn verify_tls13(
    message: &[u8],
    first: &CertificateDer,
    signed: &DigitallySignedStruct,
) -> Result<HandshakeSignatureValid, Error> {
    let (key, algorithms) = (public_key(first)?, provider().signature_verification_algorithms);
    rustls::crypto::verify_tls13_signature_with_raw_key(message, &key, signed, &algorithms)
}

pub(super) fn schemes() -> Vec<SignatureScheme> {
    provider().signature_verification_algorithms.supported_schemes()
}

fn public_key<'a>(first: &'a CertificateDer) -> Result<SubjectPublicKeyInfoDer<'a>, Error> {
    certificate::public_key_of(first).map_err(|_| CertificateError::BadEncoding.into())
}
