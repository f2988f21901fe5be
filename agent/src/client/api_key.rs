//! KES's API keys: an Ed25519 seed as text, from which a client makes its own certificate.

use std::net::IpAddr;
use std::str::FromStr;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use ed25519_dalek::SigningKey;
use ed25519_dalek::pkcs8::{DecodePrivateKey, EncodePrivateKey, EncodePublicKey, KeypairBytes};
use kesbox_policy::Identity;
use pkcs8::SecretDocument;
use rcgen::{CertificateParams, DnType, ExtendedKeyUsagePurpose, KeyUsagePurpose, SanType};
use rustls::pki_types::PrivateKeyDer;
use zeroize::Zeroizing;

const PREFIX: &str = "kes:v1:";
const ED25519: u8 = 0;
/// A peer whose clock is behind ours by up to this much accepts a new certificate at once.
const CLOCK_SKEW: Duration = Duration::from_hours(1);

/// A client's whole secret. It has no `Debug` or `Display`, and is wiped when dropped.
pub struct ApiKey(SigningKey);

/// What goes into the self-signed certificate of an API key.
pub struct CertificateSpec {
    /// The identity, if `None`.
    pub common_name: Option<String>,
    pub addresses: Vec<IpAddr>,
    pub host_names: Vec<String>,
    pub lifetime: Duration,
}

impl ApiKey {
    pub fn generate() -> Self {
        Self(SigningKey::from_bytes(&Zeroizing::new(kesbox_keystore::crypto::random())))
    }

    pub fn from_private_key(key: &PrivateKeyDer) -> Result<Self> {
        let key = SigningKey::from_pkcs8_der(key.secret_der());
        key.map(Self).map_err(|_| anyhow!("only an Ed25519 key can be written as an API key"))
    }

    /// The `kes:v1:…` text.
    pub fn expose(&self) -> Zeroizing<String> {
        let bytes = Zeroizing::new([&[ED25519], &self.0.as_bytes()[..]].concat());
        let mut text = Zeroizing::new(String::with_capacity(64));
        text.push_str(PREFIX);
        BASE64_STANDARD.encode_string(&*bytes, &mut text);
        text
    }

    pub fn identity(&self) -> Identity {
        let spki = self.0.verifying_key().to_public_key_der().expect("32 bytes always encode");
        Identity::of_public_key(spki.as_bytes())
    }

    /// PKCS#8 without the public half, the only form that OpenSSL 3.0 reads.
    pub fn to_pkcs8(&self) -> SecretDocument {
        let bytes = KeypairBytes { secret_key: self.0.to_bytes(), public_key: None };
        bytes.to_pkcs8_der().expect("32 bytes always encode")
    }

    /// A certificate that suits both a client and a server.
    pub fn certificate(&self, spec: CertificateSpec) -> Result<rcgen::Certificate> {
        let mut params = CertificateParams::new(spec.host_names).context("not a host name")?;
        params.subject_alt_names.extend(spec.addresses.into_iter().map(SanType::IpAddress));
        let common_name = spec.common_name.unwrap_or_else(|| self.identity().to_string());
        params.distinguished_name.push(DnType::CommonName, common_name);
        params.serial_number = Some(kesbox_keystore::crypto::random::<16>().to_vec().into());
        let now = SystemTime::now();
        params.not_before = (now - CLOCK_SKEW).into();
        params.not_after = (now + spec.lifetime).into();
        params.is_ca = rcgen::IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages =
            vec![ExtendedKeyUsagePurpose::ClientAuth, ExtendedKeyUsagePurpose::ServerAuth];
        let key = Zeroizing::new(rcgen::KeyPair::try_from(self.to_pkcs8().as_bytes())?);
        Ok(params.self_signed(&*key)?)
    }
}

impl FromStr for ApiKey {
    type Err = anyhow::Error;

    /// As in KES's SDK, the prefix may be missing. No error repeats the text.
    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim();
        let bytes = BASE64_STANDARD.decode(text.strip_prefix(PREFIX).unwrap_or(text));
        let bytes = Zeroizing::new(bytes.unwrap_or_default());
        match bytes.split_first().map(|(&kind, seed)| (kind, seed.try_into())) {
            Some((ED25519, Ok(seed))) => Ok(Self(SigningKey::from_bytes(seed))),
            _ => bail!(
                "not an API key, which is {PREFIX}A and 43 more base64 characters; copy it again"
            ),
        }
    }
}

impl Default for CertificateSpec {
    fn default() -> Self {
        let lifetime = Duration::from_hours(90 * 24);
        Self { common_name: None, addresses: Vec::new(), host_names: Vec::new(), lifetime }
    }
}
