//! Clients that a policy names by who issues their certificates, so that their keys may change.

use jiff::Timestamp;
use pem::{EncodeConfig, LineEnding, Pem};
use serde::{Deserialize, Serialize};
use x509_parser::prelude::{FromDer, X509Certificate};

use crate::fault::PolicyFault;
use crate::identity::{Digest, Identity};
use crate::text::{MAX_TEXT_LENGTH, Quoted, is_plain_text};

/// No public key begins like this, so no key's hash is the identity of a name.
const DOMAIN: &[u8] = b"kesbox issued client\0";

/// An entry of a policy's `issued`, as people write it.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct IssuedSource {
    /// A URI or a DNS name among the subject alternative names.
    pub name: String,
    /// The CA's certificate in PEM. With its key alone, a client could show a copy of its own
    /// making, without the CA's constraints and dates.
    pub issuer: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub label: Option<String>,
}

/// A checked entry.
#[derive(Debug)]
pub struct IssuedClient {
    /// Made of the issuer's key and the name. All of the client's certificates share it.
    pub identity: Identity,
    pub name: ClientName,
    /// The name, unless the entry has a label.
    pub label: String,
    pub issuer: Issuer,
}

/// A CA's certificate.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Issuer {
    pub der: Vec<u8>,
    pub key: Identity,
    pub subject: String,
    pub expiry: Timestamp,
}

/// A URI, which has a colon, or a DNS name in lower case, which has none. So a certificate cannot
/// pass one off as the other, to get round its CA's constraints on that kind.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct ClientName(String);

impl IssuedSource {
    pub(crate) fn canonical(self) -> Self {
        let name = self.name.trim();
        let as_pem = |der| {
            let layout = EncodeConfig::new().set_line_ending(LineEnding::LF);
            pem::encode_config(&Pem::new("CERTIFICATE", der), layout)
        };
        Self {
            name: ClientName::of_dns(name).map_or_else(|| name.into(), |name| name.0),
            issuer: only_certificate_in(&self.issuer).map_or(self.issuer, as_pem),
            label: self.label.map(|label| label.trim().into()),
        }
    }
}

impl IssuedClient {
    pub fn new(source: &IssuedSource) -> Result<Self, PolicyFault> {
        let refuse = |why| PolicyFault::Issued { name: source.name.clone(), why };
        let name = ClientName::of_uri(&source.name).or_else(|| ClientName::of_dns(&source.name));
        let name = name.ok_or(refuse("is neither a URI nor a DNS name; there are no wildcards"))?;
        let issuer = Issuer::parse(&source.issuer).map_err(refuse)?;
        let label = source.label.clone().unwrap_or_else(|| name.0.clone());
        if !is_plain_text(&label) {
            return Err(PolicyFault::Label(label));
        }
        let hash = Digest::of(&[DOMAIN, issuer.key.as_bytes(), name.0.as_bytes()].concat());
        Ok(Self { identity: Identity::from_bytes(*hash.as_bytes()), name, label, issuer })
    }
}

impl Issuer {
    fn parse(text: &str) -> Result<Self, &'static str> {
        const UNREADABLE: &str = "needs as `issuer` one certificate in PEM, and no other block";
        let der = only_certificate_in(text).ok_or(UNREADABLE)?;
        let Ok(([], parsed)) = X509Certificate::from_der(&der) else { return Err(UNREADABLE) };
        if !parsed.is_ca() {
            return Err("has an `issuer` that is not marked as a CA; give the CA's certificate");
        }
        let end = parsed.validity().not_after.timestamp();
        Ok(Self {
            key: Identity::of_public_key(parsed.public_key().raw),
            subject: parsed.subject().to_string(),
            expiry: Timestamp::from_second(end).unwrap_or(Timestamp::MAX),
            der,
        })
    }
}

impl std::fmt::Display for Issuer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "the CA {} with the key {}", Quoted(&self.subject), self.key)
    }
}

impl ClientName {
    pub fn of_uri(text: &str) -> Option<Self> {
        let (scheme, rest) = text.split_once(':')?;
        let is_valid = text.len() <= MAX_TEXT_LENGTH
            && scheme.starts_with(|c: char| c.is_ascii_alphabetic())
            && scheme.chars().all(|c| c.is_ascii_alphanumeric() || "+-.".contains(c))
            // OpenSSL prints these before a name, and they get copied along.
            && !matches!(scheme, "URI" | "DNS")
            && !rest.is_empty()
            && rest.chars().all(|c| c.is_ascii_graphic() && c != '*');
        is_valid.then(|| Self(text.into()))
    }

    pub fn of_dns(text: &str) -> Option<Self> {
        let is_part = |part: &str| {
            (1..=63).contains(&part.len())
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
        };
        let is_valid = text.len() <= 253
            && text.split('.').all(is_part)
            && text.parse::<std::net::Ipv4Addr>().is_err();
        is_valid.then(|| Self(text.to_ascii_lowercase()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

fn only_certificate_in(text: &str) -> Option<Vec<u8>> {
    let [block] = <[Pem; 1]>::try_from(pem::parse_many(text).ok()?).ok()?;
    let is_alone = text.matches("-----BEGIN").count() == 1;
    (is_alone && block.tag() == "CERTIFICATE").then(|| block.into_contents())
}
