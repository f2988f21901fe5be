//! OpenSSL's traditional PEM encryption (`DEK-Info`), the only kind that KES and MinIO read.

use anyhow::{Context, Result, anyhow, bail};
use aws_lc_rs::cipher::{
    self, DecryptionContext, EncryptionContext, PaddedBlockDecryptingKey, PaddedBlockEncryptingKey,
    UnboundCipherKey,
};
use md5::{Digest, Md5};
use zeroize::Zeroizing;

/// Writes a PKCS#8 key as an encrypted PEM block.
pub fn encrypt(pkcs8: &[u8], password: &str) -> Result<String> {
    let iv: [u8; 16] = kesbox_keystore::crypto::random();
    let key = PaddedBlockEncryptingKey::cbc_pkcs7(derive(&cipher::AES_256, 32, password, &iv)?)?;
    let mut bytes = pkcs8.to_vec();
    key.less_safe_encrypt(&mut bytes, EncryptionContext::Iv128(iv.into()))?;
    let mut block = pem::Pem::new("PRIVATE KEY", bytes);
    block.headers_mut().add("Proc-Type", "4,ENCRYPTED")?;
    block.headers_mut().add("DEK-Info", &format!("AES-256-CBC,{}", hex::encode_upper(iv)))?;
    Ok(pem::encode_config(&block, pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF)))
}

pub(super) fn decrypt(dek_info: &str, encrypted: &[u8], password: &str) -> Result<Vec<u8>> {
    let (name, iv) = dek_info.split_once(',').context("the DEK-Info header is damaged")?;
    let (algorithm, key_len) = match name {
        "AES-128-CBC" => (&cipher::AES_128, 16),
        "AES-192-CBC" => (&cipher::AES_192, 24),
        "AES-256-CBC" => (&cipher::AES_256, 32),
        _ => bail!("the key is encrypted with {name:?}; convert it with `openssl pkey -aes256`"),
    };
    let iv: [u8; 16] = hex::FromHex::from_hex(iv).context("the DEK-Info header is damaged")?;
    let key = PaddedBlockDecryptingKey::cbc_pkcs7(derive(algorithm, key_len, password, &iv)?)?;
    let mut bytes = Zeroizing::new(encrypted.to_vec());
    key.decrypt(&mut bytes, DecryptionContext::Iv128(iv.into()))
        .ok()
        // The format has no authentication, and one wrong password in 256 unpads.
        .and_then(|der| pkcs8::SecretDocument::try_from(&*der).ok())
        .map(|der| der.as_bytes().to_vec())
        .ok_or_else(|| anyhow!("the password is wrong"))
}

/// The format's key schedule: OpenSSL's `EVP_BytesToKey`, one round, salted by half the IV.
fn derive(
    algorithm: &'static cipher::Algorithm,
    key_len: usize,
    password: &str,
    iv: &[u8; 16],
) -> Result<UnboundCipherKey> {
    let round = |previous: &[u8]| {
        Md5::new().chain_update(previous).chain_update(password).chain_update(&iv[..8]).finalize()
    };
    let first = round(&[]);
    let key = Zeroizing::new([first, round(&first)].concat());
    Ok(UnboundCipherKey::new(algorithm, &key[..key_len])?)
}
