//! The key pairs that setup makes, and admitting a client's certificate.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use kesbox_policy::Identity;
use pkcs8::LineEnding;

use super::Folder;
use super::fresh::{self, Readers};
use crate::client::{ApiKey, CertificateSpec};
use crate::files;
use crate::tls::{certificate, pem};

const LIFETIME: Duration = Duration::from_hours(365 * 24);

/// A client's certificate or its CA's, without any key or issuer that its file also held.
pub struct ClientCertificate {
    pub identity: Identity,
    pub pem: String,
}

impl ClientCertificate {
    pub fn read(path: &Path) -> Result<Self> {
        let first = &pem::read_certificates(path)?[0];
        let pem = pkcs8::der::pem::encode_string("CERTIFICATE", LineEnding::LF, first)?;
        Ok(Self { identity: certificate::identity_of(first)?, pem })
    }

    /// Of a file with several, the signers might be taken to trust another than they do.
    pub fn read_issuer(path: &Path) -> Result<Self> {
        let count = pem::read_certificates(path)?.len();
        ensure!(count == 1, "{} holds {count} certificates; give one CA's alone", path.display());
        Self::read(path)
    }

    /// Makes a key and a certificate that wait for their owner, or finds those made before.
    pub fn make(folder: &Folder, name: &str) -> Result<Self> {
        files::create_private_folder(&folder.file(Folder::HANDOVER))?;
        let [key, cert] = Self::waiting(folder, name);
        let spec = CertificateSpec { common_name: Some(name.into()), ..Default::default() };
        make_pair(&key, &cert, spec, Readers::Only(None))?;
        Self::read(&cert)
    }

    pub fn waiting(folder: &Folder, name: &str) -> [PathBuf; 2] {
        ["key", "crt"].map(|ending| folder.file(Folder::HANDOVER).join(format!("{name}.{ending}")))
    }

    /// Lets it through the handshake. It may do nothing until a signed policy names it.
    pub fn admit(&self, folder: &Folder, name: &str) -> Result<()> {
        let path = folder.file(Folder::CLIENTS).join(format!("{name}.crt"));
        fresh::create(&path, &self.pem, Readers::Everyone)
    }
}

/// Makes whichever is missing of a key and its self-signed certificate.
pub fn make_pair(key: &Path, cert: &Path, spec: CertificateSpec, readers: Readers) -> Result<()> {
    if cert.try_exists()? {
        return Ok(());
    }
    if !key.try_exists()? {
        let text = ApiKey::generate().to_pkcs8().to_pem("PRIVATE KEY", LineEnding::LF)?;
        fresh::create(key, &text, readers)?;
    }
    let private = pem::read_private_key(key, || bail!("it is encrypted"));
    let Ok(private) = private.and_then(|it| ApiKey::from_private_key(&it)) else {
        bail!("{} has no certificate; put that at {}", key.display(), cert.display());
    };
    let certificate = private.certificate(CertificateSpec { lifetime: LIFETIME, ..spec })?;
    fresh::create(cert, &certificate.pem(), Readers::Everyone)
}
