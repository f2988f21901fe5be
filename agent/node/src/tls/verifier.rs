//! What a client must prove in the handshake.

use std::collections::HashSet;
use std::sync::Arc;

use parking_lot::Mutex;
use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms};
use rustls::pki_types::{CertificateDer, SubjectPublicKeyInfoDer, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, Error, RootCertStore,
    SignatureScheme,
};
use sha2::{Digest, Sha256};

use super::certificate;

const REMEMBERED_CHAINS: usize = 16_384;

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
    /// Hashes of chains that passed. Checking one again would be half of a handshake's work, and
    /// with the same bytes and authorities, only the date can change the outcome.
    passed: Mutex<HashSet<[u8; 32]>>,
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
            anyhow::Ok(Authorities {
                certificates,
                chains: chains.build()?,
                passed: Mutex::default(),
            })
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
        let chain = || std::iter::once(first).chain(rest);
        let hashes = chain().map(Sha256::digest);
        let hash = hashes.fold(Sha256::new(), Sha256::chain_update).finalize().into();
        let has_passed = trusted.passed.lock().contains(&hash);
        if has_passed && chain().all(|link| certificate::is_in_date(link, now)) {
            return Ok(ClientCertVerified::assertion());
        }
        let verified = trusted.chains.verify_client_cert(first, rest, now)?;
        let mut passed = trusted.passed.lock();
        if passed.len() >= REMEMBERED_CHAINS {
            passed.clear();
        }
        passed.insert(hash);
        Ok(verified)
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

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use rcgen::{
        BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair, date_time_ymd,
    };

    use super::*;

    fn params(name: &str, last_year: i32, is_ca: IsCa) -> CertificateParams {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(rcgen::DnType::CommonName, name);
        params.not_before = date_time_ymd(2020, 1, 1);
        params.not_after = date_time_ymd(last_year, 12, 31);
        params.is_ca = is_ca;
        params
    }

    #[test]
    fn a_chain_that_has_passed_still_needs_every_link_and_every_date() {
        let (key, ca) =
            (|| KeyPair::generate().unwrap(), IsCa::Ca(BasicConstraints::Unconstrained));
        let root = CertifiedIssuer::self_signed(params("root", 2050, ca), key()).unwrap();
        let middle = CertifiedIssuer::signed_by(params("middle", 2030, ca), key(), &root).unwrap();
        let leaf = |year| params("leaf", year, IsCa::NoCa).signed_by(&key(), &middle).unwrap();
        let (short, long) = (leaf(2025), leaf(2040));
        let forged = params("leaf", 2040, IsCa::NoCa).self_signed(&key()).unwrap();

        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let verifier =
            ClientVerifier::new(Some(vec![root.der().clone()]), true, &provider).unwrap();
        let rest = [middle.der().clone()];
        for (first, rest, year, passes) in [
            (&short, &rest[..], 2024, true),
            (&short, &rest, 2024, true),
            (&short, &rest, 2019, false),
            (&short, &rest, 2026, false),
            (&long, &rest, 2026, true),
            (&long, &rest, 2031, false),
            (&long, &[], 2026, false),
            (&forged, &rest, 2026, false),
            (&forged, &rest, 2026, false),
        ] {
            let seconds = date_time_ymd(year, 6, 1).unix_timestamp() as u64;
            let now = UnixTime::since_unix_epoch(Duration::from_secs(seconds));
            assert_eq!(
                verifier.verify_client_cert(first.der(), rest, now).is_ok(),
                passes,
                "{year}"
            );
        }
    }
}
