//! The few facts that we read from a certificate ourselves.

use anyhow::{Result, anyhow};
use jiff::Timestamp;
use kesbox_policy::Identity;
use rustls::pki_types::{CertificateDer, SubjectPublicKeyInfoDer, UnixTime};
use x509_parser::certificate::{X509Certificate, X509CertificateParser};
use x509_parser::nom::Parser;

/// The SHA-256 of the certificate's public key, whatever its version, dates and flags.
pub fn identity_of(certificate: &CertificateDer) -> Result<Identity> {
    Ok(Identity::of_public_key(&public_key_of(certificate)?))
}

pub fn expiry_of(certificate: &CertificateDer) -> Result<Timestamp> {
    let seconds = parse(certificate, false)?.validity().not_after.timestamp();
    // "No expiry" is spelt as the end of the year 9999, a day past the last timestamp.
    Ok(Timestamp::from_second(seconds).unwrap_or(Timestamp::MAX))
}

pub(super) fn public_key_of<'a>(
    certificate: &'a CertificateDer,
) -> Result<SubjectPublicKeyInfoDer<'a>> {
    Ok(parse(certificate, false)?.tbs_certificate.subject_pki.raw.into())
}

pub(super) fn is_in_date(certificate: &CertificateDer, now: UnixTime) -> bool {
    parse(certificate, false).is_ok_and(|certificate| {
        let validity = certificate.validity();
        (validity.not_before.timestamp()..=validity.not_after.timestamp())
            .contains(&now.as_secs().cast_signed())
    })
}

/// Whether the certificate is in date, and its usages, if it lists any, include a client's.
pub(super) fn suits_a_client_now(certificate: &CertificateDer) -> Result<bool> {
    let certificate = parse(certificate, true)?;
    let usage = certificate.extended_key_usage()?;
    Ok(certificate.validity().is_valid() && usage.is_none_or(|usage| usage.value.client_auth))
}

/// Whether the certificate has a subject alternative name, without which no client accepts it.
pub(super) fn names_a_host(certificate: &CertificateDer) -> Result<bool> {
    Ok(parse(certificate, true)?.subject_alternative_name()?.is_some())
}

fn parse<'a>(certificate: &'a CertificateDer, extensions: bool) -> Result<X509Certificate<'a>> {
    match X509CertificateParser::new().with_deep_parse_extensions(extensions).parse(certificate) {
        Ok(([], certificate)) => Ok(certificate),
        _ => Err(anyhow!("the certificate is not valid X.509")),
    }
}
