//! The key and certificate that a client presents.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use kesbox_policy::Identity;
use rustls::crypto::aws_lc_rs::sign::any_supported_type;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use zeroize::Zeroizing;

use super::{ApiKey, CertificateSpec};
use crate::tls::{certificate, pem};

/// MinIO's own variable for the same purpose.
pub const KEY_PASSWORD_VARIABLE: &str = "MINIO_KMS_KES_KEY_PASSWORD";

pub(super) struct Credentials {
    pub identity: Identity,
    pub certified_key: Arc<CertifiedKey>,
}

impl Credentials {
    pub fn from_api_key(key: &ApiKey) -> Result<Self> {
        let certificate = key.certificate(CertificateSpec::default())?;
        let pkcs8 = key.to_pkcs8();
        Self::new(vec![certificate.into()], &PrivateKeyDer::Pkcs8(pkcs8.as_bytes().into()))
    }

    pub fn from_files(cert_file: &Path, key_file: &Path) -> Result<Self> {
        let chain = pem::read_certificates(cert_file)?;
        let key = pem::read_private_key(key_file, || key_password("Password of the client key: "))?;
        Self::new(chain, &Zeroizing::new(key))
            .with_context(|| format!("{} and {}", cert_file.display(), key_file.display()))
    }

    fn new(chain: Vec<CertificateDer<'static>>, key: &PrivateKeyDer) -> Result<Self> {
        let identity = certificate::identity_of(&chain[0])?;
        let key = any_supported_type(key).context("use an Ed25519, ECDSA or RSA key")?;
        // rustls has a check of its own, but it refuses the version 1 certificates that
        // `openssl x509 -req` makes and KES accepts.
        ensure!(
            key.public_key().is_some_and(|spki| Identity::of_public_key(&spki) == identity),
            "the key does not belong to the first certificate; give the two files of one pair"
        );
        Ok(Self { identity, certified_key: Arc::new(CertifiedKey::new(chain, key)) })
    }
}

/// The password of a private key, from the environment or else from the terminal.
pub fn key_password(prompt: &str) -> Result<Zeroizing<String>> {
    let password =
        std::env::var(KEY_PASSWORD_VARIABLE).or_else(|_| rpassword::prompt_password(prompt));
    password.map(Zeroizing::new).with_context(|| {
        format!("cannot ask for the key's password; set {KEY_PASSWORD_VARIABLE} or use a terminal")
    })
}
