//! The age and SSH keys of the people who hold shares.

// age steers new users to its post-quantum keys. We accept those, and the ones people already have.
#![allow(deprecated)]

use std::fmt;
use std::io::Read;
use std::str::FromStr;

use age::armor::ArmoredReader;
use age::secrecy::ExposeSecret;
use age::{DecryptError, Decryptor, IdentityFile, pq, ssh, x25519};
use zeroize::Zeroizing;

use super::RecoveryError;

/// A public key to which a share can be encrypted.
#[derive(Clone)]
pub struct Custodian(Recipient);

#[derive(Clone)]
enum Recipient {
    Age(x25519::Recipient),
    PostQuantum(Box<pq::Recipient>),
    Ssh(Box<ssh::Recipient>),
}

/// The content of an age identity file or an OpenSSH private key file.
pub struct PrivateKey(Vec<Box<dyn age::Identity + Send + Sync>>);

/// Takes a key, or the text of a public key file with its comments.
impl FromStr for Custodian {
    type Err = RecoveryError;

    fn from_str(text: &str) -> Result<Self, RecoveryError> {
        if text.contains("AGE-SECRET-KEY-") || text.contains("PRIVATE KEY-----") {
            return Err(RecoveryError::PrivateKeyGiven);
        }
        let text = tidy(text);
        let mut keys = text.lines().filter(|line| !line.starts_with('#'));
        let (Some(key), None) = (keys.next(), keys.next()) else {
            return Err(RecoveryError::NotAPublicKey);
        };
        (key.parse().ok().map(Recipient::Age))
            .or_else(|| key.parse().ok().map(Box::new).map(Recipient::PostQuantum))
            .or_else(|| key.parse().ok().map(Box::new).map(Recipient::Ssh))
            .map(Self)
            .ok_or(RecoveryError::NotAPublicKey)
    }
}

/// The key alone, without any comment.
impl fmt::Display for Custodian {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Recipient::Age(key) => key.fmt(f),
            Recipient::PostQuantum(key) => key.fmt(f),
            Recipient::Ssh(key) => key.fmt(f),
        }
    }
}

impl fmt::Debug for Custodian {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Custodian {
    /// Makes an age key pair; the first half is the text of its identity file.
    ///
    /// It is X25519, whose public key is short enough to read out over the telephone.
    pub fn generate() -> (Zeroizing<String>, Self) {
        let identity = x25519::Identity::generate();
        let public = identity.to_public();
        let comment = format!("# public key: {public}\n");
        let file = [&comment, identity.to_string().expose_secret(), "\n"].concat();
        (file.into(), Self(Recipient::Age(public)))
    }

    pub(super) fn encrypt(&self, plaintext: &[u8]) -> Result<String, RecoveryError> {
        match &self.0 {
            Recipient::Age(key) => age::encrypt_and_armor(key, plaintext),
            Recipient::PostQuantum(key) => age::encrypt_and_armor(&**key, plaintext),
            Recipient::Ssh(key) => age::encrypt_and_armor(&**key, plaintext),
        }
        .map_err(|error| RecoveryError::Encryption(error.to_string()))
    }
}

impl PrivateKey {
    /// Calls `passphrase` only for an SSH key that has one.
    pub fn parse(
        text: &str,
        passphrase: impl FnOnce() -> Option<String>,
    ) -> Result<Self, RecoveryError> {
        const UNKNOWN: RecoveryError = RecoveryError::NotAPrivateKey(
            "expected an age identity file or an OpenSSH private key",
        );

        let text = tidy(text);
        if !text.starts_with("-----BEGIN") {
            let file = IdentityFile::from_buffer(text.as_bytes()).map_err(|_| UNKNOWN)?;
            let identities = file.into_identities().ok().filter(|all| !all.is_empty());
            return identities.map(Self).ok_or(UNKNOWN);
        }
        let identity = match ssh::Identity::from_buffer(text.as_bytes(), None)
            .map_err(|_| UNKNOWN)?
        {
            ssh::Identity::Encrypted(key) => passphrase()
                .and_then(|passphrase| key.decrypt(passphrase.into()).ok())
                .ok_or(RecoveryError::Passphrase)?
                .into(),
            ssh::Identity::Unsupported(_) => {
                return Err(RecoveryError::NotAPrivateKey(
                    "only Ed25519 and RSA keys in OpenSSH's own format work (`ssh-keygen -p` converts)",
                ));
            }
            ready => ready,
        };
        Ok(Self(vec![Box::new(identity)]))
    }
}

/// Opens an age file, armoured or binary, whose content is at most `limit` bytes.
pub(super) fn decrypt(
    file: &[u8],
    keys: &[PrivateKey],
    limit: usize,
) -> Result<Zeroizing<Vec<u8>>, RecoveryError> {
    let armoured = str::from_utf8(file).ok().map(tidy).filter(|text| text.starts_with("-----"));
    let file = armoured.as_ref().map_or(file, |text| text.as_bytes());
    let identities = keys.iter().flat_map(|key| &key.0).map(|key| &**key as &dyn age::Identity);
    let reader = Decryptor::new_buffered(ArmoredReader::new(file))
        .and_then(|decryptor| decryptor.decrypt(identities))
        .map_err(|error| match error {
            DecryptError::NoMatchingKeys => RecoveryError::NoMatchingKey,
            _ => RecoveryError::NotAShare,
        })?;
    let mut plaintext = Zeroizing::new(Vec::with_capacity(limit + 1));
    match reader.take(limit as u64 + 1).read_to_end(&mut plaintext) {
        Ok(length) if length <= limit => Ok(plaintext),
        _ => Err(RecoveryError::NotAShare),
    }
}

/// Undoes what editors and mail programs do to text: a byte-order mark, CRLF, indents, blank lines.
fn tidy(text: &str) -> Zeroizing<String> {
    let mut tidy = Zeroizing::new(String::with_capacity(text.len() + 1));
    for line in text.trim_start_matches('\u{feff}').lines().map(str::trim) {
        if !line.is_empty() {
            tidy.push_str(line);
            tidy.push('\n');
        }
    }
    tidy
}
