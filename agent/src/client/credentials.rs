//! The key and certificate that a client presents.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use kesbox_policy::Identity;
use rustls::pki_types::PrivateKeyDer;
use rustls::sign::CertifiedKey;
use zeroize::Zeroizing;

use super::{ApiKey, CertificateSpec};
use crate::tls::{certificate, key_pair};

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
        let key = PrivateKeyDer::Pkcs8(pkcs8.as_bytes().into());
        Self::new(key_pair::new(vec![certificate.into()], &key)?)
    }

    pub fn from_files(cert_file: &Path, key_file: &Path) -> Result<Self> {
        let password = || key_password("Password of the client key: ");
        Self::new(key_pair::read(cert_file, key_file, password)?)
    }

    fn new(certified_key: Arc<CertifiedKey>) -> Result<Self> {
        Ok(Self { identity: certificate::identity_of(&certified_key.cert[0])?, certified_key })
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
