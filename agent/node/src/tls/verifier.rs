//! What a client must prove in the handshake.

use std::cell::Cell;
use std::collections::HashMap;

use jiff::Timestamp;
use parking_lot::Mutex;
use rustls::client::danger::HandshakeSignatureValid;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{DigitallySignedStruct, DistinguishedName, Error, SignatureScheme};
use sha2::{Digest, Sha256};

use super::authorities::{Authorities, Distrust, Usage};
use super::{signatures, tickets};

const REMEMBERED_CHAINS: usize = 16_384;

tokio::task_local! {
    /// rustls's error decides the alert, and so has no room for the reason. This carries it.
    pub(super) static REFUSAL: Cell<Option<Distrust>>;
}

/// Always demands possession of the first certificate's key; with authorities, also a chain.
#[derive(Debug)]
pub(super) struct ClientVerifier {
    authorities: Option<Authorities>,
    hints: Vec<DistinguishedName>,
    certificate_required: bool,
    /// Hashes of chains that passed, with when, and until when. Checking one again would be half
    /// of a handshake's work, and with the same authorities only the date can change the outcome.
    passed: Mutex<HashMap<[u8; 32], (UnixTime, Timestamp)>>,
}

impl ClientVerifier {
    pub(super) fn new(authorities: Option<Authorities>, certificate_required: bool) -> Self {
        let hints = authorities.as_ref().map(Authorities::subjects).unwrap_or_default();
        Self { authorities, hints, certificate_required, passed: Mutex::default() }
    }

    /// The last second for which the chain is known to be trusted.
    pub(super) fn trusted_until(
        &self,
        first: &CertificateDer,
        rest: &[CertificateDer],
        now: UnixTime,
    ) -> Result<Timestamp, Distrust> {
        let Some(authorities) = &self.authorities else { return Ok(Timestamp::MAX) };
        let hashes = std::iter::once(first).chain(rest).map(Sha256::digest);
        let hash = hashes.fold(Sha256::new(), Sha256::chain_update).finalize().into();
        if let Some(&(checked, end)) = self.passed.lock().get(&hash)
            && checked <= now
            && now.as_secs().cast_signed() <= end.as_second()
        {
            return Ok(end);
        }
        let end = authorities.verify(first, rest, Usage::Client, now)?;
        let mut passed = self.passed.lock();
        if passed.len() >= REMEMBERED_CHAINS {
            passed.clear();
        }
        passed.insert(hash, (now, end));
        Ok(end)
    }
}

impl ClientCertVerifier for ClientVerifier {
    fn client_auth_mandatory(&self) -> bool {
        self.certificate_required
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &self.hints
    }

    fn verify_client_cert(
        &self,
        first: &CertificateDer<'_>,
        rest: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        let Err(distrust) = self.trusted_until(first, rest, now) else {
            tickets::limit_to(first);
            return Ok(ClientCertVerified::assertion());
        };
        let error = distrust.for_the_peer().into();
        let _ = REFUSAL.try_with(|refusal| refusal.set(Some(distrust)));
        Err(error)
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

        let authorities = Authorities::new(vec![root.der().clone()]).unwrap();
        let verifier = ClientVerifier::new(Some(authorities), true);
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
