//! The few facts that we read from a certificate ourselves.

use std::collections::HashSet;
use std::net::{Ipv4Addr, Ipv6Addr};

use anyhow::{Result, anyhow};
use jiff::Timestamp;
use kesbox_base::inert::{Inert, excerpt};
use kesbox_policy::{ClientName, Identity};
use rustls::pki_types::{CertificateDer, SubjectPublicKeyInfoDer};
use x509_parser::certificate::{X509Certificate, X509CertificateParser};
use x509_parser::extensions::GeneralName;
use x509_parser::nom::Parser;
use x509_parser::objects::{oid_registry, oid2sn};
use x509_parser::public_key::PublicKey;

/// The SHA-256 of the certificate's public key, whatever its version, dates and flags.
pub fn identity_of(certificate: &CertificateDer) -> Result<Identity> {
    Ok(Identity::of_public_key(&public_key_of(certificate)?))
}

pub fn expiry_of(certificate: &CertificateDer) -> Result<Timestamp> {
    Ok(expiry(&parse(certificate, false)?))
}

/// The URIs and DNS names that it claims. A common name is neither.
pub(crate) fn client_names_of(certificate: &CertificateDer) -> HashSet<ClientName> {
    let Ok(certificate) = parse(certificate, true) else { return HashSet::new() };
    let listed = certificate.subject_alternative_name().ok().flatten();
    let names = listed.iter().flat_map(|listed| &listed.value.general_names);
    let names = names.filter_map(|name| match name {
        GeneralName::URI(uri) => ClientName::of_uri(uri),
        GeneralName::DNSName(host) => ClientName::of_dns(host),
        _ => None,
    });
    names.collect()
}

/// Whom the certificates claim to be issued by.
pub(crate) fn issuers_in(chain: &[CertificateDer]) -> HashSet<String> {
    chain.iter().filter_map(|link| Some(parse(link, false).ok()?.issuer().to_string())).collect()
}

pub(super) fn expiry(certificate: &X509Certificate) -> Timestamp {
    let seconds = certificate.validity().not_after.timestamp();
    // "No expiry" is spelt as the end of the year 9999, a day past the last timestamp.
    Timestamp::from_second(seconds).unwrap_or(Timestamp::MAX)
}

pub(super) fn public_key_of<'a>(
    certificate: &'a CertificateDer,
) -> Result<SubjectPublicKeyInfoDer<'a>> {
    Ok(parse(certificate, false)?.tbs_certificate.subject_pki.raw.into())
}

/// For messages: the DNS names and addresses that it lists.
pub(super) fn hosts_of(certificate: &CertificateDer) -> String {
    let Ok(certificate) = parse(certificate, true) else { return String::new() };
    let listed = certificate.subject_alternative_name().ok().flatten();
    let names = listed.iter().flat_map(|listed| &listed.value.general_names);
    let hosts = names.filter_map(|name| match *name {
        GeneralName::DNSName(name) => Some(name.to_owned()),
        GeneralName::IPAddress(&[a, b, c, d]) => Some(Ipv4Addr::new(a, b, c, d).to_string()),
        GeneralName::IPAddress(bytes) => {
            Some(Ipv6Addr::from_octets(bytes.try_into().ok()?).to_string())
        }
        _ => None,
    });
    Inert(excerpt(&Vec::from_iter(hosts).join(", "))).to_string()
}

/// For messages, such as "a 1024-bit RSA key".
pub(super) fn kind_of_key(certificate: &CertificateDer) -> String {
    let Ok(certificate) = parse(certificate, false) else { return "an unreadable key".into() };
    let key = certificate.public_key();
    if let Ok(PublicKey::RSA(rsa)) = key.parsed() {
        return format!("a {}-bit RSA key", rsa.key_size());
    }
    let curve = key.algorithm.parameters.as_ref().and_then(|curve| curve.as_oid().ok());
    let kind = curve.as_ref().unwrap_or(&key.algorithm.algorithm);
    let name = oid2sn(kind, oid_registry()).map_or_else(|_| kind.to_id_string(), Into::into);
    format!("a key of the kind {name}")
}

/// Whether the certificate has a subject alternative name, without which no client accepts it.
pub(super) fn names_a_host(certificate: &CertificateDer) -> Result<bool> {
    Ok(parse(certificate, true)?.subject_alternative_name()?.is_some())
}

pub(super) fn parse<'a>(
    certificate: &'a CertificateDer,
    extensions: bool,
) -> Result<X509Certificate<'a>> {
    match X509CertificateParser::new().with_deep_parse_extensions(extensions).parse(certificate) {
        Ok(([], certificate)) => Ok(certificate),
        _ => Err(anyhow!("the certificate is not valid X.509")),
    }
}
