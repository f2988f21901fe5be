//! The forms other than PEM in which tools write certificates and keys.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use kesbox_base::files::{self, MIB};
use rustls::pki_types::PrivateKeyDer;
use x509_parser::certification_request::X509CertificationRequest;
use x509_parser::prelude::{FromDer, SubjectPublicKeyInfo, X509Certificate};
use zeroize::Zeroizing;

const FILE_LIMIT: u64 = 4 * MIB;
/// How DER begins: a sequence.
const SEQUENCE: u8 = 0x30;
/// 1.2.840.113549.1.7, which `.1` (data) follows in PKCS#12 and `.2` (signed data) in PKCS#7.
const CONTENT_TYPES: &[u8] = b"\x06\x09\x2a\x86\x48\x86\xf7\x0d\x01\x07";

/// Reads a PEM file, or a DER file as if it were PEM.
pub fn read_as_pem(path: &Path) -> Result<Zeroizing<String>> {
    let bytes = Zeroizing::new(files::read(path, FILE_LIMIT)?);
    as_pem(&bytes).map(Zeroizing::new).with_context(|| path.display().to_string())
}

fn as_pem(bytes: &[u8]) -> Result<String> {
    let start = &bytes[..bytes.len().min(32)];
    let content_type =
        start.windows(CONTENT_TYPES.len() + 1).find_map(|id| id.strip_prefix(CONTENT_TYPES));
    if let Some(label) = label_of(bytes).filter(|_| content_type.is_none()) {
        return Ok(pem::encode(&pem::Pem::new(label, bytes)));
    }
    match (bytes, content_type) {
        ([SEQUENCE, ..], Some([1])) => bail!(
            "it is a PKCS#12 file; convert it with `openssl pkcs12 -in FILE -nodes -out FILE.pem`"
        ),
        ([SEQUENCE, ..], Some([2])) => bail!(
            "it is a PKCS#7 file; convert it with \
             `openssl pkcs7 -inform DER -in FILE -print_certs -out FILE.pem`"
        ),
        ([0xfe, 0xed, 0xfe, 0xed, ..], _) => bail!(
            "it is a Java key store; convert it with `keytool -importkeystore -deststoretype \
             PKCS12` and then `openssl pkcs12 -nodes`"
        ),
        ([0xff, 0xfe, ..] | [0xfe, 0xff, ..], _) => bail!("it is UTF-16; save it again as UTF-8"),
        // Only the notes between the blocks can be in another encoding.
        _ if bytes.windows(10).any(|text| text == b"-----BEGIN")
            || str::from_utf8(bytes).is_ok() =>
        {
            // Files that were joined bring their byte-order marks along.
            Ok(String::from_utf8_lossy(bytes).replace('\u{feff}', ""))
        }
        _ => Err(anyhow!("it is neither PEM nor a whole certificate or key in DER")),
    }
}

fn label_of(der: &[u8]) -> Option<&'static str> {
    Some(match der {
        _ if matches!(X509Certificate::from_der(der), Ok(([], _))) => "CERTIFICATE",
        _ if matches!(X509CertificationRequest::from_der(der), Ok(([], _))) => {
            "CERTIFICATE REQUEST"
        }
        _ if matches!(SubjectPublicKeyInfo::from_der(der), Ok(([], _))) => "PUBLIC KEY",
        _ if pkcs8::EncryptedPrivateKeyInfoRef::try_from(der).is_ok() => "ENCRYPTED PRIVATE KEY",
        _ => match PrivateKeyDer::try_from(der).ok()? {
            PrivateKeyDer::Pkcs1(_) => "RSA PRIVATE KEY",
            PrivateKeyDer::Sec1(_) => "EC PRIVATE KEY",
            _ => "PRIVATE KEY",
        },
    })
}

/// What to do with a text that holds no certificate or key, if it is in a form that tools write.
pub(super) fn advice_for(text: &str) -> Option<&'static str> {
    const ADVICE: [(&str, &str); 6] = [
        (
            "BEGIN PKCS7",
            "it is a PKCS#7 file; convert it with `openssl pkcs7 -in FILE -print_certs`",
        ),
        (
            "BEGIN TRUSTED CERT",
            "it has OpenSSL's trust settings; remove them with `openssl x509 -in FILE`",
        ),
        (
            "CERTIFICATE REQUEST-",
            "it is a request; have your CA sign it, as `openssl x509 -req` does",
        ),
        (
            "BEGIN OPENSSH PRIVATE",
            "it is an OpenSSH key; convert a copy with `ssh-keygen -p -m PKCS8 -f FILE`",
        ),
        (
            "PuTTY-User-Key-File",
            "it is a PuTTY key; convert it with `puttygen FILE -O private-openssh`",
        ),
        // "-----BEGIN", as a Kubernetes secret shows it.
        ("LS0tLS1CRUdJTi", "it is PEM in base64; decode it with `base64 -d FILE`"),
    ];
    ADVICE.iter().find(|(sign, _)| text.contains(sign)).map(|(_, advice)| *advice)
}
