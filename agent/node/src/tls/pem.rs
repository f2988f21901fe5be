//! Certificates and private keys in PEM files, as OpenSSL, KES and people's editors write them.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{
    CertificateDer, PrivateKeyDer, PrivatePkcs1KeyDer, PrivatePkcs8KeyDer, PrivateSec1KeyDer,
};
use zeroize::Zeroizing;

use super::traditional_pem;
use kesbox_base::files::{self, MIB};

const FILE_LIMIT: u64 = 4 * MIB;

/// Reads every certificate in a file, in order. There is at least one.
pub fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let text = files::read_text(path, FILE_LIMIT).context("expected a PEM certificate")?;
    parse_certificates(&text).with_context(|| path.display().to_string())
}

pub fn parse_certificates(text: &str) -> Result<Vec<CertificateDer<'static>>> {
    const BEGIN: &str = "-----BEGIN CERTIFICATE-----";
    // Files that were joined bring their byte-order marks along.
    let text = text.replace('\u{feff}', "");
    // The parser would pass over such a certificate in silence.
    let is_displaced =
        |line: &str| line.contains(BEGIN) && !line.starts_with('#') && !line.starts_with(BEGIN);
    if let Some(index) = text.lines().position(is_displaced) {
        bail!("line {}: {BEGIN} must begin its line; remove or move what is before it", index + 1);
    }
    let certificates = CertificateDer::pem_slice_iter(text.as_bytes())
        .collect::<Result<Vec<_>, _>>()
        .map_err(|_| anyhow!("a PEM block is damaged or cut short; copy the file again"))?;
    ensure!(!certificates.is_empty(), "no line reads {BEGIN}");
    Ok(certificates)
}

/// Reads certificate authorities from one file, or from each file in a folder.
pub fn read_authorities(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    if !path.is_dir() {
        return read_certificates(path);
    }
    let mut paths = Vec::new();
    for entry in path.read_dir().with_context(|| format!("cannot read {}", path.display()))? {
        let entry = entry?;
        // An editor's backup may still hold the very authority that was just removed.
        if !files::is_leftover(&entry.file_name().to_string_lossy()) && !entry.path().is_dir() {
            paths.push(entry.path());
        }
    }
    ensure!(!paths.is_empty(), "the folder {} holds no certificate", path.display());
    paths.sort();
    let certificates = paths.iter().map(|path| read_certificates(path));
    Ok(certificates.collect::<Result<Vec<_>>>()?.concat())
}

/// Reads a PKCS#8, SEC1 or PKCS#1 key. `password` is called only if the key is encrypted.
pub fn read_private_key(
    path: &Path,
    password: impl FnOnce() -> Result<Zeroizing<String>>,
) -> Result<PrivateKeyDer<'static>> {
    let text = files::read_text(path, FILE_LIMIT).context("expected a PEM private key")?;
    parse_private_key(&Zeroizing::new(text), password).with_context(|| path.display().to_string())
}

pub fn parse_private_key(
    text: &str,
    password: impl FnOnce() -> Result<Zeroizing<String>>,
) -> Result<PrivateKeyDer<'static>> {
    let blocks = pem::parse_many(text)
        .map_err(|_| anyhow!("a PEM block is damaged or cut short; copy the file again"))?;
    let Some(block) = blocks.into_iter().find(|block| block.tag().ends_with("PRIVATE KEY")) else {
        bail!("no whole PEM block holds a PRIVATE KEY");
    };
    let label = block.tag().to_owned();
    let der = if label == "ENCRYPTED PRIVATE KEY" {
        let encrypted = pkcs8::EncryptedPrivateKeyInfoRef::try_from(block.contents())
            .context("the key's encryption is not supported; use PBES2 with AES")?;
        let key = encrypted.decrypt(password()?.as_bytes());
        key.map_err(|_| anyhow!("the password is wrong"))?.as_bytes().to_vec()
    } else if let Some(dek_info) = block.headers().get("DEK-Info") {
        traditional_pem::decrypt(dek_info, block.contents(), &password()?)?
    } else {
        block.into_contents()
    };
    Ok(match label.as_str() {
        "PRIVATE KEY" | "ENCRYPTED PRIVATE KEY" => PrivatePkcs8KeyDer::from(der).into(),
        "EC PRIVATE KEY" => PrivateSec1KeyDer::from(der).into(),
        "RSA PRIVATE KEY" => PrivatePkcs1KeyDer::from(der).into(),
        _ => bail!("{label:?} is not a TLS key; use a PKCS#8, SEC1 or PKCS#1 one"),
    })
}
