//! Whether a chain of certificates is trusted, and until when. Servers and clients both ask here.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use jiff::Timestamp;
use kesbox_base::inert::{Inert, excerpt};
use kesbox_policy::Identity;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::{CertificateError, DistinguishedName};
use x509_parser::certificate::X509Certificate;
use x509_parser::oid_registry as oid;
use x509_parser::public_key::PublicKey;
use x509_parser::signature_algorithm::SignatureAlgorithm;
use x509_parser::x509::X509Version;

use super::{aws_lc, certificate};

/// From `openssl/x509.h`.
const BAD_SIGNATURE: i32 = 7;
const NOT_YET_VALID: i32 = 9;
const EXPIRED: i32 = 10;
const NO_ISSUER: [i32; 5] = [2, 18, 19, 20, 21];
/// Real chains have two to four. Each one more is work that anyone could ask for.
const LONGEST_CHAIN: usize = 16;

/// Trusted certificates. Each vouches for itself, and if it is a CA, for those that it has signed.
#[derive(Debug, Default)]
pub struct Authorities {
    by_subject: HashMap<Vec<u8>, Vec<CertificateDer<'static>>>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Usage {
    Client,
    Server,
}

/// Why a peer's certificate is refused.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Distrust {
    pub kind: DistrustKind,
    message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum DistrustKind {
    UnknownIssuer,
    OutOfDate,
    WrongName,
    Flawed,
}

impl Authorities {
    pub fn new(certificates: Vec<CertificateDer<'static>>) -> Result<Self> {
        let mut authorities = Self::default();
        certificates.into_iter().try_for_each(|certificate| authorities.add(certificate))?;
        Ok(authorities)
    }

    /// The system's, of which some may be unreadable through no fault of the user's.
    pub fn of_the_system() -> Self {
        let mut authorities = Self::default();
        for certificate in rustls_native_certs::load_native_certs().certs {
            let _ = authorities.add(certificate);
        }
        authorities
    }

    /// Validates a client's chain, which is not empty, up to this CA alone. Returns its end.
    pub(crate) fn vouch_for_client(
        issuer: &[u8],
        chain: &[CertificateDer],
    ) -> Result<Timestamp, Distrust> {
        let unreadable = |_| Distrust::of(&chain[0], DistrustKind::Flawed, "its CA is unreadable");
        let only = Self::new(vec![issuer.to_vec().into()]).map_err(unreadable)?;
        only.verify(&chain[0], &chain[1..], Usage::Client, UnixTime::now())
    }

    pub(super) fn subjects(&self) -> Vec<DistinguishedName> {
        self.by_subject.keys().map(|subject| subject.clone().into()).collect()
    }

    /// Why some of them cannot vouch for clients, for an operator to hear before a client does.
    pub(super) fn flaws(&self) -> Vec<String> {
        let flaw = |der| {
            if let Err(distrust) = check_path(&[der], Usage::Client, UnixTime::now()) {
                return Some(distrust.message);
            }
            let parsed = certificate::parse(der, true).ok()?;
            let may_sign = (parsed.is_ca() || parsed.version() == X509Version::V1)
                && parsed
                    .key_usage()
                    .is_ok_and(|usage| usage.is_none_or(|it| it.value.key_cert_sign()));
            // One that says that it is a client's is there to admit itself.
            let usages = parsed.extended_key_usage().ok().flatten();
            let is_own = !parsed.is_ca()
                && parsed.subject() == parsed.issuer()
                && usages.is_some_and(|usages| usages.value.client_auth);
            let subject = shown(parsed.subject());
            (!may_sign && !is_own)
                .then(|| format!("[{subject}] is not marked as a CA, so it admits only itself"))
        };
        self.by_subject.values().flatten().filter_map(flaw).collect()
    }

    /// Returns when the first certificate on the path that it found expires.
    pub(super) fn verify(
        &self,
        first: &CertificateDer,
        rest: &[CertificateDer],
        usage: Usage,
        now: UnixTime,
    ) -> Result<Timestamp, Distrust> {
        let refuse = |kind, why: &str| Distrust::of(first, kind, why);
        if rest.len() >= LONGEST_CHAIN {
            return Err(refuse(DistrustKind::Flawed, "its chain has more than 16 certificates"));
        }
        let chain: Vec<_> = [first].into_iter().chain(rest).collect();
        let named = |subject: &[u8]| self.by_subject.get(subject).into_iter().flatten();
        let parsed = chain.iter().map(|link| certificate::parse(link, false));
        let parsed = (parsed.collect::<Result<Vec<_>>>())
            .map_err(|_| refuse(DistrustKind::Flawed, "its chain is not valid X.509"))?;
        if named(parsed[0].subject().as_raw()).any(|trusted| trusted == first) {
            return check_path(&[first], usage, now);
        }

        // AWS-LC would try only the first authority of a name, and a renewed one has the same.
        let issuers: HashSet<_> = parsed.iter().map(|link| link.issuer().as_raw()).collect();
        let mut refusal = refuse(DistrustKind::UnknownIssuer, "no trusted CA has signed it");
        for anchor in issuers.into_iter().flat_map(named) {
            let all = [&chain[..], &[anchor]].concat();
            let outcome = match aws_lc::validate(&all, now) {
                Ok(path) => check_path(&Vec::from_iter(path.iter().map(|&at| all[at])), usage, now),
                Err(invalid) => {
                    let kind = match invalid.code {
                        code if NO_ISSUER.contains(&code) || code == BAD_SIGNATURE => continue,
                        EXPIRED | NOT_YET_VALID => DistrustKind::OutOfDate,
                        _ => DistrustKind::Flawed,
                    };
                    Err(Distrust::of_link(first, all[invalid.culprit], kind, &invalid.reason))
                }
            };
            match outcome {
                Ok(end) => return Ok(end),
                Err(distrust) => refusal = std::cmp::max_by_key(refusal, distrust, |why| why.kind),
            }
        }
        Err(refusal)
    }

