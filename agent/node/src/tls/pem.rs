//! Certificates and private keys in PEM files, as OpenSSL, KES and people's editors write them.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use aws_lc_rs::encoding::AsDer;
use kesbox_policy::Identity;
use pkcs8::pkcs5::pbes2::Pbkdf2Prf;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{
    CertificateDer, PrivateKeyDer, PrivatePkcs1KeyDer, PrivatePkcs8KeyDer, PrivateSec1KeyDer,
};
use x509_parser::prelude::{FromDer, SubjectPublicKeyInfo, X509CertificationRequest};
use zeroize::Zeroizing;

pub use super::forms::read_as_pem;
use super::{aws_lc, certificate, forms, traditional_pem};
use kesbox_base::files;

const DAMAGED: &str = "a PEM block is damaged or cut short; copy the file again";
const WRONG_PASSWORD: &str = "the password is wrong";

/// Reads every certificate in a file, in order. There is at least one.
pub fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let text = read_as_pem(path)?;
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
        .map_err(|_| anyhow!(DAMAGED))?;
    if certificates.is_empty() {
        bail!(forms::advice_for(&text).map_or(format!("no line reads {BEGIN}"), Into::into));
    }
    Ok(certificates)
}

/// The identity in a text's first certificate, request or public key, if it has one.
pub fn parse_identity(text: &str) -> Result<Option<Identity>> {
    if text.contains("BEGIN CERTIFICATE-----") {
        return certificate::identity_of(&parse_certificates(text)?[0]).map(Some);
    }
    for block in pem::parse_many(text).map_err(|_| anyhow!(DAMAGED))? {
        let (der, wrapped) = (block.contents(), &mut Vec::new());
        let key = match block.tag() {
            "CERTIFICATE REQUEST" | "NEW CERTIFICATE REQUEST" => {
                let (_, request) = X509CertificationRequest::from_der(der).context(DAMAGED)?;
                request.certification_request_info.subject_pki.raw
            }
            "PUBLIC KEY" => SubjectPublicKeyInfo::from_der(der).context(DAMAGED)?.1.raw,
            "RSA PUBLIC KEY" => {
                let key = aws_lc_rs::rsa::PublicKey::from_der(der).context(DAMAGED)?;
                wrapped.extend(key.as_der()?.as_ref());
                wrapped
            }
            _ => continue,
        };
        return Ok(Some(Identity::of_public_key(key)));
    }
    Ok(None)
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
    parse_private_key(&read_as_pem(path)?, password).with_context(|| path.display().to_string())
}

pub fn parse_private_key(
    text: &str,
    password: impl FnOnce() -> Result<Zeroizing<String>>,
) -> Result<PrivateKeyDer<'static>> {
    let blocks = pem::parse_many(text).map_err(|_| anyhow!(DAMAGED))?;
    let is_key = |label: &str| label.ends_with("PRIVATE KEY") && !label.starts_with("OPENSSH");
    let Some(block) = blocks.into_iter().find(|block| is_key(block.tag())) else {
        bail!(forms::advice_for(text).unwrap_or("no whole PEM block holds a PRIVATE KEY"));
    };
    let label = block.tag().to_owned();
    if has_older_encryption(&block) {
        let der = aws_lc::decrypt_key(&pem::encode(&block), &password()?).with_context(|| {
            format!(
                "{WRONG_PASSWORD}, or the key's cipher is not supported; \
                 `openssl pkey -in FILE -aes256` tells which, and converts the key"
            )
        })?;
        return Ok(PrivatePkcs8KeyDer::from(der).into());
    }
    let der = if label == "ENCRYPTED PRIVATE KEY" {
        let encrypted = pkcs8::EncryptedPrivateKeyInfoRef::try_from(block.contents())?;
        let key = encrypted.decrypt(password()?.as_bytes());
        key.map_err(|_| anyhow!(WRONG_PASSWORD))?.as_bytes().to_vec()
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

/// 3DES, or a key derived with SHA-1. AWS-LC reads these, but not scrypt or SHA-512 as `pkcs8` does.
fn has_older_encryption(block: &pem::Pem) -> bool {
    if block.tag() != "ENCRYPTED PRIVATE KEY" {
        return block.headers().get("DEK-Info").is_some_and(|cipher| !cipher.starts_with("AES-"));
    }
    let parsed = pkcs8::EncryptedPrivateKeyInfoRef::try_from(block.contents()).ok();
    let settings = parsed.as_ref().and_then(|parsed| parsed.encryption_algorithm.pbes2());
    settings.is_none_or(|settings| {
        settings.kdf.pbkdf2().is_some_and(|kdf| kdf.prf == Pbkdf2Prf::HmacWithSha1)
    })
}
