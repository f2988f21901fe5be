//! Signing keys in a person's own token, used in this process by short-lived commands.

use std::path::Path;

pub use super::device::Algorithm;
use super::device::{KeyName, SigningKey, Token};
use super::{HsmError, Pin, TokenUri};

/// A token that is logged in until this is dropped. Calls block, with no deadline.
pub struct SigningToken(Token);

impl SigningToken {
    /// Logs in, trying the PIN once. `module` is a path, or a name in the usual module folders.
    pub fn open(module: &Path, token: &TokenUri, pin: &Pin) -> Result<Self, HsmError> {
        let token = Token::find(module, token)?;
        token.log_in(token.spare_attempt()?, pin)?;
        Ok(Self(token))
    }

    /// Creates a key that cannot be extracted, or adopts such a key if the label has one, and
    /// gives its DER SubjectPublicKeyInfo.
    pub fn create_key(&self, label: &str, algorithm: Algorithm) -> Result<Vec<u8>, HsmError> {
        let name = KeyName::labelled(label);
        let key = self
            .0
            .with_session(|session| SigningKey::create_or_adopt(session, &name, algorithm))?;
        Ok(key.public_key())
    }

    /// The DER SubjectPublicKeyInfo of the key, disabled or not, if the token has it.
    pub fn public_key(&self, label: &str) -> Result<Option<Vec<u8>>, HsmError> {
        let exists = self.0.with_session(|session| KeyName::labelled(label).is_taken(session))?;
        exists.then(|| Ok(self.key(label)?.public_key())).transpose()
    }

    /// The labels of all the token's private keys, sorted.
    pub fn labels(&self) -> Result<Vec<String>, HsmError> {
        Ok(self.0.with_session(SigningKey::labels)?)
    }

    /// Signs with plain Ed25519, or with P-256 and `digest` as the hash (r, then a low s).
    /// The signature has been verified when it is returned.
    pub fn sign(&self, label: &str, digest: &[u8; 32]) -> Result<[u8; 64], HsmError> {
        let key = self.key(label)?;
        Ok(self.0.with_session(|session| key.sign(session, digest))?)
    }

    /// Takes away the key's right to sign, and makes sure that it no longer does.
    pub fn disable(&self, label: &str) -> Result<(), HsmError> {
        let key = self.key(label)?;
        Ok(self.0.with_session(|session| key.disable(session))?)
    }

    fn key(&self, label: &str) -> Result<SigningKey, HsmError> {
        Ok(self.0.with_session(|session| SigningKey::find(session, &KeyName::labelled(label)))?)
    }
}