    fn add(&mut self, der: CertificateDer<'static>) -> Result<()> {
        let subject = certificate::parse(&der, false)?.subject().as_raw().to_vec();
        self.by_subject.entry(subject).or_default().push(der);
        Ok(())
    }
}

/// What RFC 5280 leaves to the application: usages and strength. The dates are checked again
/// because a certificate that is itself trusted has had no validation.
fn check_path(
    path: &[&CertificateDer],
    usage: Usage,
    now: UnixTime,
) -> Result<Timestamp, Distrust> {
    let mut end = Timestamp::MAX;
    for (depth, link) in path.iter().enumerate() {
        let refuse = |kind, why: &str| Distrust::of_link(path[0], link, kind, why);
        let flawed = |why: &str| refuse(DistrustKind::Flawed, why);
        let parsed = certificate::parse(link, true).map_err(|_| flawed("it is not valid X.509"))?;
        let (start, now) = (parsed.validity().not_before.timestamp(), now.as_secs().cast_signed());
        if now < start {
            return Err(refuse(DistrustKind::OutOfDate, "certificate is not yet valid"));
        }
        end = end.min(certificate::expiry(&parsed));
        if now > end.as_second() {
            return Err(refuse(DistrustKind::OutOfDate, "certificate has expired"));
        }
        if !allows(&parsed, usage) {
            let wanted = if usage == Usage::Client { "clientAuth" } else { "serverAuth" };
            return Err(flawed(&format!("its extended key usages do not include {wanted}")));
        }
        if matches!(parsed.public_key().parsed(), Ok(PublicKey::RSA(key)) if key.key_size() < 2048)
        {
            return Err(flawed("its RSA key is shorter than 2048 bits"));
        }
        // Nothing rests on the signature of the trusted certificate.
        if depth + 1 < path.len() && !is_strongly_signed(&parsed) {
            return Err(flawed(
                "it is signed with a weak hash, such as SHA-1; reissue it with SHA-256",
            ));
        }
    }
    Ok(end)
}

fn allows(certificate: &X509Certificate, usage: Usage) -> bool {
    certificate.extended_key_usage().is_ok_and(|listed| {
        listed.is_none_or(|listed| {
            let listed = listed.value;
            listed.any
                || if usage == Usage::Client { listed.client_auth } else { listed.server_auth }
        })
    })
}

fn is_strongly_signed(certificate: &X509Certificate) -> bool {
    let algorithm = &certificate.signature_algorithm;
    if let Ok(SignatureAlgorithm::RSASSA_PSS(settings)) = algorithm.try_into() {
        let strong =
            [oid::OID_NIST_HASH_SHA256, oid::OID_NIST_HASH_SHA384, oid::OID_NIST_HASH_SHA512];
        return strong.contains(settings.hash_algorithm_oid());
    }
    const ML_DSA: [&str; 3] =
        ["2.16.840.1.101.3.4.3.17", "2.16.840.1.101.3.4.3.18", "2.16.840.1.101.3.4.3.19"];
    [
        oid::OID_PKCS1_SHA256WITHRSA,
        oid::OID_PKCS1_SHA384WITHRSA,
        oid::OID_PKCS1_SHA512WITHRSA,
        oid::OID_SIG_ECDSA_WITH_SHA256,
        oid::OID_SIG_ECDSA_WITH_SHA384,
        oid::OID_SIG_ECDSA_WITH_SHA512,
        oid::OID_SIG_ED25519,
    ]
    .contains(&algorithm.algorithm)
        || ML_DSA.contains(&&*algorithm.algorithm.to_id_string())
}

impl Distrust {
    pub(super) fn of(first: &CertificateDer, kind: DistrustKind, why: &str) -> Self {
        let described = certificate::parse(first, false).map(|parsed| {
            let identity = Identity::of_public_key(parsed.public_key().raw);
            let [subject, issuer] = [parsed.subject(), parsed.issuer()].map(shown);
            format!("of [{subject}], issued by [{issuer}] to the identity {identity},")
        });
        let described = described.unwrap_or_else(|_| "that was presented".into());
        Self { kind, message: format!("the certificate {described} is refused: {why}") }
    }

    fn of_link(
        first: &CertificateDer,
        link: &CertificateDer,
        kind: DistrustKind,
        why: &str,
    ) -> Self {
        let Ok(parsed) = certificate::parse(link, false) else { return Self::of(first, kind, why) };
        let mut why = why.to_owned();
        if kind == DistrustKind::OutOfDate {
            let dates = parsed.validity();
            why += &format!(" (it runs from {} to {})", dates.not_before, dates.not_after);
        }
        if link != first {
            why = format!("at its CA [{}]: {why}", shown(parsed.subject()));
        }
        Self::of(first, kind, &why)
    }

    /// Decides the alert that the peer is sent.
    pub(super) fn for_the_peer(&self) -> CertificateError {
        match self.kind {
            DistrustKind::UnknownIssuer => CertificateError::UnknownIssuer,
            DistrustKind::OutOfDate => CertificateError::Expired,
            DistrustKind::WrongName | DistrustKind::Flawed => CertificateError::BadEncoding,
        }
    }
}

/// The peer chose this text.
fn shown(name: &x509_parser::x509::X509Name) -> String {
    Inert(excerpt(&name.to_string())).to_string()
}
