//! A private key with the certificates that are presented for it.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use kesbox_policy::Identity;
use rustls::crypto::aws_lc_rs::sign::any_supported_type;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SigningKey};
use zeroize::Zeroizing;

use super::{certificate, pem};

const KINDS: &str = "Ed25519, ECDSA on P-256, P-384 or P-521, or RSA of 2048 to 8192 bits";

/// `password` is called only if the key is encrypted.
pub fn read(
    cert_file: &Path,
    key_file: &Path,
    password: impl FnOnce() -> Result<Zeroizing<String>>,
) -> Result<Arc<CertifiedKey>> {
    let chain = pem::read_certificates(cert_file)?;
    let key = Zeroizing::new(pem::read_private_key(key_file, password)?);
    new(chain, &key).with_context(|| format!("{} and {}", cert_file.display(), key_file.display()))
}

pub fn new(chain: Vec<CertificateDer<'static>>, key: &PrivateKeyDer) -> Result<Arc<CertifiedKey>> {
    let key = signing_key(key).with_context(|| {
        format!("the certificate is for {}", certificate::kind_of_key(&chain[0]))
    })?;
    // rustls has a check of its own, but it refuses version 1 and critical policies.
    ensure!(
        identity_of_signer(&*key)? == certificate::identity_of(&chain[0])?,
        "the key does not belong to the first certificate; give the two files of one pair"
    );
    Ok(CertifiedKey::new(chain, key).into())
}

pub fn identity_of(key: &PrivateKeyDer) -> Result<Identity> {
    identity_of_signer(&*signing_key(key)?)
}

fn signing_key(key: &PrivateKeyDer) -> Result<Arc<dyn SigningKey>> {
    any_supported_type(key).map_err(|_| anyhow!("the key is damaged, or is not {KINDS}"))
}

fn identity_of_signer(key: &dyn SigningKey) -> Result<Identity> {
    Ok(Identity::of_public_key(&key.public_key().context("the key has no public half")?))
}
